"""What one tenant can do to another's first token, gaps, memory and cache, by the scheduler's own clock."""

import random
from collections import defaultdict
from itertools import count, pairwise

import pytest

from isobatch.engine.cache.pool import Pool
from isobatch.engine.cost import LinearCost
from isobatch.engine.latency_target import LONG_STEP_GAPS, LatencyTarget, keys_of
from isobatch.engine.request import Request
from isobatch.engine.scheduler import lanes as lanes_module
from isobatch.engine.scheduler.lanes import PATIENCE_STEPS
from isobatch.engine.scheduler.scheduler import Scheduler
from isobatch.engine.sequence import Sequence
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.loading.options import EngineOptions
from isobatch.loading.sizing import capacity_for
from isobatch.step import PAGE_TOKENS, Capacity, SharingKey, pages_for
from support.engines import build_model, engine_of
from support.simulation import Simulation, check_pools
from support.tiny import edit_json

# About Granite's, in int8 on one core. One token at a depth of 80,000 takes longer than the target.
COST, GAP = LinearCost(0.03, 0.004, 1e-6, 0.0005), 0.35
_names = count()


class Timed:
    """A scheduler whose steps take what their cost says."""

    def __init__(self, pages=12_000, step_tokens=512, cost=COST, gap=GAP, multi_tenant=True, **more):
        self.target, self.cost, self.now = LatencyTarget(gap, cost.seconds), cost, 0.0
        capacity = Capacity(pages, multi_tenant=multi_tenant, **more)
        self.scheduler = Scheduler(capacity, step_tokens, 1000, self.target)
        self.times = defaultdict(list)

    def add(self, tenant, prompt, answer=1, background=False):
        tokens = [next(_names)] * prompt if isinstance(prompt, int) else prompt
        sequence = Sequence(
            Request(next(_names), tokens, answer, key=SharingKey(tenant), background=background), tokens[:]
        )
        self.scheduler.add(sequence)
        self.times[sequence].append(self.now)
        return sequence

    def step(self):
        plan = self.scheduler.schedule()
        assert plan.tokens
        self.now += (seconds := self.cost.seconds(plan.tokens, plan.keys, len(plan.chunks)) + plan.overhead)
        self.scheduler.update(plan)
        for sequence in [sequence for sequence, _ in plan.chunks if not sequence.gap]:
            sequence.tokens.append(0)
            self.times[sequence].append(self.now)
            if sequence.generated == sequence.request.max_tokens:
                self.scheduler.remove(sequence)
        return seconds

    def skip(self, sequence, position):
        """Takes a running prompt to a depth that would need thousands of steps."""
        self.step()
        sequence.computed = position

    def waits(self, sequence, seconds=60):
        """For its first token and each later one, as far as they come in time."""
        end = self.now + seconds
        while sequence.generated < sequence.request.max_tokens and self.now < end:
            self.step()
        times = self.times[sequence]
        return [b - a for a, b in pairwise(times)]


def one_token(depth):
    return COST.seconds(1, keys_of(depth, 1), 1)


def long_prompt(run):
    run.skip(run.add("a", 80_000, 500), 70_000)


def long_answers(run):
    prompt = [7] * 80_000
    run.skip(run.add("a", prompt, 5000), 79_990)
    for _ in range(127):
        run.add("a", prompt, 5000)


def answers_that_grew(run):
    """They were admitted while they were cheap."""
    flood = [run.add("a", 1, 5000) for _ in range(40)]
    run.step()
    for sequence in flood:
        sequence.overhead = 0.2


def flood(run):
    for _ in range(2000):
        run.add("a", 300, 300)


ATTACKS = [long_prompt, long_answers, answers_that_grew, flood]


@pytest.mark.parametrize("attack", ATTACKS)
def test_no_request_holds_up_another_tenant(attack):
    def waits(tenant):
        attack(run := Timed())
        assert max(run.step() for _ in range(20)) <= LONG_STEP_GAPS * GAP + one_token(80_100)
        return run.waits(run.add(tenant, 30, 8))

    found, step = waits("b"), GAP + one_token(80_100)
    assert len(found) == 8 and found[0] <= 3 * step and max(found[1:]) <= step
    assert len(waits("a")) < 8  # The control: behind one's own requests, there is no such bound.


def test_long_steps_follow_their_real_time():
    long_prompt(run := Timed())
    times = []
    for _ in range(3):
        times.append(2 * run.step())
        run.target.observe(times[-1])
    assert times[0] > LONG_STEP_GAPS * GAP >= max(times[1:])


def test_a_deep_token_counts_for_what_it_costs(monkeypatch):
    def first_token():
        long_prompt(run := Timed())
        return run.waits(run.add("b", 2000), 600)[0]

    alone = (idle := Timed()).waits(idle.add("b", 2000))[0]
    assert first_token() < 3 * alone
    monkeypatch.setattr("isobatch.engine.plan.Plan.used", lambda plan: plan.tokens)
    with pytest.raises(IndexError):  # The control: by tokens, it does not come in ten minutes.
        first_token()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("multi_tenant", [True, False], ids=["tenants", "control"])
def test_a_whole_context_leaves_others_their_pages_and_their_cache(tiny_copy, background, multi_tenant):
    edit_json(tiny_copy / "config.json", max_position_embeddings=65_536)
    model = build_model(tiny_copy, CpuKernels(numerics_of("f32"), 1))
    capacity = capacity_for(model, EngineOptions(multi_tenant=multi_tenant), room=1 << 40)
    run, prompt = Timed(capacity.pages, multi_tenant=multi_tenant), list(range(2000))
    assert run.scheduler.pool.limit * PAGE_TOKENS >= 65_536
    run.waits(run.add("b", prompt))
    run.skip(whole := run.add("a", 65_530, 6, background), 60_000)
    again = run.add("b", prompt, 200)
    waits = run.waits(again, 200)
    assert (again.cached_tokens == 1999 and waits[0] < 2 and whole.computed > 60_000) == multi_tenant


