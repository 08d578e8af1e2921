"""The timing audit, on simulated clocks. Real ones are used only where the gap is vast."""

import itertools
import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from isobatch.audit.timing import architecture, prefix
from isobatch.audit.timing.rig import PROBER, VICTIM, Timing, rig_of
from isobatch.audit.timing.samples import compare, shuffled_arms
from isobatch.audit.timing.shapes import SMALL, Shape, grid_around, write_checkpoint
from isobatch.audit.timing.speculation import Simulated, detect, simulated
from isobatch.server.pacing import Pace, Schedule
from isobatch.server.settings import Settings
from support.batches import isobatch


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_false_alarms_stay_rare_under_drift_only_if_the_arms_are_shuffled(random):
    def alarms(order, drift):
        found = 0
        for _ in range(1000):
            arms, times = np.array(order()), random.normal(size=40) + drift * np.arange(40) / 40
            found += compare(times[arms], times[~arms], level=0.05).flagged
        return found

    assert alarms(lambda: shuffled_arms(20, random), 0) <= 60
    assert alarms(lambda: shuffled_arms(20, random), 2) <= 60
    assert alarms(lambda: [True] * 20 + [False] * 20, 2) > 500


def test_the_stated_gap_is_about_the_least_that_shows(random):
    slow = random.normal(size=50)
    gap = compare(slow, slow).detectable_gap_seconds
    assert [compare(slow - share * gap, slow).flagged for share in (0.5, 1.2)] == [False, True]
    found = compare(random.normal(-1, size=400), random.normal(size=400))
    assert found.auc_interval[0] < 0.760 < found.auc_interval[1]


def test_paced_times_are_the_same_for_any_trace_without_overruns(random):
    def paced(trace):
        schedule = Schedule(Pace(0.1, 16), 5.0, 100)
        return [schedule.release(5 + at) for at in np.cumsum(trace)], schedule.overruns

    quick, slow = random.uniform(0, 0.01, 20), random.uniform(0.05, 0.1, 20)
    assert paced(quick) == paced(slow) == (pytest.approx([6 + i / 10 for i in range(20)]), 0)
    assert np.cumsum(quick + 0.1).tolist() != np.cumsum(slow + 0.1).tolist()  # A sleep after each token.
    assert paced([0.1, 1.15, 0, 0]) == (pytest.approx([6, 6.3, 6.4, 6.5]), 1)


@pytest.mark.parametrize("window", [100, 700, 3000])
def test_speculation_and_its_window_show_unless_paced(random, window):
    def run(server, pace=None):
        return detect(simulated(server, pace, random), 24, 4096, random)

    found = run(Simulated(window=window))
    assert (found.detected, found.burst_share > 0.5) == (True, True)
    assert found.window[0] <= window < found.window[1] <= 1.05 * window
    assert not run(Simulated(draft=0)).detected
    assert not run(Simulated(window=window), Pace(0.04, 16)).detected


class Clock:
    """Stands in for a server. Its law is not the one that the audit fits."""

    slowness = 1.0

    def __init__(self, settings, random):
        self._shape, self._random = settings.model, random
        self._pace = settings.pace and Pace(settings.pace / 1000, settings.pace_prompt)

    def time(self, prompt, tokens):
        shape, n = self._shape, len(prompt)
        weights = shape.layers * shape.layer_weights
        first = 2e-3 + weights * (1e-10 + 2e-11 * n) + 3e-11 * n * n * shape.layers * shape.hidden
        gap = 2e-4 + 4e-5 * shape.layers + 1e-10 * weights**1.02
        times = np.cumsum([first, *[gap] * (tokens - 1)]) * self._random.lognormal(0, 0.04) * self.slowness
        schedule = self._pace and Schedule(self._pace, 0, n)
        return Timing([schedule.release(at) if schedule else at for at in times], 0)

    def overruns(self):
        return 0


@pytest.fixture
def clocks(monkeypatch, random):
    @contextmanager
    def stand_in(settings, shape, _):
        yield replace(settings, model=shape or settings.model)

    monkeypatch.setattr(architecture, "_stand_in", stand_in)
    monkeypatch.setattr(architecture, "rig_of", contextmanager(lambda used: (yield Clock(used, random))))


