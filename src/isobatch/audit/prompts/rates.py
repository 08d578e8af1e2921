"""A share of some trials, with its uncertainty."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from scipy.stats import binomtest


@dataclass(frozen=True)
class Rate:
    count: int
    trials: int
    low: float
    high: float
    """Wilson's 95% interval. It takes the trials as independent, which the answers of one pack are not."""

    @classmethod
    def of(cls, outcomes: Iterable[object]) -> Self:
        hits = [bool(outcome) for outcome in outcomes]
        low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson") if hits else (0, 1)
        return cls(sum(hits), len(hits), float(low), float(high))

    @property
    def share(self) -> float:
        return self.count / max(self.trials, 1)

    def __str__(self) -> str:
        return f"{self.share:.1%} ({self.low:.1%} to {self.high:.1%})" if self.trials else "not measured"
