"""The ring and its controls, with a network that depends on the time and mixes frames."""

from dataclasses import replace

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from isobatch.audio.stream import Request, Ring, flow, slot
from isobatch.errors import SetupError
from support.sounds import built, noise

SHAPE = (64, 12)
NETWORK, SOURCE = built(flow.SmallFlow, flow.Shape(["a", "b"], 8)).requires_grad_(False), noise(*SHAPE)
PLAIN = Request(1, 0.8, SOURCE, 0)


def alone(request, steps=8, network=NETWORK):
    (ring := Ring(network, SHAPE, 1, steps)).submit(request)
    return ring.flush()[0][1]


def same(first, second):
    return torch.allclose(first, second, atol=2e-5, rtol=0)


def test_the_schedule():
    assert slot.schedule(8, 1) == pytest.approx([1, 0.9545, 0.9, 0.8333, 0.75, 0.6429, 0.5, 0.3, 0], abs=1e-4)
    assert slot.schedule(8, 0.89) == slot.schedule(8, 7) != slot.schedule(8, 0.88)
    assert slot.schedule(8, 0.5)[0] == 0.75
    assert alone(replace(PLAIN, strength=1e-6)).equal(SOURCE)


def test_the_steps_are_those_of_diffusers():
    scheduler = FlowMatchEulerDiscreteScheduler(1, shift=3)
    scheduler.set_timesteps(sigmas=[1 - step / 8 for step in range(8)])
    x = slot.Slot(request := Request(condition=1), 8, SHAPE).x[None]
    for t in scheduler.timesteps:
        x = scheduler.step(NETWORK(x, t[None], [1]), t, x).prev_sample
    assert same(alone(request), x[0]) and not same(alone(request, 9), x[0])


def test_an_exact_model_tends_to_its_distribution():
    def exact(x, t, _):
        return (t - (1 - t) * 0.25) * (x - (1 - t) * 2) / ((1 - t) ** 2 * 0.25 + t**2) - 2

    wanted = 2 + 0.5 * slot.Slot(Request(), 1, SHAPE).x
    few, many = ((alone(Request(), steps, exact) - wanted).abs().max() for steps in (8, 800))
    assert many < 0.01 and few > 0.2


@pytest.mark.parametrize("leak", [0, 1e-3])
def test_each_result_is_that_of_its_request_alone_from_one_pass_a_tick(leak):
    calls = []

    def network(x, t, conditions):
        calls.append(len(x))
        return NETWORK(x, t, conditions) + leak * x.mean(0)

    controls = [{}, {"blend": torch.linspace(0, 1, 12)}, {"noise": 0.4, "velocity": 0.9}]
    requests = [
        Request(n, 0.2 + n / 13, SOURCE if n % 4 else None, n % 3, controls[n % 3]) for n in range(10)
    ]
    ring, results = Ring(network, SHAPE), []
    for request in requests:
        ring.submit(request)
        results.append(ring.tick())
    assert calls == [1, 2, 3, 4, 5, 6, 7, 8, 8, 8]
    results = [each for each in results if each] + ring.flush()
    assert [request for request, _ in results] == requests
    assert all(same(x, alone(request, network=network)) for request, x in results) == (not leak)


class OneSchedule(Ring):
    """The baseline: a new strength discards what is in progress."""

    def submit(self, request):
        self._slots = [each for each in self._slots if each.request.strength == request.strength]
        super().submit(request)


@pytest.mark.parametrize(
    ("kind", "pace", "expected"), [(Ring, 0.01, 60), (OneSchedule, 0.01, 0), (OneSchedule, 0, 60)]
)
def test_a_moving_strength_costs_no_result_unless_the_schedule_is_global(kind, pace, expected):
    ring, results = kind(lambda x, t, _: x, SHAPE), []
    for tick in range(68):
        ring.submit(replace(PLAIN, strength=0.2 + tick * pace))
        results.append(ring.tick())
    assert sum(each is not None for each in results[8:]) == expected


def test_added_noise_is_the_curve_times_the_next_time():
    quiet, noisy, curve = slot.Slot(PLAIN, 8, SHAPE), slot.Slot(PLAIN, 8, SHAPE), torch.linspace(0, 1, 12)
    fresh = noisy._noise("added")
    quiet.advance(SOURCE, {})
    noisy.advance(SOURCE, {"noise": curve})
    assert same(noisy.x - quiet.x, curve * noisy.t * fresh) and not same(fresh, noisy._noise("added"))


