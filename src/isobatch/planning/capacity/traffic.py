"""The server's own scheduler under Poisson traffic, on a virtual clock."""

from typing import NamedTuple

import numpy as np

from isobatch.engine.engine import Engine
from isobatch.engine.simulation import serve_virtually
from isobatch.planning.arrays import Reals
from isobatch.planning.capacity.trace import Counts


class Traffic(NamedTuple):
    times: Reals
    """Of arrival, at one request a second."""
    prompts: Counts
    answers: Counts

    @classmethod
    def drawn(cls, prompts: Counts, answers: Counts, count: int, seed: int) -> "Traffic":
        rng = np.random.default_rng(seed)
        kinds, times = rng.integers(len(prompts), size=count), rng.exponential(size=count).cumsum()
        return cls(times * count / times[-1], prompts[kinds], answers[kinds])


class Served(NamedTuple):
    """Seconds from each request's arrival."""

    start: Reals
    first_token: Reals
    end: Reals


def serve(engine: Engine, gap: float, traffic: Traffic, rate: float) -> Served:
    """`gap` is the target for the time between tokens. No two requests share a prefix."""
    arrivals = traffic.times / rate
    moments = serve_virtually(engine.config, gap, arrivals.tolist(), traffic.prompts, traffic.answers)
    return Served(*(moments - arrivals))


def capacity(engine: Engine, gap: float, traffic: Traffic) -> float:
    """Requests a second while there is always a queue."""
    served = serve(engine, gap, traffic, 1e9)
    full = served.start.max()  # After that the batch drains.
    if (ended := np.sort(served.end[served.end <= full])).size < len(served.end) // 4:
        return len(served.end) / float(served.end.max())
    first = len(ended) // 4  # And before that it fills.
    return float((len(ended) - 1 - first) / max(ended[-1] - ended[first], 1e-9))
