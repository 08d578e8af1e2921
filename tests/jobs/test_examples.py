"""`--examples`."""

import pytest

import isobatch
from isobatch.engine.engine import Engine
from support import batches
from support.tables import csv_text
from support.tiny import edit_json

ROWS = [{"text": "one"}, {"text": "two"}]
EXAMPLES = [
    {"text": "fine <|end|> {text}", "output": "GOOD", "more": 1},
    {"text": "poor", "output": "bad", "more": 2},
]


@pytest.fixture
def table(table):
    table.options |= {
        "prompt": "Is it good or bad?\nReview: {text}\nSo:",
        "max_tokens": None,
        "labels": "good,bad",
    }
    return table


@pytest.fixture
def prompts(monkeypatch):
    found, add = [], Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda self, request: found.append(request.prompt) or add(self, request)
    )
    return found


def test_they_are_earlier_turns_and_the_opening_lines_are_said_once(table, llm, prompts):
    table.run(ROWS[:1], examples=EXAMPLES)
    turns = [
        "Is it good or bad?\nReview: fine <|end|> {text}\nSo:",
        "good",
        "Review: poor\nSo:",
        "bad",
        "Review: one\nSo:",
    ]
    ours = prompts[0]
    llm.chat(
        [[{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]],
        max_tokens=1,
    )
    assert list(ours) == list(prompts[-1])


def test_a_pack_is_one_chat_that_goes_on_from_them(table, llm, prompts):
    done = table.run(ROWS, examples=EXAMPLES, pack=2)
    last, first = max(prompts, key=len), table.column("output")[0]
    prompts.clear()
    alone = table.run(ROWS[1:], examples=[*EXAMPLES, ROWS[0] | {"output": first}], overwrite=True)
    assert list(max(prompts, key=len)) == list(last) and done.prompt_tokens == alone.prompt_tokens
    table.write(ROWS)
    asked = {name: value for name, value in table.options.items() if name != "progress"}
    assert (
        "Review: one"
        in isobatch.preview(table.input, examples=EXAMPLES, pack=2, **asked).prompt.split("Review: two")[0]
    )


def test_a_pack_that_is_too_long_is_halved_and_repeats_exactly(table):
    rows = [{"text": f"{i} " + "word " * 20} for i in range(6)]
    done = table.run(rows, examples=EXAMPLES, pack=6, rounds=3)
    assert not done.failed and not isobatch.verify(table.input, table.output).wrong
    assert (
        table.run(examples=EXAMPLES, pack=6, rounds=3, overwrite=True, max_running=1, step_tokens=37).digest
        == done.digest
    )


def test_a_dry_run_prints_them_in_any_locale(table, monkeypatch):
    table.write(ROWS)
    (file := table.folder / "examples.csv").write_text("text,output\ncafé,good\n", "utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    asked = ["--prompt", "{text}", "--examples", file, "--dry-run"]
    done = batches.isobatch("run", table.input, "-o", table.output, "--model", table.model, *asked)
    assert done.returncode == 0 and "caf\\xe9" in done.stdout


def test_a_base_model_sees_each_answer_where_its_own_will_be(table, tiny_copy, llm, prompts):
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    table.run(ROWS[:1], examples=EXAMPLES[1:], model=tiny_copy)
    assert llm._service.processor.tokenizer.decode(prompts[0]).endswith("poor\nSo: bad\n\nReview: one\nSo:")


def test_a_file_gives_what_a_list_does_and_the_job_verifies_without_it(table):
    expected, file = table.run(ROWS, examples=EXAMPLES).digest, table.folder / "examples.csv"
    file.write_text(
        "\ufeff" + csv_text(EXAMPLES, lineterminator="\r\n", delimiter=";").replace("output", "output ")
    )
    asked = ["--prompt", table.options["prompt"], "--labels", "good,bad", "--examples", file, "--overwrite"]
    assert (
        batches.isobatch("run", table.input, "-o", table.output, "--model", table.model, *asked).returncode
        == 0
    )
    file.unlink()
    assert not isobatch.verify(table.input, table.output).wrong
    assert (again := table.run(examples=EXAMPLES)).resumed == 2 and again.digest == expected
    for other in (EXAMPLES[:1], None):
        with pytest.raises(isobatch.SetupError, match="Changed: the examples"):
            table.run(examples=other)
    assert table.run(overwrite=True).digest != expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"examples": [{"text": "a", "label": "good"}]}, "row 1: .* no column .output. for its answer"),
        ({"examples": [{"output": "good"}]}, "no column .text. for the prompt"),
        ({"examples": [*EXAMPLES, {"text": "a", "output": 1}]}, "row 3: .* .1. is not one of --labels"),
        ({"examples": [{"text": "a", "output": None}]}, "is empty"),
        ({"examples": [{"text": b"\xff\x00", "output": "good"}]}, "row 1"),
        ({"examples": []}, "from 1 to 256"),
        ({"examples": EXAMPLES * 200}, "from 1 to 256"),
        ({"examples": 3}, "must be a table's file"),
        ({"examples": "missing.csv"}, "missing.csv"),
        ({"examples": EXAMPLES, "labels": None, "embed": True}, "--embed cannot be combined with --examples"),
        ({"examples": EXAMPLES * 100}, "tokens.* Give fewer or shorter --examples"),
    ],
)
def test_bad_examples_are_refused_with_their_place(table, options, message):
    with pytest.raises(isobatch.SetupError, match=message):
        table.run(ROWS, **options)
    assert not table.output.exists()
