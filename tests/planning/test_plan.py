"""`isobatch plan`, with a cost that is given, so that no test reads a clock."""

import json
import math

import numpy as np
import pytest

import isobatch
from isobatch.engine.cost import FittedCost
from isobatch.files.places import place_of
from isobatch.loading.saved import write_saved
from isobatch.planning import clipping
from isobatch.planning.capacity import traffic
from isobatch.planning.capacity.trace import read_trace
from isobatch.planning.job import sample
from isobatch.planning.job.pilot import lengths_of
from support import batches
from support.batches import completion, write_rows
from support.tables import numbered
from support.tiny import write_encoder

# So slow that the host's own time does not show.
COST = FittedCost([1, 16, 512], [10, 40, 500], 1e-3, 1, 0.5)


@pytest.fixture(scope="module")
def priced(tiny):
    write_saved(isobatch.LLM(tiny)._service.loaded.cost_path, COST)
    return tiny


def rows_of(count, **fields):
    stems = ["x" * 90, "yz" * 20, "w"]
    return [
        completion(f"r{i}", f"{stems[i % 3]}{i * 7919:x}", max_tokens=1 + i % 9, **fields)
        for i in range(count)
    ]


def priced_run(job, **options):
    llm = isobatch.LLM(job.model, **options)
    done = llm.run(job.input, job.output, progress=False, overwrite=True)
    return done, llm._service.engine.counters.modelled_seconds


@pytest.mark.parametrize("options", [{}, {"step_tokens": 40, "max_running": 5, "kv_tokens": 256}])
def test_a_plan_takes_the_steps_of_the_real_job(priced, job, options):
    write_rows(job.input, [*rows_of(60, ignore_eos=True, n=2, logprobs=1), b"broken"])
    found, (done, seconds) = isobatch.plan(job.input, model=priced, **options), priced_run(job, **options)
    names = "rows", "failed", "prompt_tokens", "computed_prompt_tokens", "completion_tokens"
    assert [getattr(found, name) for name in names] == [getattr(done, name) for name in names]
    assert found.seconds == pytest.approx(seconds, rel=0.01)
    assert found.seconds != pytest.approx(priced_run(job, max_running=1)[1], rel=0.1)


def test_a_sample_stands_for_a_large_job(priced, job, monkeypatch):
    write_rows(job.input, rows_of(2000, ignore_eos=True))
    monkeypatch.setattr(sample, "RUNS", 6)
    monkeypatch.setattr(sample, "RUN_ROWS", 64)
    found = isobatch.plan(job.input, model=priced, max_running=64)
    assert (found.rows, found.simulated_rows) == (2000, 384) and "like the 384" in " ".join(found.assumptions)
    assert found.seconds == pytest.approx(priced_run(job, max_running=64)[1], rel=0.1)


def test_a_billion_rows_on_a_thousand_workers(priced, job):
    write_rows(job.input, rows_of(300, ignore_eos=True))
    one, many = (isobatch.plan(job.input, model=priced, rows=10**9, workers=n) for n in (1, 1000))
    assert many.seconds - many.driver_seconds == pytest.approx(one.seconds / 1000, rel=0.1)
    assert many.driver_seconds > 1000 and "1,000 workers" in " ".join(many.assumptions)


def test_answers_that_end_early_are_measured(priced, job):
    write_rows(
        job.input, [completion(f"r{i}", f"p{i}", max_tokens=300, stop=list("abcd")) for i in range(96)]
    )
    found, (done, _) = isobatch.plan(job.input, model=priced), priced_run(job)
    assert (
        found.completion_tokens == pytest.approx(done.completion_tokens, rel=0.3)
        and done.completion_tokens < 15000
    )
    assert isobatch.plan(job.input, model=priced, answer_tokens=7).completion_tokens == 7 * 96


def test_an_unfinished_answer_is_like_the_longer_ones():
    assert sorted(lengths_of([(5, True), (20, False), (30, True)])) == [5, 30, 30]
    assert sorted(lengths_of([(5, True), (20, False)])) == [5, math.inf]


@pytest.mark.parametrize(
    "question",
    [
        {"labels": "yes,no way,no", "max_tokens": None},
        {"labels": "a,b", "max_tokens": None, "pack": 3, "early_stop": False},
        {"schema": {"type": "array", "minItems": 9}},
    ],
)
def test_tables(priced, table, question):
    done = table.run(numbered(12), **question)
    found = isobatch.plan(table.input, **table.options | question)
    assert (found.failed, found.prompt_tokens, found.completion_tokens) == (
        0,
        done.prompt_tokens,
        done.completion_tokens,
    )


