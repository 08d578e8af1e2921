"""The server's own scheduler under Poisson traffic, on a virtual clock."""

from typing import NamedTuple

import numpy as np

from isobatch.engine.engine import Engine
from isobatch.engine.request import Request
from isobatch.engine.scheduler.latency_target import USUAL_ERROR, LatencyTarget
from isobatch.engine.scheduler.scheduler import Scheduler
from isobatch.engine.sequence import Sequence
from isobatch.planning.arrays import Reals
from isobatch.planning.capacity.trace import Counts

# The server's own work in a step, and for each token that it streams.
STEP_SECONDS, TOKEN_SECONDS = 3e-4, 1.5e-4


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
    like, cost, arrivals = engine.scheduler, engine.cost.seconds, traffic.times / rate
    target = LatencyTarget(gap, cost)
    scheduler = Scheduler(like.cache.capacity, like.step_tokens, like.max_running, target)
    moments, due, now, added = np.full((3, len(arrivals)), np.nan), arrivals.tolist(), 0.0, 0
    waiting: dict[Sequence, int] = {}
    numbers: dict[Sequence, int] = {}
    while numbers or added < len(due):
        now = now if numbers else max(now, due[added])
        while added < len(due) and due[added] <= now:
            prompt = [added] * int(traffic.prompts[added])
            scheduler.add(
                sequence := Sequence(Request(added, prompt, int(traffic.answers[added])), prompt[:])
            )
            numbers[sequence] = waiting[sequence] = added
            added += 1
        plan, began = scheduler.schedule(), now
        ready = [sequence for sequence, count in plan.chunks if count == sequence.gap]
        now += cost(plan.tokens, plan.keys, len(ready)) + STEP_SECONDS + TOKEN_SECONDS * len(ready)
        scheduler.update(plan)
        target.observe(USUAL_ERROR * target.planned)
        for sequence in [sequence for sequence, _ in plan.chunks if sequence in waiting]:
            moments[0, waiting.pop(sequence)] = began
        for sequence in ready:
            sequence.tokens.append(0)
            if (generated := sequence.generated) == 1:
                moments[1, numbers[sequence]] = now
            if generated == sequence.request.max_tokens:
                moments[2, numbers.pop(sequence)] = now
                scheduler.remove(sequence)
    return Served(*(moments - arrivals))


def capacity(engine: Engine, gap: float, traffic: Traffic) -> float:
    """Requests a second while there is always a queue."""
    served = serve(engine, gap, traffic, 1e9)
    full = served.start.max()  # After that the batch drains.
    if (ended := np.sort(served.end[served.end <= full])).size < len(served.end) // 4:
        return len(served.end) / float(served.end.max())
    first = len(ended) // 4  # And before that it fills.
    return float((len(ended) - 1 - first) / max(ended[-1] - ended[first], 1e-9))