@pytest.mark.parametrize(("pace", "verdict"), [(100, "passed"), (1, "found")])
def test_the_architecture_shows_unless_the_pace_is_slow_enough(clocks, random, pace, verdict):
    report = architecture.audit_architecture(Settings(model="", pace=pace), None, 1024, 100, random)
    assert (report.candidates, report.unpaced.top_10_share >= 0.9, report.verdict) == (120, True, verdict)
    assert (report.paced.top_10_share <= 0.1) == (verdict == "passed")


@pytest.mark.parametrize(("pace", "verdict"), [(None, "reported"), (100, "passed")])
def test_the_operators_own_model(clocks, random, pace, verdict):
    report = architecture.audit_architecture(Settings(model=SMALL, pace=pace), SMALL, 1024, 3, random)
    assert (report.unpaced.top_10_share, report.verdict) == (1, verdict)


@pytest.mark.parametrize("yardstick_drifts", [True, False], ids=["yardstick", "control"])
def test_a_machine_that_slows_down_does_not_hide_the_architecture(
    clocks, random, monkeypatch, yardstick_drifts
):
    real, calls = architecture.measure, itertools.count()

    def measure(rig, yardstick, *rest):
        rig.slowness = 1.5 if next(calls) >= architecture.CALIBRATIONS else 1
        yardstick.slowness = rig.slowness if yardstick_drifts else 1
        return real(rig, yardstick, *rest)

    monkeypatch.setattr(architecture, "measure", measure)
    report = architecture.audit_architecture(Settings(model=""), None, 1024, 40, random)
    assert (report.unpaced.top_10_share >= 0.9) == yardstick_drifts


def test_depths_are_told_apart_unless_paced(random):
    shapes = [replace(SMALL, layers=layers) for layers in (2, 4, 8)]

    def times(shape, pace):
        clock = Clock(Settings(model=shape, pace=pace), random)
        return architecture.measure(clock, clock, 512, [8, 64], 3, random)[0]

    def right(pace):
        known = [times(shape, pace) for shape in shapes]
        nearest = (np.argmin([abs(np.log(times(shape, pace) / k)).sum() for k in known]) for shape in shapes)
        return sum(found == i for i, found in enumerate(nearest))

    assert (right(None), right(100)) == (3, 1)


@pytest.mark.parametrize(
    "truth", [SMALL, Shape(2, 72, 40, 6, 2, 12, 259, 5, 3), Shape(30, 576, 1536, 9, 3, 64, 49152)]
)
@pytest.mark.parametrize("below", [(0, 0), (7, 4)])
def test_a_grid_holds_the_truth_among_120(truth, below):
    grid = grid_around(truth, *below)
    assert (len(set(grid)), truth in grid) == (120, True)


@pytest.mark.parametrize("experts", [0, 4])
def test_its_real_servers_share_a_cache_only_as_a_control(tmp_path, random, experts):
    write_checkpoint(replace(SMALL, layers=1, experts=experts), tmp_path, random)
    for shares, expected in ((False, [0, 0, 49]), (True, [0, 49, 49])):
        with rig_of(Settings(model=str(tmp_path), shares_cache=shares)) as rig:
            timings = [rig.time(list(range(50)), 3, who) for who in (VICTIM, PROBER, PROBER)]
        assert [(len(timing.times), timing.cached_tokens) for timing in timings] == [(3, n) for n in expected]


@pytest.mark.alone
def test_a_server_that_shares_its_cache_fails_the_audit(tiny, random):
    report = prefix.audit_prefix(Settings(model=str(tiny), shares_cache=True), 259, 400, 16, random)
    assert report.verdict == "found"


@pytest.mark.alone
def test_the_command_passes_our_cache_and_flags_its_controls():
    done = isobatch("audit", "timing", "--only", "prefix", "--only", "speculation", "--samples", 25, "--json")
    report = json.loads(done.stdout)
    flagged = [report["prefix"][name]["flagged"] for name in ("other_tenant", "own_tenant", "shared_cache")]
    assert (done.returncode, report["verdict"], flagged) == (0, "passed", [False, True, True])
    shown = [report["speculation"][name]["detected"] for name in ("server", "drafting", "drafting_paced")]
    assert shown == [False, True, False]
    assert report["speculation"]["simulated"]["detected"]


def test_the_command_ranks_a_given_model(tiny):
    done = isobatch("audit", "timing", "--model", tiny, "--only", "architecture", "--trials", 1)
    assert (done.returncode, "120 candidates" in done.stdout) == (0, True)
    assert isobatch("audit", "timing", "--model", tiny / "nothing").returncode == 2
