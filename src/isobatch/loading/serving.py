"""Timing an idle engine on steps of growing size, as Sarathi-Serve does to choose its token budget."""

import random
import time

from isobatch.engine.cost import LinearCost, is_fitted, operations, state_seconds
from isobatch.engine.engine import Engine
from isobatch.engine.request import Request
from isobatch.engine.scheduler.latency_target import LatencyTarget

# The default target: so many times a lone request's step, or the shortest that a reader would notice.
LONE_STEPS = 10
LEAST_SECONDS = 0.1
TRIALS = 3
# Short, so that attention plays no part in the timings.
PROMPT_TOKENS = 64


def usual_gap(lone_step: float) -> float:
    return max(LONE_STEPS * lone_step, LEAST_SECONDS)


def profiled_target(engine: Engine, seconds: float | None) -> LatencyTarget:
    """Without a fitted cost, a line through the two sizes nearest the target stands in for one."""
    if is_fitted(engine.cost):
        return LatencyTarget(seconds or usual_gap(engine.cost.seconds(1, 0, 1)), engine.cost.seconds)
    largest = min(engine.scheduler.step_tokens, engine.kv_tokens // 2)
    times = {1: _time_step(engine, 1)}
    seconds = seconds or usual_gap(times[1])
    small = large = 1
    while large < largest and (large < 8 or times[large] < seconds):
        small, large = large, min(large * (8 if large == 1 else 2), largest)
        times[large] = _time_step(engine, large)
    mean = times[large] / large
    per_token = min(max((times[large] - times[small]) / max(large - small, 1), mean / 4), mean)
    work = operations(engine.model)
    per_operation = per_token / work.per_token
    cost = LinearCost(
        times[large] - large * per_token,
        per_token,
        work.per_key * per_operation,
        work.per_output * per_operation + state_seconds(engine.model),
    )
    return LatencyTarget(seconds, cost.seconds)


def _time_step(engine: Engine, tokens: int) -> float:
    draw, times = random.Random(tokens), []
    each = min(PROMPT_TOKENS, engine.model.context)
    for _ in range(TRIALS):
        for first in range(0, tokens, each):
            engine.add(
                Request(first, draw.choices(range(engine.model.vocab), k=min(each, tokens - first)), 1)
            )
        start = time.perf_counter()
        while engine.busy:
            engine.step()
        times.append(time.perf_counter() - start)
        engine.clear()
    return sorted(times)[TRIALS // 2]
