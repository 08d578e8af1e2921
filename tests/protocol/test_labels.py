import math

import pytest

from isobatch.engine.request import Score
from isobatch.protocol.labels import LabelTree

LABELS = ["a", "ab", "abc", "b", "a very long label, é字"]


def start_probability(llm, prompt, label):
    (result,) = llm.generate(prompt + label, max_tokens=0, echo=True, logprobs=0)
    return math.exp(
        math.fsum(result.body["choices"][0]["logprobs"]["token_logprobs"][-len(label.encode()) :])
    )


def test_probabilities_are_those_of_scoring_each_label_alone(table, llm):
    summary = table.run([{"text": "x" * 100}], labels=LABELS, max_tokens=None, precision="bf16")
    prompt = f"2025<|role|>user:Review: {'x' * 100}<|end|><|role|>assistant:"
    starts = {label: start_probability(llm, prompt, label) for label in LABELS}
    own = starts | {"a": starts["a"] - starts["ab"] - starts[LABELS[-1]], "ab": starts["ab"] - starts["abc"]}
    (row,) = table.rows()
    assert row["probabilities"] == pytest.approx(
        {k: v / sum(own.values()) for k, v in own.items()}, rel=1e-9, abs=0
    )
    assert 0 < row["probabilities"][LABELS[-1]] < 1e-40 and row["output"] == max(own, key=own.get)
    # One pass over the prompt, and one token for each inner node of the labels' tree.
    assert summary.computed_prompt_tokens == summary.prompt_tokens + len(LABELS[-1].encode()) - 1 + 1


def test_the_same_bits_whatever_the_batch(table):
    rows, options = [{"text": "x" * n} for n in range(1, 40)], {"labels": LABELS, "max_tokens": None}
    digest = table.run(rows, **options).digest
    assert table.run(rows[::-1], overwrite=True, step_tokens=3, kv_tokens=128, **options).digest == digest
    assert table.run(overwrite=True, precision="bf16", **options).digest != digest


def test_a_label_that_the_model_always_extends_loses_to_the_longer_one():
    tree = LabelTree(["New", "New York"], [(1,), (1, 2)])
    found = tree.probabilities([Score(0, [1], [-3.0]), Score(0, [2], [0.0])])
    assert 0 < found["New"] < 1e-7 and sum(found.values()) == pytest.approx(1)
