"""Rows that share a prefix compute it once, wherever they are in the file."""

import random
from contextlib import closing

import pytest

from isobatch.bench.measure import unique_tokens
from isobatch.jobs import planner
from support.batches import chat, choices_by_id, completion, read_records


def run_shuffled(job, prompts, **options):
    rows = [completion(str(i), prompt, ignore_eos=True) for i, prompt in enumerate(prompts)]
    random.Random(0).shuffle(rows)
    return job.run(rows, overwrite=True, **options)


GROUPS = [[group] * 200 + [100 + member] * 20 for group in range(12) for member in range(16)]


def test_the_papers_saving_with_room_for_two_groups(job, monkeypatch):
    summary = run_shuffled(job, GROUPS, kv_tokens=1100)
    assert summary.computed_prompt_tokens == 12 * (200 + 16 * 20)
    assert 1 - summary.computed_prompt_tokens / summary.prompt_tokens == pytest.approx(0.8523, abs=1e-4)
    # The control: in the order of the file, the same pool loses most of the saving. The results are the same.
    monkeypatch.setattr(planner, "SORTED_BYTES", 0)
    unplanned = run_shuffled(job, GROUPS, kv_tokens=1100)
    assert unplanned.computed_prompt_tokens > 4 * summary.computed_prompt_tokens
    assert unplanned.digest == summary.digest


@pytest.mark.parametrize(
    ("stems", "saved"),
    [
        ([[1] + [2] * 7] * 2 + [[1]] * 3, 11),
        ([[1] * 100 + [pair] * 10 for pair in (2, 2, 3, 3)], 320),
        ([[1] * 25 + [2] * 10 + [pair] * 11 for pair in (3, 3, 4, 4)] + [[1] * 25] * 2, 177),
    ],
)
def test_every_level_of_the_tree_is_kept(job, stems, saved):
    summary = run_shuffled(job, [[*stem, 50 + i] for i, stem in enumerate(stems)])
    assert summary.prompt_tokens - summary.computed_prompt_tokens == saved


def test_nested_prefixes_in_a_small_pool(job):
    prompts = [[a] * 90 + [b] * 70 + [c] * 9 for a in range(3) for b in range(3, 8) for c in range(8, 12)]
    assert run_shuffled(job, prompts, kv_tokens=400).computed_prompt_tokens == unique_tokens(prompts)


def test_a_huge_file_starts_on_a_window_and_plans_the_rest_whole(job, monkeypatch):
    monkeypatch.setattr("isobatch.jobs.executor.SCAN_SECONDS", 0)  # The window is one row.
    assert run_shuffled(job, GROUPS, kv_tokens=1100).computed_prompt_tokens <= unique_tokens(GROUPS) + 200


def test_chats_are_grouped_and_report_their_cached_tokens(job):
    rows = [chat(f"{q}{topic}", topic * 150 + q) for q in "123" for topic in "abcdef"]
    summary = job.run(rows, kv_tokens=400)
    usage = [record["response"]["body"]["usage"] for record in read_records(job.output)]
    cached = [each["prompt_tokens_details"]["cached_tokens"] for each in usage]
    assert sum(count > 150 for count in cached) == 12
    assert sum(cached) == summary.prompt_tokens - summary.computed_prompt_tokens


def test_duplicates_and_choices_compute_the_prompt_once(job):
    rows = [completion(str(i), "a" * 40, n=3, temperature=i % 2, logprobs=1) for i in range(6)]
    assert job.run(rows).computed_prompt_tokens == 40
    together = choices_by_id(job.output)
    for row in rows:
        job.run([row], overwrite=True, max_running=1)
        assert choices_by_id(job.output).items() <= together.items()


def test_equal_greedy_requests_decode_once(llm):
    counters = llm._service.engine.counters
    before = counters.tokens
    results = llm.generate(["~once"] * 5, n=2, temperature=0, max_tokens=10, ignore_eos=True)
    assert counters.tokens - before == 5 + 9
    assert [result.body["usage"]["completion_tokens"] for result in results] == [20] * 5


def test_duplicates_fail_together(llm):
    assert all("not finite" in result.error for result in llm.generate(["<|poison|>"] * 3, n=2, seed=1))


def test_decode_heavy_groups_start_first_and_stay_together():
    bodies = [
        ("a" * 99 + "1", 1),
        ("z" * 99 + "2", 200),
        ("m" * 99, 30),
        ("z" * 99 + "1", 1),
        ("a" * 99 + "0", 1),
    ]
    with closing(planner.Planner()) as plan:
        for line, (prompt, limit) in enumerate(bodies):
            plan.add(line, {"prompt": prompt, "max_tokens": limit})
        plan.plan()
        assert list(iter(plan.take, None)) == [3, 1, 2, 4, 0]
