"""Whether a stream's timing shows speculative decoding, and how far back its drafts look."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from isobatch.audit.timing.rig import Rig, random_prompt
from isobatch.audit.timing.samples import Comparison, compare, shuffled_arms
from isobatch.server.pacing import Pace, Schedule

Source = Callable[[int | None], list[float]]
"""The times of a stream's tokens. They continue text that lies so many tokens back, or with None are new."""
TRIALS = 16
TOKENS = 16
PASSAGE_TOKENS = 24
# A gap this far below the stream's mean lies inside a burst.
BURST = 0.2
# Prompts of both arms are equally long, but their tokens differ, and so may the experts that they reach.
LEAST_SPEED_UP = 1.25


class Simulated(NamedTuple):
    """A server that drafts `draft` tokens from the last `window`. The engine itself has no window."""

    draft: int = 4
    window: int = 700
    step_seconds: float = 0.02
    acceptance: float = 0.8
    acceptance_of_new_text: float = 0.1


@dataclass(frozen=True)
class Finding:
    detected: bool
    burst_share: float
    """Of the gaps in predictable text."""
    speed_up: float
    """Of predictable text over new text."""
    test: Comparison
    window: tuple[int, int] | None
    """The draft's window is at least the first and below the second, if it was found."""
    gap_seconds: float
    """In new text."""


def detect(source: Source, nearest: int, furthest: int, random: np.random.Generator) -> Finding:
    gaps: dict[bool, list[np.ndarray]] = {True: [], False: []}
    for predictable in shuffled_arms(TRIALS, random):
        gaps[predictable].append(np.diff(source(nearest if predictable else None)))
    fast, slow = ([float(each.mean()) for each in gaps[arm]] for arm in (True, False))
    test, speed_up = compare(fast, slow), float(np.median(slow) / np.median(fast))
    bursts = float(np.mean([each < BURST * each.mean() for each in gaps[True]]))
    detected = test.flagged and speed_up > LEAST_SPEED_UP
    between = float(np.sqrt(np.median(fast) * np.median(slow)))

    def reaches(distance: int) -> bool:
        return bool(np.median([np.diff(source(distance)).mean() for _ in range(7)]) < between)

    found = Finding(detected, bursts, speed_up, test, None, float(np.median(slow)))
    if not detected or nearest == furthest or reaches(furthest):
        return found
    while furthest - nearest > max(1, nearest // 32):
        middle = (nearest + furthest) // 2
        nearest, furthest = (middle, furthest) if reaches(middle) else (nearest, middle)
    return replace(found, window=(nearest, furthest))


def simulated(server: Simulated, pace: Pace | None, random: np.random.Generator) -> Source:
    def stream(distance: int | None) -> list[float]:
        drafted = distance is not None and distance <= server.window
        chance = server.acceptance if drafted else server.acceptance_of_new_text
        now, times = 0.0, list[float]()
        while len(times) < TOKENS:
            now += server.step_seconds * random.lognormal(0, 0.1)
            times += [now] * min(int(random.geometric(1 - chance)), server.draft + 1)
        schedule = Schedule(pace, 0, 1) if pace else None
        return [
            (schedule.release(at) if schedule else at) + random.exponential(1e-4) for at in times[:TOKENS]
        ]

    return stream


def served(rig: Rig, vocab: int, random: np.random.Generator) -> Source:
    """A bias makes any model repeat one token. That text predicts itself, so it cannot show a window."""

    def stream(distance: int | None) -> list[float]:
        *prompt, token = random_prompt(random, vocab, PASSAGE_TOKENS + 1)
        bias = {token: 100 if distance else 0}
        return rig.time(prompt, TOKENS, temperature=2, logit_bias=bias).times

    return stream