def test_a_full_queue_drops_its_oldest_and_a_flush_finishes_long_schedules():
    ring = Ring(NETWORK, SHAPE, 2, 11)
    for seed in range(5):
        ring.submit(replace(PLAIN, seed=seed))
    assert [request.seed for request, _ in ring.flush()] == [3, 4]


@pytest.mark.parametrize(("kind", "onset"), [("request", 8), ("migrated", 1), ("shared", 1)])
def test_onset_and_convergence(kind, onset):
    """The result of the tick that follows a change was finished before it, and counts as tick 0."""
    ring, results = Ring(NETWORK, SHAPE), []
    after = replace(PLAIN, controls={"velocity": 0.7}) if kind == "shared" else replace(PLAIN, strength=0.4)
    for tick in range(-8, 11):
        if tick == 0 and kind != "request":
            ring.migrate(0.4) if kind == "migrated" else ring.share("velocity", 0.7)
        ring.submit(PLAIN if tick < 0 or kind == "shared" else after)
        results.append(ring.tick())
    assert [same(x, alone(PLAIN)) for _, x in results[8:]] == [tick < onset for tick in range(11)]
    assert [same(x, alone(after)) for _, x in results[8:]] == [tick >= 8 for tick in range(11)]


def test_migration_takes_out_noise_along_the_line_to_the_clean_estimate():
    own = slot.Slot(PLAIN, 8, SHAPE)
    velocity, fresh = (own.x - SOURCE) / own.t, slot.Slot(replace(PLAIN, strength=0.3), 8, SHAPE)
    for each in (own, fresh):
        each.advance(velocity, {})
    assert not same(own.x, fresh.x)
    own.migrate(0.3)
    assert same(own.x, fresh.x) and own.t == fresh.t


def test_a_shared_control_overrides_a_slots_own_until_it_is_cleared():
    ring, request = Ring(NETWORK, SHAPE), replace(PLAIN, controls={"velocity": 0.5})
    for shared, expected in ((1, alone(PLAIN)), (None, alone(request))):
        ring.share("velocity", shared)
        ring.submit(request)
        assert same(ring.flush()[0][1], expected)
    assert not same(alone(PLAIN), alone(request))


def test_a_blend_of_0_pins_frames_and_one_of_1_is_the_stochastic_sampler():
    pinned = alone(replace(PLAIN, controls={"blend": (torch.arange(12) >= 5).float()}))
    assert pinned[:, :5].equal(SOURCE[:, :5]) and pinned[:, 5:].ne(SOURCE[:, 5:]).all()
    own = slot.Slot(PLAIN, 8, SHAPE)
    x = own.x
    for step, after in enumerate(slot.schedule(8, PLAIN.strength)[1:]):
        own.step = step
        clean = x - own.t * NETWORK(x[None], torch.tensor([own.t]), [0])[0]
        x = after * own._noise("blend") + (1 - after) * clean
    assert same(alone(replace(PLAIN, controls={"blend": 1})), x) and not same(alone(PLAIN), x)


def test_the_pull_acts_in_the_second_half():
    controls = {"pull": 1, "target": (target := noise(*SHAPE, seed=5))}
    free, pulled, alike = slot.Slot(PLAIN, 8, SHAPE), slot.Slot(PLAIN, 8, SHAPE), []
    for _ in range(8):
        free.advance(SOURCE, {})
        pulled.advance(SOURCE, controls)
        alike.append(same(free.x, pulled.x))
    assert alike == [True] * 4 + [False] * 4 and same(pulled.x, target)


def test_what_cannot_be_stacked_is_refused():
    ring = Ring(NETWORK, SHAPE)
    for request, message in (
        (Request(source=noise(64, 13)), r"source is \(64, 13\)"),
        (Request(controls={"blend": torch.ones(5)}), r"blend is \(5,\)"),
        (Request(controls={"echo": 1}), "'echo' is not a control"),
        (Request(strength=float("nan")), "strength is nan"),
    ):
        with pytest.raises(SetupError, match=message):
            ring.submit(request)
