"""What a server's users will wait, under each way of batching, and how many servers a target takes."""

import math
from dataclasses import dataclass, field

import numpy as np

from isobatch.engine.engine import Engine
from isobatch.engine.latency_target import keys_of
from isobatch.errors import SetupError
from isobatch.loading.serving import usual_gap
from isobatch.planning.arrays import Reals
from isobatch.planning.capacity import traffic
from isobatch.planning.capacity.batching import Batching, Delay
from isobatch.planning.capacity.events import simulate
from isobatch.planning.capacity.single import clipping
from isobatch.planning.capacity.trace import Counts, Trace
from isobatch.protocol.service import Service

SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# The batch through which the line for a decode step's cost is drawn, besides a lone request.
USUAL_BATCH = 16
# A replica is never planned to be busier than this.
MOST_LOAD = 0.9
CURVE_POINTS = 200


@dataclass(frozen=True)
class Asked:
    rate: float
    latency: float | None = None
    answer_tokens: int | None = None
    weight: float = 0.99
    token_gap: float | None = None
    requests: int = 1000
    seed: int = 0


@dataclass(frozen=True)
class Limit:
    """One request at a time, with answers cut at `tokens`. A wait is None if the queue grows without end."""

    tokens: int
    load: float
    wait: float | None
    clipped: float
    kept: float


@dataclass(frozen=True)
class Policy:
    """Mean seconds. All are None if it cannot keep up."""

    name: str
    wait: float | None = None
    total: float | None = None
    simulated_wait: float | None = None
    simulated_total: float | None = None
    standard_error: float | None = None
    """Of the simulated wait."""


@dataclass(frozen=True)
class Ours:
    replicas: int
    load: float
    wait: float
    first_token: float
    total: float
    total_p95: float


@dataclass(kw_only=True)
class ServerPlan:
    """What `isobatch plan --trace` prints."""

    model: str
    precision: str
    rate: float
    requests: int
    mean_prompt: float
    mean_answer: float
    unlimited: Limit
    best_limit: Limit | None
    policies: list[Policy]
    capacity: float
    """Requests a second that one server of ours can take."""
    ours: Ours
    """With the fewest replicas that keep up."""
    latency: float | None
    for_latency: Ours | None
    """None also if no number of replicas meets the target."""
    limits: list[Limit] = field(repr=False)
    assumptions: list[str]


