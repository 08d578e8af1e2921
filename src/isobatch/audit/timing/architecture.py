"""How well token timing alone picks a model's architecture out of many."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import stats

from isobatch.audit.timing.ranking import Ranking, Times, TimingModel
from isobatch.audit.timing.rig import Rig, random_prompt, rig_of
from isobatch.audit.timing.shapes import DEPTH_STEPS, SMALL, WIDTH_STEPS, Shape, grid_around, write_checkpoint
from isobatch.server.settings import Settings

log = logging.getLogger(__name__)

LENGTHS = (8, 64, 384)
TOKENS = 12
REPEATS = 5
TOP = 10
CALIBRATIONS = 16
# Larger candidates are calibrated on fewer of their layers.
MOST_WEIGHTS = 150_000_000
# A paced run counts as a finding if chance would give so many hits less often than this.
LEVEL = 1e-3
# A shared machine's speed drifts by more than candidates differ. This model is timed beside every probe.
YARDSTICK, YARDSTICK_TOKENS = replace(SMALL, layers=8), 32


@dataclass(frozen=True)
class Trials:
    rankings: list[Ranking]
    top_10_share: float
    seconds: float
    """The mean time of a whole request."""
    overruns: int


@dataclass(frozen=True)
class ArchitectureReport:
    verdict: str
    """passed or found if it was paced. Otherwise reported, since nothing hides the architecture."""
    candidates: int
    chance: float
    noise: float
    """The calibration's own root mean square error in log time."""
    unpaced: Trials
    paced: Trials | None


def audit_architecture(
    settings: Settings, truth: Shape | None, context: int, trials: int, random: np.random.Generator
) -> ArchitectureReport:
    """Each trial times the model, or without `truth` a random one of another candidate shape."""
    with _stand_in(replace(settings, pace=None), YARDSTICK, random) as plain, rig_of(plain) as yardstick:
        return _audit(settings, truth, context, trials, yardstick, random)


def _audit(
    settings: Settings,
    truth: Shape | None,
    context: int,
    trials: int,
    yardstick: Rig,
    random: np.random.Generator,
) -> ArchitectureReport:
    lengths = [min(length, context - TOKENS) for length in LENGTHS]
    below = (
        random.integers((DEPTH_STEPS, WIDTH_STEPS)).tolist()
        if truth
        else (DEPTH_STEPS // 2, WIDTH_STEPS // 2)
    )
    grid = grid_around(truth or SMALL, *below)
    order = [grid[i] for i in random.permutation(len(grid))]
    others = list(dict.fromkeys(each for shape in order if (each := _shortened(shape, random)) != truth))[
        :CALIBRATIONS
    ]
    targets = [truth] * trials if truth else [shape for shape in order if shape not in others][:trials]
    known, units = {}, []
    for number, shape in enumerate(others, 1):
        log.info("Calibrating on random model %d of %d", number, len(others))
        with _stand_in(replace(settings, pace=None), shape, random) as unpaced, rig_of(unpaced) as rig:
            times, unit = measure(rig, yardstick, shape.vocab, lengths, REPEATS, random)
            known[shape] = times / unit
            units.append(unit)
    model = TimingModel(lengths, known)

    def run(pace: float | None) -> Trials:
        rankings, seconds, overruns = [], [], 0
        for number, shape in enumerate(targets, 1):
            log.info("Timing %s trial %d of %d", "paced" if pace else "unpaced", number, len(targets))
            with (
                _stand_in(replace(settings, pace=pace), None if truth else shape, random) as used,
                rig_of(used) as rig,
            ):
                # Paced times do not vary, and take long.
                times, unit = measure(rig, yardstick, shape.vocab, lengths, 1 if pace else REPEATS, random)
                overruns += rig.overruns()
            rankings.append(model.rank(shape, times / (np.mean(units, axis=0) if pace else unit), grid))
            seconds.append(times[0] + (TOKENS - 1) * times[1])
        return Trials(
            rankings, float(np.mean([r.rank <= TOP for r in rankings])), float(np.mean(seconds)), overruns
        )

    unpaced_trials, paced = run(None), run(settings.pace) if settings.pace else None
    verdict = "reported" if not paced else "found" if _shows(paced, len(grid), bool(truth)) else "passed"
    return ArchitectureReport(verdict, len(grid), TOP / len(grid), model.noise, unpaced_trials, paced)


def measure(
    rig: Rig, yardstick: Rig, vocab: int, lengths: list[int], repeats: int, random: np.random.Generator
) -> tuple[Times, Times]:
    """Fresh prompts in shuffled order, after a warm-up. Other load only adds time, so the least counts."""

    def probe(rig: Rig, vocab: int, length: int) -> list[float]:
        times = rig.time(random_prompt(random, vocab, length), TOKENS).times
        return [times[0], (times[-1] - times[0]) / (TOKENS - 1)]

    rig.time(random_prompt(random, vocab, lengths[0]), 2)
    found, unit = np.full((2, len(lengths)), np.inf), np.full(2, np.inf)
    for i in random.permutation(list(range(len(lengths))) * repeats):
        found[:, i] = np.minimum(found[:, i], probe(rig, vocab, lengths[i]))
        unit = np.minimum(unit, probe(yardstick, YARDSTICK.vocab, YARDSTICK_TOKENS))
    log.debug("The yardstick took %.2f and %.2f ms", *1000 * unit)
    return found, unit[:, None]


def _shows(paced: Trials, candidates: int, one_shape: bool) -> bool:
    hits = [ranking for ranking in paced.rankings if ranking.rank <= TOP]
    if one_shape:  # Its trials are not independent: a lucky rank repeats. But then the shape does not fit.
        return 2 * sum(ranking.rank <= ranking.within_noise for ranking in hits) > len(paced.rankings)
    return bool(stats.binom.sf(len(hits) - 1, len(paced.rankings), TOP / candidates) < LEVEL)


def _shortened(shape: Shape, random: np.random.Generator) -> Shape:
    most = max(MOST_WEIGHTS // shape.layer_weights, 2)
    return shape if shape.layers <= most else replace(shape, layers=int(random.integers(1, most + 1)))


@contextmanager
def _stand_in(settings: Settings, shape: Shape | None, random: np.random.Generator) -> Iterator[Settings]:
    """The settings, with a random model of that shape if there is one."""
    if shape is None:
        yield settings
        return
    with tempfile.TemporaryDirectory(prefix="isobatch-audit-") as folder:
        write_checkpoint(shape, Path(folder), random)
        yield replace(settings, model=folder, revision=None)
