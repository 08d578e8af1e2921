"""The binary tree of Dwork, Naor, Pitassi and Rothblum (2010) and of Chan, Shi and Song (2010)."""

from collections.abc import Iterator
from fractions import Fraction
from math import log, sqrt

import numpy as np

from isobatch.privacy.accounting import gaussian_variance
from isobatch.privacy.mechanism import Mechanism


def interval_ends(leaves: int) -> Iterator[int]:
    """The dyadic intervals that tile the first `leaves`, each by its end: 6 gives [5, 6] and [1, 4]."""
    while leaves:
        yield leaves
        leaves &= leaves - 1


class Tree(Mechanism):
    """A leaf is a period. Intervals keep only their noise, as their exact sums add up to the running sum."""

    name = "tree"

    @property
    def levels(self) -> int:
        return (self.query.periods(self.period) - 1).bit_length() + 1

    @property
    def variance(self) -> Fraction:
        # A record lies in one interval of each level.
        rho = Fraction(self.query.rho) / self.levels
        return gaussian_variance(self.query.records.sensitivity_squared, rho)

    @property
    def error_bound(self) -> float:
        query = self.query
        answers = query.records.size * query.periods(self.period)
        bound = sqrt(2 * self.variance * self.levels * log(2 * answers / query.beta))
        # The leader may be too low and the chosen one too high.
        return 2 * bound if query.statistic == "select" else bound

    def read(self) -> list[int]:
        # An interval that leaves the tiling never returns to it, so its noise can go.
        self._drawn = {
            end: self._drawn.get(end) or self._sampler.gaussian(self.variance, self.query.records.size)
            for end in interval_ends(self._closed_periods)
        }
        noisy = self._closed_sums + np.array(list(self._drawn.values()), np.int64).sum(axis=0)
        if self.query.statistic == "sums":
            return list(noisy.tolist())
        return [int(noisy.max() if self.query.statistic == "max" else noisy.argmax())]
