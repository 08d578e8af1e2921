"""A fresh private answer after each period, repeated until the next.

After Jain, Raskhodnikova, Sivakumar and Smith, "The Price of Differential Privacy under Continual
Observation", ICML 2023. The constants are our own derivation.
"""

from fractions import Fraction
from math import log, sqrt

from isobatch.privacy.accounting import gaussian_variance, pure_epsilon
from isobatch.privacy.mechanism import Mechanism


class Recomputation(Mechanism):
    name = "recomputation"

    @property
    def releases(self) -> int:
        return self.query.periods(self.period)

    @property
    def variance(self) -> Fraction:
        """Of the noise on the sums or on their maximum. The maximum moves by one cap, whatever the size."""
        records = self.query.records
        sensitivity_squared = records.sensitivity_squared if self._numbers > 1 else records.cap**2
        return gaussian_variance(sensitivity_squared, Fraction(self.query.rho) / self.releases)

    @property
    def rate(self) -> Fraction:
        """The exponential mechanism selects in proportion to exp(rate * sum)."""
        return pure_epsilon(Fraction(self.query.rho) / self.releases) / (2 * self.query.records.cap)

    @property
    def error_bound(self) -> float:
        query = self.query
        staleness = self.period * query.records.cap
        if query.statistic == "select":
            return staleness + log(query.records.size * self.releases / query.beta) / self.rate
        return staleness + sqrt(2 * self.variance * log(2 * self._numbers * self.releases / query.beta))

    def read(self) -> list[int]:
        release = self._closed_periods
        if not release:
            return [0] * self._numbers
        if release not in self._drawn:
            self._drawn = {release: self._release(self._closed_sums.tolist())}
        return list(self._drawn[release])

    @property
    def _numbers(self) -> int:
        return self.query.records.size if self.query.statistic == "sums" else 1

    def _release(self, sums: list[int]) -> list[int]:
        if self.query.statistic == "select":
            return [self._sampler.choose(sums, self.rate)]
        exact = sums if self.query.statistic == "sums" else [max(sums)]
        noise = self._sampler.gaussian(self.variance, len(exact))
        return [value + error for value, error in zip(exact, noise, strict=True)]
