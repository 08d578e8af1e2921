"""The promise on real weights, through whole jobs."""

import random

import pytest

import isobatch
from isobatch.kernels.variants import usable_variants
from support.batches import choices_by_id, completion, write_rows

pytestmark = pytest.mark.real
STORY = (
    "The lighthouse keeper climbed the stairs at dusk, as she had on every evening for thirty years, and "
    "found that the great lamp was already burning. Nobody else had a key, no boat had called since the "
    "spring, and the dog had not barked once all afternoon. She put down her can of oil and"
)
ROWS = [
    completion("long", STORY, max_tokens=10, temperature=0, logprobs=3, ignore_eos=True),
    completion("fork", STORY[:90] + " lost", max_tokens=20, n=2, top_p=0.9, logprobs=3, ignore_eos=True),
    completion("short", "Seven times eight is", max_tokens=18, seed=1, logprobs=3, ignore_eos=True),
    completion("scored", STORY[:40], max_tokens=1, echo=True, logprobs=1),
]


@pytest.fixture
def run(tmp_path):
    def run(llm, rows=ROWS):
        output = tmp_path / "out.jsonl"
        summary = llm.run(write_rows(tmp_path / "in.jsonl", rows), output, overwrite=True, progress=False)
        assert summary.succeeded == len(rows)
        return choices_by_id(output), summary

    return run


@pytest.fixture(scope="module", params=["bf16", "int8", "int4"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def expected(any_model, precision, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    isobatch.run(
        write_rows(folder / "in.jsonl", ROWS), folder / "out.jsonl", model=any_model, precision=precision
    )
    return choices_by_id(folder / "out.jsonl")


def test_alone_warm_and_shuffled(any_model, precision, expected, run):
    llm = isobatch.LLM(any_model, precision=precision, threads=2, max_running=1)
    alone, cold = run(llm)
    shuffled, warm = run(llm, random.Random(0).sample(ROWS, len(ROWS)))
    assert alone == shuffled == expected
    assert warm.computed_prompt_tokens < cold.computed_prompt_tokens / 3
    # The control: the comparison sees a change of one word far back in the prompt.
    other = run(llm, [completion("long", **ROWS[0]["body"] | {"prompt": STORY.replace("The", "A", 1)})])[0]
    assert other["long"] != expected["long"]


@pytest.mark.parametrize(
    "options",
    [{"step_tokens": 1}, {"step_tokens": 17, "threads": 1}, {"step_tokens": 10**6, "kv_tokens": 96}],
    ids=str,
)
def test_budgets_threads_and_preemption(any_model, precision, expected, run, monkeypatch, options):
    monkeypatch.setattr(
        "isobatch.engine.scheduler.scheduler.RESERVED_TOKENS", 0
    )  # Or these short answers would all fit.
    choices, summary = run(isobatch.LLM(any_model, precision=precision, **options))
    assert choices == expected
    assert bool(summary.preemptions) == ("kv_tokens" in options)


@pytest.mark.parametrize("isa", usable_variants()[1:])
def test_variants(any_model, precision, expected, run, monkeypatch, isa):
    monkeypatch.setenv("ISOBATCH_ISA", isa)
    choices, summary = run(isobatch.LLM(any_model, precision=precision))
    assert (summary.isa, choices) == (isa, expected)
