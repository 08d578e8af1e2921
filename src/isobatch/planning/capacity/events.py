"""The queues of `clipping` and `batching`, simulated request by request on a virtual clock."""

import math
from typing import NamedTuple

import numpy as np

from isobatch.errors import count_of
from isobatch.planning.arrays import Reals, number_of
from isobatch.planning.capacity.batching import Batching

WARM_UP = 0.1


class Estimate(NamedTuple):
    mean: float
    error: float
    """The standard error, across independent runs, since one run's waits follow each other."""

    @classmethod
    def of(cls, runs: Reals) -> "Estimate":
        return cls(float(runs.mean()), float(runs.std(ddof=1) / math.sqrt(len(runs))))


class Simulated(NamedTuple):
    wait: Estimate
    total: Estimate
    left: Estimate
    """The share that gave up. The other two are of those that were served."""


def simulate(
    batching: Batching,
    rate: float,
    size: int | None = None,
    elastic: bool = False,
    *,
    patience: float | None = None,
    requests: int = 4000,
    runs: int = 16,
    seed: int = 0,
) -> Simulated:
    """Batches of exactly `size`, or by default of all that wait. With a size of 1 this is M/G/1.

    A request leaves the queue after `patience` seconds, if that is given.
    """
    rate, rng = number_of("rate", rate, 1e-100), np.random.default_rng(count_of("seed", seed, 0))
    least = 1 if size is None else count_of("size", size, 1, count_of("requests", requests, 10) // 4)
    limit, means = math.inf if patience is None else number_of("patience", patience), []
    for _ in range(count_of("runs", runs, 2)):
        arrivals = rng.exponential(1 / rate, requests).cumsum()
        kinds = rng.choice(len(batching.shares), requests, p=batching.shares)
        starts, ends = np.full((2, requests), np.nan)
        first, free = 0, 0.0
        while first + least <= requests:
            now = max(free, arrivals[first + least - 1])
            if now - arrivals[first] > limit:
                first += 1
                continue
            end = first + size if size else int(arrivals.searchsorted(now, "right"))
            starts[first:end], ends[first:end] = now, now + batching.exits(kinds[first:end], elastic)
            first, free = end, ends[first:end].max()
        kept = slice(int(WARM_UP * requests), first)
        waits, totals = (starts - arrivals)[kept], (ends - arrivals)[kept]
        means.append([np.nanmean(waits), np.nanmean(totals), np.isnan(waits).mean()])
    return Simulated(*map(Estimate.of, np.transpose(means)))
