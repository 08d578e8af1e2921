"""The example that trains stacks of mixers."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

import isobatch

EXAMPLE = Path(__file__).parents[2] / "examples" / "placement"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return runpy.run_path(EXAMPLE / "train.py")


def test_the_engine_gives_a_trained_stack_its_own_probabilities(example, tmp_path):
    lines = [
        f"Line {n} says that the quick brown fox jumps over the lazy dog, once again." for n in range(20)
    ]
    stack = example["fresh_stack"](folder := tmp_path / "latin", "latin", 16, 0)
    assert example["trained_loss"](stack, folder, lines, 20, 0) < 5
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(lines[3]).ids
    body = isobatch.LLM(folder).generate([tokens], max_tokens=1, echo=True, logprobs=0)[0].body
    theirs = torch.tensor(body["choices"][0]["logprobs"]["token_logprobs"][1 : len(tokens)])

    def gap():
        ours = stack(torch.tensor([tokens[:-1]]))[0].log_softmax(1)[range(len(theirs)), tokens[1:]]
        return (ours - theirs).abs().max()

    assert gap() < 1e-4
    stack.config["sliding_window"] += 1
    assert gap() > 1e-3


def test_the_arrangements_are_matched_in_weights(example, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("\n".join(json.dumps({"text": f"{n} " * 50}) for n in range(20)))
    given = [
        tmp_path / "text",
        "--field=text",
        "-o",
        tmp_path,
        "--steps=0",
        "--seeds=1",
        "--arrangements",
        "banded",
        "alike",
    ]
    monkeypatch.setattr("sys.argv", ["train.py", *map(str, given)])
    example["main"]()
    banded, alike = (json.loads(line)["weights"] for line in capsys.readouterr().out.splitlines())
    assert 1 < banded / alike < 1.01