def test_the_command_calibrates_once(tmp_path, table):
    table.write(numbered(5))
    asked = [
        "plan",
        table.input,
        "--model",
        write_encoder(tmp_path / "encoder"),
        "--prompt",
        "{text}",
        "--embed",
    ]
    first, second = (
        batches.isobatch(*asked, "--json"),
        batches.isobatch(*asked, "--rows", "1e9", "--workers", 1000),
    )
    assert "Timing steps" in first.stderr and json.loads(first.stdout)["seconds"] > 0
    assert "Timing steps" not in second.stderr and "1,000,000,000" in second.stdout


@pytest.fixture
def trace(tmp_path):
    rng = np.random.default_rng(0)
    rows = (
        f"2023-11-16 18:{i // 60:02}:{i % 60:02}.9799600,{rng.integers(1, 99)},{rng.integers(30)}"
        for i in range(200)
    )
    (tmp_path / "trace.csv").write_text(
        "\r\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows, "2023-11-16 18:03:20,999,1"])
    )
    return tmp_path / "trace.csv"


def test_one_at_a_time_our_scheduler_is_the_mg1_queue(priced):
    def waits(max_running):
        engine = isobatch.LLM(priced, max_running=max_running)._service.engine
        engine = engine.variant(cost=FittedCost([1, 512], [1, 1], 0, 0, 0))
        drawn = traffic.Traffic.drawn(np.array([5, 5]), np.array([1, 4]), 12000, 0)
        return traffic.serve(engine, 1e6, drawn, 0.2).start.mean()

    assert waits(1) == pytest.approx(clipping([1, 4], 0.2, 1).wait[-1], rel=0.1) and waits(8) < 0.3


def test_a_servers_plan(priced, trace):
    found = isobatch.plan_server(trace, model=priced, rate=0.002, requests=200, weight=0.99)
    assert (found.requests, found.ours.replicas) == (200, 1) and found.assumptions[-1].endswith("cut: 1.")
    assert found.policies[0].wait == pytest.approx(found.unlimited.wait, rel=1e-4)
    assert found.best_limit.wait < found.unlimited.wait and 0 < found.best_limit.clipped < 1
    for policy in found.policies:
        assert abs(policy.wait - policy.simulated_wait) < 4 * policy.standard_error
        assert found.ours.wait < policy.wait


def test_the_replicas_for_a_latency(priced, trace):
    def planned(latency):
        return isobatch.plan_server(trace, model=priced, rate=0.05, latency=latency, requests=100)

    found = planned(600)
    assert found.policies[0].wait is None and found.ours.load <= 0.9 and found.ours.total_p95 > 600
    assert found.for_latency.replicas > found.ours.replicas and found.for_latency.total_p95 <= 600
    assert planned(60).for_latency is None


def test_the_command_prints_a_table_and_draws(priced, trace):
    picture = trace.with_name("plan.png")
    done = batches.isobatch(
        "plan", "--trace", trace, "--model", priced, "--rate", 0.002, "--requests", 50, "--plot", picture
    )
    assert done.returncode == 0 and "elastic" in done.stdout and picture.read_bytes().startswith(b"\x89PNG")


def test_azures_traces_are_read_as_they_are(data):
    found = read_trace(place_of(data / "AzureLLMInferenceTrace_conv.csv"))
    assert (found.prompts[0], found.answers[0], len(found.prompts), round(found.rate, 1)) == (
        374,
        44,
        19366,
        5.5,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ContextTokens,GeneratedTokens\n5,6\n7,-1\n", "line 3: GeneratedTokens is '-1'"),
        ("ContextTokens,GeneratedTokens\n5,6\n", "needs --rate"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n,5,6\n,7,8\nTotal,12,14\n", "line 4: This is a total"),
        ("ContextTokens,GeneratedTokens\n", "no requests"),
        ("a,b\n1,2\n", "ContextTokens"),
    ],
)
def test_bad_traces(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(isobatch.SetupError, match=message):
        isobatch.plan_server(tmp_path / "t.csv", model="none")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "either"), (["in", "--rate", 1], "needs --trace"), (["--trace", "t", "--rows", 5], "is for a job")],
)
def test_mixed_up_options(arguments, message):
    done = batches.isobatch("plan", *arguments)
    assert done.returncode == 2 and message in done.stderr
