"""Whether one set of times is shorter than another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

# For each of an audit's handful of tests, so that all together raise a false alarm in under 1 run of 1,000.
LEVEL = 1e-4


@dataclass(frozen=True)
class Comparison:
    flagged: bool
    trials: int
    """In each arm."""
    distance: float
    """The one-sided Kolmogorov-Smirnov statistic."""
    p: float
    auc: float
    auc_interval: tuple[float, float]
    gap_seconds: float
    """Between the medians."""
    detectable_gap_seconds: float
    """A shift of the slow arm that the test would just flag. A smaller gap may exist unseen."""


def compare(fast: Sequence[float], slow: Sequence[float], level: float = LEVEL) -> Comparison:
    test = stats.ks_2samp(fast, slow, alternative="greater", method="exact")
    shorter = (1 + np.sign(np.subtract.outer(slow, fast))) / 2
    auc = float(shorter.mean())
    # DeLong's variance.
    spread = 1.96 * math.sqrt(
        shorter.mean(0).var(ddof=1) / len(fast) + shorter.mean(1).var(ddof=1) / len(slow)
    )
    needed = min(math.sqrt(-math.log(level) / len(slow)), 1)
    low, high = np.quantile(slow, [(1 - needed) / 2, (1 + needed) / 2])
    return Comparison(
        flagged=bool(test.pvalue < level),
        trials=len(slow),
        distance=float(test.statistic),
        p=float(test.pvalue),
        auc=auc,
        auc_interval=(max(auc - spread, 0), min(auc + spread, 1)),
        gap_seconds=float(np.median(slow) - np.median(fast)),
        detectable_gap_seconds=float(high - low),
    )


def shuffled_arms(trials: int, random: np.random.Generator) -> list[bool]:
    """Slow drift in the machine then falls on both arms alike."""
    return [bool(arm) for arm in random.permutation([False, True] * trials)]
