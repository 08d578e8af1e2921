"""Searching the settings that change time and never bits, on a sample of a job."""

import itertools
import logging
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from isobatch.errors import IsobatchError, SetupError, plural
from isobatch.jobs.rows import Row
from isobatch.jobs.tuned import Settings
from isobatch.loading.options import EngineOptions
from isobatch.planning.tuning.bandit import Bandit
from isobatch.planning.tuning.benches import Benches
from isobatch.planning.tuning.trials import Defaults, Trial

log = logging.getLogger(__name__)

STEP_TOKENS = (64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
MAX_RUNNING = (8, 16, 32, 64, 128, 256)
# The time is cut into so many trials. The last are pairs of the winner and the defaults.
TRIALS, PAIRS, MOST_PULLS = 28, 3, 200
# A trial that has taken so many times the defaults' time is given up.
PATIENCE = 1.5
LEAST_GAIN = 1.02
# In log speed: the differences that are expected between settings, and between two timings of one.
SPREAD, NOISE = 0.2, 0.03
# In doublings, how far apart two values of each setting are when their speeds have little in common.
REACH = (2.0, 2.0, 0.7)


@dataclass(frozen=True)
class Pull:
    settings: dict[str, int]
    speed: float
    """Beside the defaults. For a trial that was given up, by the tokens that it had got through."""


@dataclass(kw_only=True)
class Tuning:
    """What `isobatch tune` prints."""

    settings: dict[str, int]
    """Empty if the defaults stay."""
    speed_up: float
    """Of those settings, in the fresh timings."""
    candidate: dict[str, int]
    fresh_speeds: list[float]
    """The candidate's, beside the defaults, for each pair."""
    sample_rows: int
    choices: int
    trials: list[Pull]
    batches: int
    seconds: float = 0.0
    profile: str | None = None


def choices_for(
    defaults: Defaults, fixed: EngineOptions, widest: int, threads: bool, thin: bool = False
) -> list[Settings]:
    """The defaults come first. A limit that the sample does not reach cannot be judged by it.

    A `thin` sample ran all at once and is only part of the job, which lower limits would hold back more.
    """
    least = defaults.step_tokens if thin else 0
    sizes = [n for n in STEP_TOKENS if least < n <= defaults.most_step_tokens and n != defaults.step_tokens]
    fewer = sorted({defaults.threads * share // 4 for share in (2, 3)} - {0})
    grid = itertools.product(
        [None, *(() if fixed.step_tokens else sizes)],
        [None, *(() if fixed.max_running or thin else (n for n in MAX_RUNNING if n < widest))],
        [None, *(fewer if threads and not fixed.threads else ())],
    )
    return [Settings(*values) for values in grid]


def bandit_for(choices: Sequence[Settings], defaults: Defaults, widest: int, seed: int) -> Bandit:
    points = [
        (
            each.step_tokens or defaults.step_tokens,
            each.max_running or widest,
            each.threads or defaults.threads,
        )
        for each in choices
    ]
    return Bandit(np.log2(points) / REACH, noise=NOISE / SPREAD, oversampling=10, seed=seed)


def rewards_of(speeds: Sequence[float]) -> list[float]:
    """How slow a very slow setting is does not matter, and would drag its neighbours' means down."""
    return [math.log(max(speed, 1 / PATIENCE)) / SPREAD for speed in speeds]


def search(
    benches: Benches, rows: Sequence[Row], fixed: EngineOptions, seconds: float, on_ray: bool, seed: int
) -> Tuning:
    deadline, usual = time.monotonic() + seconds, [Settings()] * benches.count
    sample = _sized(benches, rows, seconds / TRIALS)
    bases = benches.run(usual, sample, math.inf)
    each, widest = max(base.seconds for base in bases), max(bases[0].widest, 1)
    # Another count of threads means loading again, twice over.
    threads = not on_ray and benches.defaults.load_seconds < max(each, seconds / TRIALS)
    choices = choices_for(benches.defaults, fixed, widest, threads, len(sample) <= widest < len(rows))
    if len(choices) == 1:
        raise SetupError("The options that were given leave nothing to tune.")
    if (least := (2 * PAIRS + 4) * each) > max(2 * seconds, 10):
        raise SetupError(
            f"A trial takes {each:,.1f} s, so tuning needs --minutes {math.ceil(least / 60)} or more."
        )
    log.info(f"Trying up to {len(choices):,} settings on {plural(len(sample), 'row')}, {each:.1f} s each")
    bandit, pulls, batches = bandit_for(choices, benches.defaults, widest, seed), list[Pull](), 0
    bandit.tell([0], [0.0])
    while len(pulls) < MOST_PULLS:
        if (rounds := int((deadline - time.monotonic()) / each) - 2 * PAIRS) < 1 and pulls:
            break
        arms = bandit.ask(max(min(rounds, 4), 1) * benches.count, benches.count)
        random.Random(batches).shuffle(arms)
        speeds: list[float] = []
        for first in range(0, len(arms), benches.count):
            tried = [choices[arm] for arm in arms[first : first + benches.count]]
            # Each is set beside its own bench's time, since workers differ.
            speeds += map(_speed, benches.run(tried, sample, PATIENCE * each), bases)
        bandit.tell(arms, rewards_of(speeds))
        pulls = pulls + [Pull(choices[a].given(), s) for a, s in zip(arms, speeds, strict=True)]
        batches = batches + 1
        log.info(f"{plural(len(pulls), 'trial')}. The best so far: {choices[bandit.best]}")
    best = choices[bandit.best]
    fresh = _confirm(benches, best, rows[-len(sample) :]) if best.given() else []
    gain = statistics.geometric_mean(fresh or [1])
    confirmed = gain >= LEAST_GAIN and min(fresh) > 1
    return Tuning(
        settings=best.given() if confirmed else {},
        speed_up=gain if confirmed else 1.0,
        candidate=best.given(),
        fresh_speeds=fresh,
        sample_rows=len(sample),
        choices=len(choices),
        trials=pulls,
        batches=batches,
    )


def _sized(benches: Benches, rows: Sequence[Row], seconds: float) -> Sequence[Row]:
    """As many of the rows as take about that long. This also warms the engines up."""
    count = 1
    while True:
        (trial, *_) = benches.run([Settings()] * benches.count, rows[:count], math.inf)
        assert trial.tally
        if count >= len(rows) and not trial.tally.succeeded:
            raise SetupError("Every row that was tried failed. `isobatch run --dry-run` says why.")
        if count >= len(rows) or trial.seconds > 0.7 * seconds:
            return rows[:count]
        count = math.ceil(count * min(seconds / trial.seconds, 8))


def _confirm(benches: Benches, best: Settings, rows: Sequence[Row]) -> list[float]:
    """On other rows, if there are any. The two take turns to go first, so that drift cancels."""
    speeds = []
    for pair in range(PAIRS):
        order = [best, Settings()][:: -1 if pair % 2 else 1]
        found = {each: benches.run([each] * benches.count, rows, math.inf) for each in order}
        speeds.append(statistics.geometric_mean(map(_speed, found[best], found[Settings()])))
    return speeds


def _speed(trial: Trial, base: Trial) -> float:
    if not trial.tally:
        return base.seconds / trial.seconds * min(max(trial.tokens, 1) / max(base.tokens, 1), 1)
    if base.tally and trial.tally.digest != base.tally.digest:
        raise IsobatchError("Two settings gave different results, which must never happen. Please report it.")
    return base.seconds / trial.seconds