def plan_service(service: Service, trace: Trace, asked: Asked) -> ServerPlan:
    engine, room = service.engine, min(service.processor.context, service.engine.kv_tokens)
    rate = asked.rate
    if not (fits := trace.prompts < room).any():
        raise SetupError(
            f"No prompt of the trace fits the {room:,} tokens that {service.model} has room for."
        )
    prompts = trace.prompts[fits]
    whole = np.minimum(trace.answers[fits], room - prompts)
    answers = np.minimum(whole, asked.answer_tokens or room)

    prefill, per_token = _lone_costs(engine, prompts, whole)
    curve = clipping(whole, rate, per_token, (prefill - per_token).clip(0))
    limits = [
        Limit(int(tokens), load, _finite(wait), clipped, kept)
        for tokens, load, wait, clipped, kept in np.transpose(curve).tolist()
    ]
    best = curve.best(asked.weight)
    gap = asked.token_gap / 1000 if asked.token_gap else usual_gap(engine.config.cost.seconds(1, 0, 1))
    drawn = traffic.Traffic.drawn(prompts, answers, asked.requests, asked.seed)
    most = traffic.capacity(engine, gap, drawn)
    ours = _ours(engine, gap, drawn, rate, most, math.ceil(rate / most / MOST_LOAD))
    assumptions = [
        "Arrivals are Poisson, and are dealt to replicas at random. Traffic with bursts waits longer.",
        "No prompts share a prefix, and each replica is like this machine.",
        "Lengths that were logged under a limit say nothing of a higher one.",
    ]
    if changed := int((~fits).sum() + (whole < trace.answers[fits]).sum()):
        assumptions.append(f"Requests of over {room:,} tokens are left out or cut: {changed:,}.")
    return ServerPlan(
        model=service.model,
        precision=str(service.identity["precision"]),
        rate=rate,
        requests=len(prompts),
        mean_prompt=float(prompts.mean()),
        mean_answer=float(answers.mean()),
        unlimited=limits[-1],
        best_limit=next((limit for limit in limits if limit.tokens == best), None),
        policies=_policies(engine, prompts, answers, rate, asked.seed),
        capacity=most,
        ours=ours,
        latency=asked.latency,
        for_latency=_enough(engine, gap, drawn, rate, most, ours, asked.latency) if asked.latency else None,
        limits=[*limits[: -1 : -(-len(limits) // CURVE_POINTS)], limits[-1]],
        assumptions=assumptions,
    )


def _lone_costs(engine: Engine, prompts: Counts, answers: Counts) -> tuple[Reals, Reals]:
    """Each request's prompt, and each later token of its answer, when it has the engine to itself."""
    cost, size = engine.config.cost.seconds, engine.config.step_tokens

    def prefill(tokens: int) -> float:
        chunks = [(first, min(size, tokens - first)) for first in range(0, tokens, size)]
        return sum(cost(count, keys_of(first, count), first + count == tokens) for first, count in chunks)

    distinct, places = np.unique(prompts, return_inverse=True)
    decodes = [cost(1, keys_of(middle, 1), 1) for middle in (prompts + answers // 2).tolist()]
    return np.array([prefill(tokens) for tokens in distinct.tolist()])[places], np.array(decodes)


def _policies(engine: Engine, prompts: Counts, answers: Counts, rate: float, seed: int) -> list[Policy]:
    prefill, per_token = _lone_costs(engine, prompts, answers)
    keys = keys_of(int(np.average(prompts + answers // 2, weights=answers)), 1)
    lone, many = (engine.config.cost.seconds(size, size * keys, size) for size in (1, USUAL_BATCH))
    each = min((many - lone) / (USUAL_BATCH - 1), lone)
    batching = Batching(answers - 1, prefill, 0, each, lone - each)
    alone = Batching(answers * 0, prefill + per_token * (answers - 1), 0, 0, 0)
    wait = float(clipping(answers * 0 + 1, rate, 0, alone.k1).wait[0])
    # The paper's formula is quick and close enough to choose a size by.
    size = min(SIZES, key=lambda size: batching.fixed_at_mean(rate, size) + batching.mean_time(size))

    def policy(name: str, delay: Delay, queue: Batching, size: int | None, elastic: bool = False) -> Policy:
        if math.isinf(delay.wait):
            return Policy(name)
        waits, totals, _ = simulate(queue, rate, size, elastic, requests=2000, seed=seed)
        return Policy(name, _finite(delay.wait), _finite(delay.total), waits.mean, totals.mean, waits.error)

    return [
        policy("one at a time", Delay(wait, wait + alone.mean_time(1)), alone, 1),
        policy("dynamic", batching.dynamic(rate), batching, None),
        policy("elastic", batching.dynamic(rate, elastic=True), batching, None, elastic=True),
        policy(f"fixed at {size}", batching.fixed(rate, size), batching, size),
    ]


def _ours(
    engine: Engine, gap: float, drawn: traffic.Traffic, rate: float, most: float, replicas: int
) -> Ours:
    served = traffic.serve(engine, gap, drawn, rate / replicas)
    means = [float(times.mean()) for times in served]
    return Ours(
        replicas, rate / replicas / most, means[0], means[1], means[2], float(np.quantile(served.end, 0.95))
    )


def _enough(
    engine: Engine, gap: float, drawn: traffic.Traffic, rate: float, most: float, fewest: Ours, latency: float
) -> Ours | None:
    """Doubling and then halving, to within a twentieth. It gives up at a hundredth of a server's capacity."""
    low, found = fewest.replicas - 1, fewest
    prefill, per_token = _lone_costs(engine, drawn.prompts, drawn.answers)
    if np.quantile(prefill + per_token * (drawn.answers - 1), 0.95) > latency:
        return None
    while found.total_p95 > latency:
        if found.load < 0.01:
            return None
        low, found = found.replicas, _ours(engine, gap, drawn, rate, most, 2 * found.replicas)
    while found.replicas - low > max(1, found.replicas // 20):
        middle = _ours(engine, gap, drawn, rate, most, (low + found.replicas) // 2)
        low, found = (middle.replicas, found) if middle.total_p95 > latency else (low, middle)
    return found


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
