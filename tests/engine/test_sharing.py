"""One engine for several tenants, and for interactive and background work."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isobatch.engine.cost import LinearCost
from isobatch.engine.latency_target import HEADROOM, LEAST_TOKENS, LatencyTarget
from isobatch.engine.request import Request, Sampling
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.loading.serving import profiled_target
from isobatch.step import pages_for, window_pages_for
from support.engines import build_model, engine_of
from support.simulation import Simulation


def target_of(tokens, per_key=0.0):
    """One that holds so many tokens, before it has seen any step."""
    return LatencyTarget((tokens + 0.5) * 1.1 / HEADROOM, LinearCost(0, 1, per_key, 0).seconds)


def steps_until(simulation, sequence, most=3000):
    for steps in range(1, most):
        simulation.step()
        if sequence.generated:
            return steps
    return most


def test_steps_are_long_until_somebody_waits_for_tokens():
    simulation = Simulation(step_tokens=100, target=target_of(10))
    simulation.add("batch", [1] * 500, background=True)
    assert simulation.step() == {"batch": 100}
    simulation.add("chat", [2] * 30, max_tokens=3)
    assert simulation.step() == {"chat": 30}
    simulation.add("next", [3] * 12)
    assert [simulation.step() for _ in range(3)] == [
        {"chat": 1, "next": 9},
        {"chat": 1, "next": 3, "batch": 6},
        {"batch": 100},
    ]


def test_chunks_shrink_deep_in_a_prompt():
    simulation = Simulation(target=target_of(100, per_key=0.005))
    simulation.add("chat", [1], max_tokens=99)
    simulation.step()
    simulation.add("long", [2] * 800)
    counts = [simulation.step()["long"] for _ in range(15)]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > 2 * counts[-1]


def test_the_budget_follows_the_real_time_of_steps_but_not_one_stall():
    target = LatencyTarget(100, LinearCost(0, 1, 0, 0).seconds)

    def run(*factors):
        for factor in factors:
            target.planned = tokens = target.room(0, 0, 0, 0, 1000)
            target.observe(tokens * factor)
        return target.room(0, 0, 0, 0, 1000)

    assert [run(*[1] * 100), run(9), run(2, 2), run(*[0.5] * 100)] == [97, 97, 48, 194]
    assert (run(500, 500), target.reachable) == (LEAST_TOKENS, False)


def test_a_profile_leaves_the_engine_empty_and_a_longer_target_holds_more(tiny):
    engine = engine_of(build_model(tiny, CpuKernels(numerics_of("f32"), 1)))
    rooms = [profiled_target(engine, seconds).room(0, 0, 0, 0, 1024) for seconds in (1e-9, 1000)]
    assert (rooms[0] <= LEAST_TOKENS, rooms[1], engine.busy) == (True, 1024, False)


@pytest.mark.parametrize(
    "scarce",
    [{"step_tokens": 16}, {"max_running": 4}, {"pages": 24}, {"target": target_of(8)}],
    ids=["tokens", "slots", "pages", "time"],
)
def test_a_flood_starves_nobody(scarce):
    def wait(tenant, background=False):
        simulation = Simulation(**scarce)
        for i in range(30):
            simulation.add(i, [i] * 40, 60, "flood", background=background)
        for _ in range(45):
            simulation.step()
        return steps_until(simulation, simulation.add("small", [99] * 8, 5, tenant), most=200)

    assert wait("other") <= 8
    assert wait("flood", background=True) <= 2
    assert wait("flood") > 40  # The control: in one queue it waits for them all.


@pytest.mark.parametrize("background", [False, True])
def test_backlogged_tenants_get_equal_tokens_whatever_their_sizes(background):
    simulation, served = Simulation(step_tokens=20), {"a": 0, "b": 0}
    for i in range(200):
        simulation.add(("a", i), [i] * 7, tenant="a", background=background)
    for _ in range(30):  # What a tenant had while alone is not held against it.
        simulation.step()
    simulation.add(("b", 0), [1] * 900, tenant="b", background=background)
    for _ in range(40):
        for (tenant, _), count in simulation.step().items():
            served[tenant] += count
    assert abs(served["a"] - served["b"]) <= 40


def test_a_large_request_is_not_passed_for_ever():
    simulation = Simulation(pages=10)
    for i in range(200):
        simulation.add(i, [i] * 10, 3 + i % 7, "small")
    simulation.step()
    assert steps_until(simulation, simulation.add("large", [1] * 150, 2, "large")) <= 12


@pytest.mark.parametrize(("owner", "answered"), [("quiet", True), ("flood", False)])
def test_a_flood_stops_no_batch_but_its_own(owner, answered):
    simulation = Simulation(step_tokens=8)
    for i in range(200):
        simulation.add(i, [i] * 10, 20, "flood")
    rows = [simulation.add(name, [1] * 10, 5, owner, background=True) for name in "xyz"]
    for _ in range(100):
        simulation.step()
    assert [row.generated for row in rows] == [5 * answered] * 3
    simulation.drain()


def test_background_work_loses_its_pages_first():
    simulation = Simulation(pages=8)
    batch = simulation.add("batch", [1] * 16, 100, background=True)
    simulation.step()
    chat = simulation.add("chat", [2] * 16, 100)
    assert all("chat" in simulation.step() for _ in range(100))
    simulation.drain()
    assert (chat.generated, batch.generated, simulation.scheduler.preemptions > 0) == (100, 100, True)


@settings(max_examples=300)
@given(
    rows=st.lists(
        st.tuples(
            st.integers(0, 50),
            st.lists(st.integers(0, 1), min_size=1, max_size=20),
            st.integers(1, 70),
            st.sampled_from("abc"),
            st.booleans(),
            st.sampled_from(["wait", "step", "step", "abort"]),
        ),
        min_size=2,
        max_size=12,
    ),
    spare_pages=st.integers(0, 12),
    step_tokens=st.sampled_from([1, 3, 17, 500]),
    max_running=st.sampled_from([1, 3, 99]),
    tokens=st.sampled_from([None, 1, 6, 20]),
    multi_tenant=st.booleans(),
    kind=st.sampled_from([{}, {}, {"window": 20}, {"slots": 5}]),
)
def test_any_mixture_reads_its_own_prefixes_and_ends(
    rows, spare_pages, step_tokens, max_running, tokens, multi_tenant, kind
):
    pages = max(pages_for(stem + len(tail) + answer - 1) for stem, tail, answer, *_ in rows) + spare_pages
    pages = 2 * pages + 1 if multi_tenant else pages
    more = kind | {
        "multi_tenant": multi_tenant,
        "window_pages": window_pages_for(20) + spare_pages if "window" in kind else 0,
    }
    simulation = Simulation(pages, step_tokens, max_running, tokens and target_of(tokens, 0.01), **more)
    kept = []
    for i, (stem, tail, answer, tenant, background, then) in enumerate(rows):
        sequence = simulation.add(i, [0] * stem + tail, answer, tenant, background=background)
        if then != "wait":
            simulation.step()
        if then == "abort" and sequence.generated < answer:
            simulation.scheduler.remove(sequence)
        else:
            kept.append(sequence)
    for _ in range(20_000):
        if not any(sequence.generated < sequence.request.max_tokens for sequence in kept):
            break
        simulation.step()
    assert all(sequence.generated == sequence.request.max_tokens for sequence in kept)
    assert simulation.scheduler.pool.available == pages


def test_a_requests_load_on_experts_depends_on_nothing_else(tiny):
    """Otherwise replacing one request would change other records of the private statistics."""
    model = build_model(tiny, CpuKernels(numerics_of("f32"), 1))

    def load(prompt, others=(), seed=0, **sizes):
        engine, found = engine_of(model, counts_load=True, **sizes), None
        for request in [
            *others,
            Request("mine", prompt, 70, Sampling(2, seed=seed), score_prompt=not others),
        ]:
            engine.add(request)
        while engine.busy:
            found = next((update.load for update in engine.step() if update.id == "mine"), found)
        return found

    prompt = list(range(40, 80))
    alone = load(prompt)
    assert alone.sum(axis=1).tolist() == [70 * 3] * 2
    crowd = [Request(i, prompt[: 20 + 10 * i], 70) for i in range(3)]
    for sizes in ({}, {"pages": 12}, {"step_tokens": 7}):
        assert np.array_equal(load(prompt, crowd, **sizes), alone)
    assert not np.array_equal(load(prompt, seed=1), alone)
