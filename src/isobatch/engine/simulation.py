"""The scheduler and the cache without a model, for predicting and for timing steps of chosen shapes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from isobatch.engine.cache.manager import CacheManager
from isobatch.engine.config import EngineConfig
from isobatch.engine.latency_target import USUAL_ERROR, LatencyTarget
from isobatch.engine.plan import Plan
from isobatch.engine.request import Request
from isobatch.engine.scheduler.scheduler import Scheduler
from isobatch.engine.sequence import Sequence
from isobatch.step import Capacity, SharingKey, pages_for

# The server's own work in a step, and for each token that it streams.
STEP_SECONDS, TOKEN_SECONDS = 3e-4, 1.5e-4


def serve_virtually(
    config: EngineConfig, gap: float, due: list[float], prompts: NDArray[np.int64], answers: NDArray[np.int64]
) -> NDArray[np.float64]:
    """[3, requests]: when each starts, has its first token and ends, on a virtual clock."""
    target = LatencyTarget(gap, cost := config.cost.seconds)
    scheduler = Scheduler(config.capacity, config.step_tokens, config.max_running, target)
    moments, now, added = np.full((3, len(due)), np.nan), 0.0, 0
    waiting: dict[Sequence, int] = {}
    numbers: dict[Sequence, int] = {}
    while numbers or added < len(due):
        now = now if numbers else max(now, due[added])
        while added < len(due) and due[added] <= now:
            prompt = [added] * int(prompts[added])
            scheduler.add(sequence := Sequence(Request(added, prompt, int(answers[added])), prompt[:]))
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
    return moments


def synthetic_plan(capacity: Capacity, chunks: Iterable[tuple[list[int], int, int]], causal: bool) -> Plan:
    """Each chunk is tokens, how many count as computed, and an adapter. Those with no room are left out."""
    cache, plan = CacheManager(capacity), Plan(1 << 30)
    for number, (tokens, past, adapter) in enumerate(chunks):
        sequence = Sequence(Request(number, tokens, 1, key=SharingKey(str(number), adapter)), tokens, causal)
        if pages_for(len(tokens)) > cache.pages.available:
            continue
        cache.start(Plan(0), sequence, pages_for(len(tokens)), True, ())
        while sequence.computed < past:
            cache.take(booked := Plan(past), sequence, past - sequence.computed)
            sequence.computed += booked.tokens
            cache.update(booked)
        cache.take(plan, sequence, len(tokens) - past)
    return plan
