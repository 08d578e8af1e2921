"""The scheduler and the page pool, with one tenant's traffic."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isobatch.step import SharingKey, pages_for
from support.simulation import Simulation


def test_the_trace_of_sarathi_serve():
    simulation = Simulation(step_tokens=8)
    for name in "xyz":
        simulation.add(name, [ord(name)], max_tokens=99)
    decodes = simulation.step()
    a, b = simulation.add("A", [1] * 12, 99), simulation.add("B", [2] * 6, 99)
    trace = [(simulation.step(), a.generated, b.generated) for _ in range(5)]
    assert trace == [
        (decodes | {"A": 5}, 0, 0),
        (decodes | {"A": 5}, 0, 0),
        (decodes | {"A": 2, "B": 3}, 1, 0),
        (decodes | {"A": 1, "B": 3}, 2, 1),
        (decodes | {"A": 1, "B": 1}, 3, 2),
    ]


def test_decodes_never_stall_behind_a_long_prompt():
    simulation = Simulation(step_tokens=128)
    decoding = [simulation.add(i, [i], max_tokens=99) for i in range(8)]
    simulation.step()
    long, steps = simulation.add("long", [9] * 2048), 0
    while not long.generated:
        simulation.step()
        steps += 1
        assert [sequence.generated for sequence in decoding] == [steps + 1] * 8
    assert steps == 18


def test_no_more_than_max_running_run():
    simulation = Simulation(max_running=2)
    for i in range(3):
        simulation.add(i, [i], max_tokens=2)
    assert [list(simulation.step()) for _ in range(3)] == [[0, 1], [0, 1], [2]]


def test_the_youngest_is_preempted_and_nobody_overtakes_it(monkeypatch):
    monkeypatch.setattr("isobatch.engine.scheduler.scheduler.RESERVED_TOKENS", 0)
    simulation = Simulation(pages=4)
    old, young = simulation.add("old", [1] * 32, 10), simulation.add("young", [2] * 32, 10)
    late = simulation.add("late", [3])
    assert list(simulation.step()) == ["old", "young"]
    assert list(simulation.step()) == ["old"]
    assert list(simulation.scheduler.waiting) == [young, late]
    simulation.drain()
    assert (old.generated, young.generated, simulation.scheduler.preemptions) == (10, 10, 1)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("shared", [0, 1, 15, 16, 17, 47])
def test_sharing_goes_down_to_the_token(shared, together):
    simulation = Simulation()
    simulation.add("first", [7] * shared + [1] * 20)
    if not together:
        simulation.drain()
    second = simulation.add("second", [7] * shared + [2] * 20)
    simulation.drain()
    assert (second.cached_tokens, simulation.computed) == (shared, shared + 40)


def test_control_the_simulation_notices_a_missing_copy():
    simulation = Simulation()
    simulation.add("first", [7, 7, 1])
    simulation.add("second", [7, 7, 2])
    with pytest.raises(AssertionError):
        simulation.step(apply_copies=False)


@pytest.mark.parametrize("length", [5, 16, 40])
def test_equal_prompts_of_one_step_share_their_last_token_too(length):
    simulation = Simulation()
    for i in range(4):
        simulation.add(i, range(length), max_tokens=3)
    assert simulation.step() == {0: length, 1: 0, 2: 0, 3: 0}
    simulation.drain()


def test_short_answers_are_never_preempted():
    simulation = Simulation(pages=8)
    for i in range(9):
        simulation.add(i, [i] * 30, max_tokens=30)
    simulation.drain()
    assert simulation.scheduler.preemptions == 0


@pytest.mark.parametrize(("planned", "touched"), [(True, range(40)), (False, range(400, 1000))])
def test_a_planned_group_gives_its_pages_to_the_next(planned, touched):
    simulation = Simulation(step_tokens=100)
    for group in range(40):
        for member in range(4):
            simulation.add((group, member), [group] * 70 + [100 + member] * 20, 3, planned=planned)
    simulation.drain()
    assert simulation.computed == 40 * (70 + 4 * (20 + 2))
    assert simulation.scheduler.pool.touched in touched


def test_tenants_share_nothing():
    simulation = Simulation()
    sequences = [simulation.add(i, range(40), tenant=tenant) for i, tenant in enumerate("aba")]
    simulation.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 39]


def test_the_oldest_prefix_is_evicted_first_and_from_its_end():
    simulation = Simulation(pages=7)
    for token in (1, 2, 3):
        simulation.add(token, [token] * (48 if token < 3 else 32))
        simulation.drain()
    assert [simulation.scheduler.cache.prefixes.match(SharingKey(), [t] * 48).tokens for t in (1, 2, 3)] == [
        32,
        48,
        32,
    ]


@settings(max_examples=300)
@given(
    rows=st.lists(
        st.tuples(
            st.integers(0, 50) | st.sampled_from([15, 20]),
            st.lists(st.integers(0, 1), min_size=1, max_size=20) | st.just([0]),
            st.integers(1, 70),
            st.sampled_from("aab"),
            st.sampled_from(["wait", "wait", "step", "abort"]),
        ),
        min_size=1,
        max_size=10,
    ),
    spare_pages=st.integers(0, 8),
    step_tokens=st.sampled_from([1, 3, 16, 17, 500]),
    max_running=st.sampled_from([1, 3, 99]),
    planned=st.booleans(),
)
def test_every_sequence_reads_its_own_prefix_and_ends(rows, spare_pages, step_tokens, max_running, planned):
    pages = max(pages_for(stem + len(tail) + answer - 1) for stem, tail, answer, _, _ in rows) + spare_pages
    simulation = Simulation(pages, step_tokens, max_running)
    kept = []
    for i, (stem, tail, answer, tenant, then) in enumerate(rows):
        sequence = simulation.add(i, [0] * stem + tail, answer, tenant, planned)
        if then != "wait":
            simulation.step()
        if then == "abort" and sequence.generated < answer:
            simulation.scheduler.remove(sequence)
        else:
            kept.append(sequence)
    simulation.drain()
    assert all(sequence.generated == sequence.request.max_tokens for sequence in kept)
