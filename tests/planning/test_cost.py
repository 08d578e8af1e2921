"""Fitting the cost of a step, keeping it, and who uses it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import isobatch
from isobatch.engine.cost import FittedCost, LinearCost, is_fitted
from isobatch.jobs.tuned import Profile, Settings
from isobatch.loading.saved import read_saved, write_saved
from isobatch.loading.serving import profiled_target
from isobatch.planning.cost import calibration
from isobatch.planning.cost.timings import Timer, Timing
from support.engines import engine_of
from support.families import FAMILIES, model_of
from support.tiny import write_encoder

KNOTS = [1, 8, 32, 128, 512]
TRUTH = FittedCost(KNOTS, [0.015, 0.05, 0.08, 0.14, 0.4], 4e-7, 0.003, 1e-4)


def batch(rng, slowdown):
    timings = []
    for share in (rng.permutation(8) + rng.random(8)) / 8:
        tokens = round(512**share)
        shape = tokens, int(tokens * 2000 * rng.random() ** 2), int(rng.choice([0, 1, tokens]))
        timings.append(Timing(*shape, TRUTH.seconds(*shape) * slowdown() * rng.lognormal(0, 0.03)))
    return timings


@pytest.mark.parametrize("seed", range(4))
def test_the_fit_is_right_though_most_batches_were_disturbed(seed):
    rng = np.random.default_rng(seed)
    slowdowns = [lambda: 1] * 3 + [lambda: 1.6] * 4 + [lambda: rng.uniform(1, 4)] * 3
    batches = [batch(rng, slowdowns[i % 10]) for i in range(40)]
    fresh, held_out = ([t for _ in range(n) for t in batch(rng, lambda: 1)] for n in (3, 20))
    costs = calibration.candidates(batches, KNOTS, LinearCost(0.02, 1e-3, 1e-6, 0))
    assert calibration.error_of(min(costs, key=lambda c: calibration.error_of(c, fresh)), held_out) < 0.04
    timings = [timing for each in batches for timing in each]
    pooled = np.linalg.lstsq(calibration.features(timings, KNOTS), [t.seconds for t in timings])[0]
    assert calibration.error_of(calibration.cost_of(pooled, KNOTS), held_out) > 0.3


def test_the_cost_is_the_product_that_was_fitted_and_goes_on_straight():
    timings = batch(np.random.default_rng(0), lambda: 1)
    weights = [*TRUTH.times, TRUTH.per_key, TRUTH.head, TRUTH.per_output]
    expected = [TRUTH.seconds(*timing[:3]) for timing in timings]
    assert calibration.features(timings, KNOTS) @ weights == pytest.approx(expected)
    assert TRUTH.seconds(896, 0, 0) == pytest.approx(0.66)


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_of_every_family_can_be_timed(family):
    service = SimpleNamespace(
        engine=engine_of(model_of(family, "bf16")), loaded=SimpleNamespace(offload=None, adapters=())
    )
    timings = Timer(service).batch(8)
    assert len({timing.tokens for timing in timings}) > 3 and all(timing.seconds > 0 for timing in timings)


def test_an_encoder_is_calibrated(tmp_path):
    service = isobatch.LLM(write_encoder(tmp_path / "encoder"))._service
    assert calibration.calibrate(service).per_output == 0
    assert is_fitted(isobatch.LLM(tmp_path / "encoder")._service.engine.config.cost)


def test_a_saved_cost_is_for_one_precision_and_thread_count_and_changes_no_bit(tiny):
    llm = isobatch.LLM(tiny, precision="bf16", threads=1)
    before = llm.generate("abc", max_tokens=8, logprobs=1)[0].body["choices"]
    assert not is_fitted(llm._service.engine.config.cost)
    cost = calibration.calibrate(llm._service)
    assert llm.generate("abc", max_tokens=8, logprobs=1)[0].body["choices"] == before
    assert isobatch.LLM(tiny, precision="bf16", threads=1)._service.engine.config.cost == cost
    for other in ({"precision": "f32", "threads": 1}, {"precision": "bf16", "threads": 2}):
        assert not is_fitted(isobatch.LLM(tiny, **other)._service.engine.config.cost)


def test_narrow_options_do_not_spoil_the_saved_cost(tiny_models, monkeypatch):
    monkeypatch.setattr(calibration, "SECONDS", 0)
    monkeypatch.setattr("isobatch.planning.cost.timings.LONGEST_SECONDS", 1e9)
    calibration.calibrate(service := isobatch.LLM(tiny_models["llama"], kv_tokens=32)._service)
    assert not service.loaded.cost_path.exists()
    service = isobatch.LLM(tiny_models["llama"], step_tokens=4, max_running=1)._service
    assert calibration.calibrate(service).knots[-1] == 512 and service.loaded.cost_path.exists()


def test_the_server_and_the_offload_planner_take_it(tiny, monkeypatch):
    monkeypatch.setattr(calibration, "SECONDS", 0)
    write_saved(isobatch.LLM(tiny, precision="int8")._service.loaded.cost_path, TRUTH)
    target = profiled_target(isobatch.LLM(tiny, precision="int8")._service.engine, None)
    assert (
        target.seconds == pytest.approx(10 * TRUTH.seconds(1, 0, 1))
        and 100 < target.room(0, 0, 0, 0, 999) < 160
    )
    service = isobatch.LLM(tiny, precision="int8", expert_memory="40kB")._service
    fixed, per_token = TRUTH.line(512)
    costs, work = service.loaded.offload.costs, service.engine.model.works[0]
    assert service.engine.config.cost.compute == TRUTH and costs.expert == pytest.approx(
        fixed / 2 / work.experts
    )
    assert 2 * (work.top_k * costs.row + costs.token) == pytest.approx(per_token)
    assert calibration.calibrate(service) != TRUTH


@pytest.mark.parametrize(
    "change", [{"isobatch_cost": 2}, {"times": [1, 2]}, {"knots": [1] * 5}, {"head": -1}, None]
)
def test_a_damaged_or_later_file_is_passed_over(tmp_path, caplog, change):
    write_saved(path := tmp_path / "cost.json", TRUTH)
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "{")
    assert read_saved(path, FittedCost) is None and "passed over" in caplog.text


def test_files_of_format_1_open():
    """These must never be regenerated: they stand for what users have on disk."""
    folder = Path(__file__).with_name("format_1")
    assert read_saved(folder / "cost.json", FittedCost) == TRUTH
    assert read_saved(folder / "profile.json", Profile).settings == Settings(step_tokens=256, threads=1)