def test_a_tenant_cannot_ask_for_more_than_half_the_pool(tiny):
    engine = engine_of(build_model(tiny, CpuKernels(numerics_of("f32"), 1)), pages=21)
    engine = engine.variant(capacity=engine.config.capacity._replace(multi_tenant=True))
    for length in (160, 161):
        engine.add(Request(length, [1] * length, 1))
    assert {update.id: update.finish for update in engine.step()} == {160: "length", 161: "out_of_pages"}


@pytest.mark.parametrize(
    "kind", [{}, {"window_pages": 60, "window": 40}, {"slots": 20}], ids=["pages", "window_pages", "slots"]
)
def test_a_flood_evicts_its_own_cache(kind, monkeypatch):
    def kept():
        simulation = Simulation(100, max_running=4, multi_tenant=True, **kind)
        simulation.add("first", range(100), tenant="b")
        simulation.drain()
        for i in range(60):
            simulation.add(i, [i] * 70, 3, "a")
        simulation.drain()
        again = simulation.add("again", range(101), tenant="b")
        simulation.drain()
        return again.cached_tokens

    assert kept() == 100

    def oldest(pool, _):
        return min((time, unit) for each in pool._holdings.values() for unit, time in each.idle.items())[1]

    monkeypatch.setattr(Pool, "_least_recent", oldest)
    assert kept() == 0


def test_two_tenants_with_half_the_pool_each_make_way_for_a_third():
    run = Timed(201)
    halves = [run.add(tenant, 1500, 70) for tenant in "ac"]
    while not all(sequence.generated for sequence in halves):
        run.step()
    while any(sequence.generated < 70 for sequence in halves):
        assert run.waits(run.add("b", 200, 3))[0] < 4
        assert run.now < 600


@pytest.mark.parametrize("demotes", [True, False])
def test_a_starving_row_that_was_promoted_gives_way_to_its_own_tenant(demotes, monkeypatch):
    if not demotes:
        monkeypatch.setattr(Scheduler, "_demote", lambda *_: None)
    flood(run := Timed())
    row = run.add("b", 60_000, background=True)
    for _ in range(2 * PATIENCE_STEPS):
        run.step()
    assert not row.request.background
    assert len(run.waits(run.add("b", 30, 8))) == 8 * demotes


def test_a_long_prompt_does_not_stop_another_tenants_batch():
    long_prompt(run := Timed())
    assert run.waits(run.add("b", 30, background=True))[0] < (PATIENCE_STEPS + 4) * (GAP + one_token(80_000))


def worst_waits(seed):
    """Each tenant sends without end. Returns how far the longest waits came towards their bounds."""
    draw = random.Random(seed)
    tenants, pages = draw.randint(2, 5), draw.choice([40, 150, 400])
    cost = LinearCost(draw.choice([0, 5, 30]), 1, draw.choice([0, 1e-4, 1e-3]), draw.choice([0, 0.2]))
    kind = draw.choice([{}, {}, {"window_pages": pages, "window": 40}, {"slots": 12}])
    run = Timed(pages, draw.choice([32, 256]), cost, cost.per_step + draw.choice([40, 150]), **kind)
    scheduler, longest = run.scheduler, run.scheduler.pool.limit * PAGE_TOKENS
    share = scheduler.pool.share(tenants) * PAGE_TOKENS
    # What a tenant keeps open: how many, how long, and in which lanes.
    habits = [
        (
            draw.choice([1, 1, 4, 30]),
            draw.choice([8, share, longest]),
            draw.choice([[False], [True], [False, True]]),
        )
        for _ in range(tenants)
    ]
    reached, since, worst, started = {}, {}, 0.0, defaultdict(list)
    for step in range(500):
        for tenant, (most, length, kinds) in enumerate(habits):
            started[tenant] = [s for s in started[tenant] if s.generated < s.request.max_tokens]
            while len(started[tenant]) < most:
                answer = draw.randint(1, min(30, length - 1))
                prompt = draw.choice([length - answer, draw.randint(1, length - answer)])
                started[tenant].append(run.add(str(tenant), prompt, answer, draw.choice(kinds)))
        seconds = run.step()
        check_pools(scheduler)
        contended = len(scheduler.lanes.of_kind(False)) > 1
        limit = run.target.allowed if contended else run.target.long_step(scheduler.step_tokens, True)
        worst = max(worst, seconds / (limit + cost.seconds(1, keys_of(longest, 1), 1)))
        for tenant, (most, length, kinds) in enumerate(habits):
            assert scheduler.pool.used_by(str(tenant)) <= scheduler.pool.limit
            for s in started[tenant]:
                # A batch's row may lose its pages to any request, so computing them again counts too.
                if (now := (s.turn, 0) if True in kinds else (s.generated, s.computed)) > reached.get(
                    s, (0, 0)
                ):
                    reached[s], since[tenant] = now, step
            bound = 3 * tenants + (PATIENCE_STEPS + 2) * (True in kinds)
            if most * pages_for(length) * PAGE_TOKENS > share:  # It may wait for the others' requests to end.
                bound += tenants * (30 + longest // 8)
            worst = max(worst, (step - since.get(tenant, 0)) / bound)
    return worst


@pytest.mark.parametrize("seed", range(40))
def test_every_wait_is_bounded_in_any_mixture(seed):
    assert worst_waits(seed) <= 1


def test_control_without_turns_some_wait_is_not(monkeypatch):
    monkeypatch.setattr(lanes_module.Lanes, "charge", lambda *_: None)
    assert any(worst_waits(seed) > 1 for seed in range(40))
