"""`isobatch tune`, mostly on benches whose times are scripted."""

import json
import math
import random
from types import SimpleNamespace

import pytest

import isobatch
from isobatch.jobs.summary import Tally
from isobatch.jobs.tuned import Profile, Settings, profile_path
from isobatch.loading.options import EngineOptions
from isobatch.loading.saved import write_saved
from isobatch.planning.tuning import tuner
from isobatch.planning.tuning.trials import Defaults, Trial
from support import batches


class Scripted:
    defaults = Defaults(512, 4096, 4, ["f32"], 0.0)

    def __init__(self, speed, count, monkeypatch):
        self.speed, self.count, self.now, self.widths, self.draw = speed, count, 0.0, [], random.Random(0)
        self.tally = lambda settings: Tally(succeeded=1)
        monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: self.now))

    def run(self, each, rows, most_seconds):
        trials = []
        for bench, settings in enumerate(each):
            seconds = (
                len(rows) * (1 + bench / 10) / 20 / self.speed(settings) * self.draw.lognormvariate(0, 0.01)
            )
            share = min(most_seconds / seconds, 1)
            trials.append(
                Trial(seconds * share, int(1e6 * share), 100, self.tally(settings) if share == 1 else None)
            )
        self.now += max(trial.seconds for trial in trials)
        self.widths.append(len(each))
        return trials

    def search(self, **fixed):
        return tuner.search(self, range(1000), EngineOptions(**fixed), 300, False, 0)


def peaked(settings):
    """Best with steps of 1,536 tokens, at 1.28 times the defaults."""
    distance = math.log2((settings.step_tokens or 512) / 1536)
    return math.exp(-0.1 * distance**2) * (settings.threads or 4) * (settings.max_running or 100) ** 0.2


@pytest.mark.parametrize("workers", [1, 3])
def test_a_better_setting_is_found_and_confirmed_in_time(monkeypatch, workers):
    benches = Scripted(peaked, workers, monkeypatch)
    found = benches.search()
    assert peaked(Settings(**found.settings)) > 0.95 * peaked(Settings(1536)) and found.speed_up > 1.2
    assert 200 < benches.now < 330 and len(found.trials) < found.choices
    assert benches.widths.count(workers) > 0.8 * len(benches.widths)


def test_a_lucky_setting_is_not_kept(monkeypatch):
    def lucky(settings):
        return 1.3 if settings.step_tokens and benches.now < 200 else 1

    found = (benches := Scripted(lucky, 1, monkeypatch)).search()
    assert found.candidate and (found.settings, found.speed_up) == ({}, 1)


def test_options_that_are_given_are_held(monkeypatch):
    found = Scripted(peaked, 1, monkeypatch).search(step_tokens=512, threads=4)
    assert {name for pull in found.trials for name in pull.settings} == {"max_running"}


def test_a_search_that_cannot_work_is_refused(monkeypatch):
    with pytest.raises(isobatch.SetupError, match="nothing to tune"):
        Scripted(peaked, 1, monkeypatch).search(step_tokens=512, threads=4, max_running=9)
    with pytest.raises(isobatch.SetupError, match="needs --minutes"):
        Scripted(lambda _: 1e-4, 1, monkeypatch).search()


def test_control_a_setting_that_changes_a_result_stops_it(monkeypatch):
    benches = Scripted(peaked, 1, monkeypatch)
    benches.tally = lambda settings: Tally(succeeded=1, _hashes=settings.step_tokens or 0)
    with pytest.raises(isobatch.IsobatchError, match="different results"):
        benches.search()


def test_run_takes_up_a_profile_and_says_so(job):
    digest = job.run(batches.varied_rows(40)).digest
    done = batches.isobatch("tune", job.input, "--model", job.model, "--minutes", 0.03, "--json")
    found, path = json.loads(done.stdout), profile_path(str(job.model), EngineOptions(), False)
    assert len(found["trials"]) > 1 and found["profile"] == str(path)
    assert "Using the profile" in batches.isobatch(*job.arguments, "--precision", "f32").stderr
    write_saved(path, Profile(1, "in.jsonl", Settings(step_tokens=64, threads=1)))
    done = job.run(overwrite=True, threads=2)
    assert (done.step_tokens, done.threads, done.digest) == (64, 2, digest)
    assert job.run(overwrite=True, precision="int8").step_tokens != 64
