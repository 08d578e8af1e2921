import json
import math
from pathlib import Path

import pytest

import isobatch
from isobatch.engine.request import Score
from isobatch.jobs.inputs.wording import wording_for
from isobatch.protocol.labels import LabelTree

LABELS = ["a", "ab", "abc", "b", "a very long label, é字"]
ROWS = [{"text": "x" * n} for n in range(1, 40)]


@pytest.fixture
def table(table):
    table.options["max_tokens"] = None
    return table


def start_probability(llm, prompt, text):
    (result,) = llm.generate(prompt + text, max_tokens=0, echo=True, logprobs=0)
    return math.exp(math.fsum(result.body["choices"][0]["logprobs"]["token_logprobs"][-len(text.encode()) :]))


def test_probabilities_are_those_of_scoring_each_spelling_alone(table, llm):
    table.run([{"text": "x" * 100}], labels=LABELS, precision="bf16")
    prompt = isobatch.preview(table.input, **table.options, labels=LABELS).prompt
    cases = [{case(label) for case in (str.lower, str.upper, str.title, str.capitalize)} for label in LABELS]
    owners = {
        o + s: label
        for label, each in zip(LABELS, cases, strict=True)
        for s in each
        for o in ("", " ", "**", '"')
    }
    starts, own = {text: start_probability(llm, prompt, text) for text in owners}, dict.fromkeys(LABELS, 0)
    for text, start in starts.items():
        own[owners[text]] += start
        if shorter := [other for other in starts if text.startswith(other) and other != text]:
            own[owners[max(shorter, key=len)]] -= start
    (row,), mass = table.rows(), sum(own.values())
    assert row["probabilities"] == pytest.approx(
        {label: part / mass for label, part in own.items()}, abs=2e-3
    )
    assert row["label_mass"] == pytest.approx(mass, rel=2e-3)
    assert 0 < row["probabilities"][LABELS[-1]] < 1e-40 and row["output"] == max(own, key=own.get)
    # The control: the given spellings alone tell another story.
    assert sum(starts[label] for label in ("a", "b")) != pytest.approx(mass, rel=0.05)


def test_the_prompt_is_computed_once(table):
    summary = table.run([{"text": "x" * 200}], labels=["abcdefgh", "b"])
    # The sample of what the model wanted costs one more.
    assert 7 <= summary.computed_prompt_tokens - summary.prompt_tokens < 20


def test_the_same_bits_whatever_the_batch(table):
    digest, journal = table.run(ROWS, labels=LABELS).digest, table.journal.read_bytes()
    assert table.run(overwrite=True, max_running=1, labels=LABELS).succeeded == len(ROWS)
    assert table.journal.read_bytes() == journal
    assert table.run(ROWS[::-1], overwrite=True, step_tokens=3, kv_tokens=208, labels=LABELS).digest == digest
    assert table.run(overwrite=True, precision="bf16", labels=LABELS).digest != digest


@pytest.mark.parametrize("prompt", ["{text}", "Say yes, no or not sure: {text}"])
@pytest.mark.parametrize("pack", [None, 2])
def test_the_labels_case_changes_no_bit(table, prompt, pack):
    def results(labels):
        table.run(ROWS[:4], overwrite=True, prompt=prompt, labels=labels, pack=pack)
        return [
            (row["output"].lower(), list(row["probabilities"].values()), row["label_mass"])
            for row in table.rows()
        ]

    expected = results("yes,no,not sure")
    assert results("Yes,No,Not Sure") == results("YES,NO,NOT SURE") == expected != results("yes,no,unsure")


@pytest.mark.parametrize(
    ("labels", "said", "instruction"),
    [
        (["yes", "no"], "Answer Yes or NO.", ""),
        (["yes", "no"], "Say yes if you know.", "Answer with exactly one of: Yes, No."),
        (["A", "B"], "Choose a category.", "Answer with exactly one of: A, B."),
        (["1", "2"], "In 2021", "Answer with exactly one of: 1, 2."),
        (["是", "否"], "回答是或否", ""),
        (["+", "-"], "Write +/-", ""),
        (["US", "us", "a, b"], "", 'Answer with exactly one of: US, us, "A, b".'),
    ],
)
def test_the_model_is_told_labels_that_the_prompt_does_not_name(labels, said, instruction):
    assert wording_for(labels, said).instruction.strip() == instruction


def test_what_is_added_is_in_the_manifest_and_shared_by_the_rows(table):
    table.run(ROWS[:2], labels="good,bad")
    wording = json.loads(Path(f"{table.output}.manifest.json").read_text())["settings"]["question"]["wording"]
    assert wording["spellings"] == [["Good", "good", "GOOD"], ["Bad", "bad", "BAD"]]
    prompt = isobatch.preview(table.input, **table.options, labels="good,bad").prompt
    assert f"user:{wording['instruction']}Review: x" in prompt and "Good, Bad" in prompt


def test_labels_that_differ_only_in_case_stay_apart(table, llm):
    table.run(ROWS[:1], labels="A,a", precision="bf16")
    prompt = isobatch.preview(table.input, **table.options, labels="A,a").prompt
    upper, lower = (sum(start_probability(llm, prompt, o + s) for o in ("", " ", '"')) for s in "Aa")
    assert table.column("probabilities")[0]["A"] == pytest.approx(upper / (upper + lower), abs=2e-3)


def test_a_low_mass_is_told_early_with_what_the_model_wanted(table, caplog):
    summary = table.run(ROWS, labels="good,bad", max_running=1)
    (warning,) = [record.getMessage() for record in caplog.records if "label_mass" in record.getMessage()]
    assert summary.low_label_mass == len(ROWS) and warning.startswith("In 8 of 8 rows so far")
    prompt = f"Answer with exactly one of: Good, Bad.\n\n{table.options['prompt']}"
    table.run(overwrite=True, prompt=prompt, max_tokens=10)
    assert any(repr(text) in warning for text in table.column("output"))


def scores_of(logprobs):
    return {node: Score(0, list(each), list(each.values())) for node, each in logprobs.items()}


def test_a_label_that_the_model_always_extends_loses_to_the_longer_one():
    tree = LabelTree({"New": [(1,)], "New York": [(1, 2)]})
    found = tree.shares(scores_of({(): {1: -3.0}, (1,): {2: 0.0}}))
    assert 0 < found.probabilities["New"] < 1e-7 and found.mass == pytest.approx(math.exp(-3))


def test_other_spellings_are_followed_only_while_they_matter():
    tree = LabelTree({"yes": [(1,), (3, 4), (7,)], "no": [(2,), (5, 6), (7,)]})
    root = {(): {1: -3.0, 2: -2.0, 3: -0.5, 5: -9.5}}
    assert tree.first_nodes == [()] and tree.next_nodes(scores_of(root)) == [(3,)] and 7 not in tree.tokens
    found = tree.shares(scores := scores_of(root | {(3,): {4: -0.1}}))
    assert (tree.next_nodes(scores), found.label, found.path) == ([], "yes", (3, 4))
    assert found.mass == pytest.approx(math.exp(-3) + math.exp(-2) + math.exp(-0.6))
