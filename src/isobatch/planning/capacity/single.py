"""One request at a time, with a limit on its answer: the M/G/1 queue.

After Yang, Xu and Jiao, "A Queueing Theoretic Perspective on Low-Latency LLM Inference with Variable Token
Length" (WiOpt 2024). Arrivals are Poisson, and a wait is the mean time before service starts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from isobatch.planning.arrays import Reals, each_of, number_of, reals_of, require, shares_of


class Clipping(NamedTuple):
    """Each field has a value for each limit."""

    limits: Reals
    load: Reals
    wait: Reals
    """Infinite at a load of 1 or more."""
    clipped: Reals
    """The share of answers that are cut."""
    kept: Reals
    """The mean share of an answer that is left."""

    def best(self, weight: float) -> int | None:
        """The stable limit with the highest weight * kept - (1 - weight) * wait, if there is one."""
        weight, stable = number_of("weight", weight, 0, 1), np.isfinite(self.wait)
        merit = weight * self.kept[stable] - (1 - weight) * self.wait[stable]
        return int(self.limits[stable][merit.argmax()]) if stable.any() else None


def clipping(
    lengths: ArrayLike,
    rate: float,
    per_token: ArrayLike,
    fixed: ArrayLike = 0.0,
    *,
    limits: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Clipping:
    """A request takes `fixed` + `per_token` * its length. Each is one number, or has one for each length.

    `weights` are the lengths' frequencies. The default `limits` are the lengths themselves.
    """
    lengths, rate = reals_of("lengths", lengths, least=1), number_of("rate", rate, 1e-100)
    limits = np.unique(lengths) if limits is None else reals_of("limits", limits, least=1)
    require(lengths.max() < 1e12, "lengths must be below 10^12.")
    order = lengths.argsort()
    shares, n = shares_of(weights, len(lengths))[order], lengths[order]
    a, c = each_of("per_token", per_token, len(n))[order], each_of("fixed", fixed, len(n))[order]
    cut = np.searchsorted(n, limits, "right")

    def whole(values: Reals) -> Reals:
        return np.append(0, (shares * values).cumsum())[cut]

    def clipped(values: Reals | float) -> Reals:
        return np.append((shares * values)[::-1].cumsum()[::-1], 0)[cut]

    load = rate * (whole(a * n + c) + limits * clipped(a) + clipped(c))
    square = (
        whole((a * n + c) ** 2) + limits**2 * clipped(a * a) + 2 * limits * clipped(a * c) + clipped(c * c)
    )
    # Pollaczek and Khinchine's formula.
    wait = np.divide(rate * square, 2 * (1 - load), out=np.full(len(load), np.inf), where=load < 1)
    return Clipping(limits, load, wait, clipped(1.0), 1 - clipped(1.0) + limits * clipped(1 / n))
