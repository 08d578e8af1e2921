"""Jobs that 9b91caf began. Never regenerate them: they stand for what users have on disk.

jobs.json has each one's options, and the digest that 9b91caf gave for the whole job.
"""

import json
import shutil
from pathlib import Path

import pytest

import isobatch
from support.batches import completion, error_of, read_records
from support.tiny import TEMPLATE, add_tokens

STORED = Path(__file__).with_name("format_1_jobs")
JOBS = json.loads((STORED / "jobs.json").read_text())
# It drops all system messages but the first.
FORGETFUL = TEMPLATE.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")


@pytest.fixture(autouse=True)
def folder(tmp_path, tiny_copy, cases, monkeypatch):
    add_tokens(tiny_copy.rename(tmp_path / "thinker"), ["<think>", "</think>"], FORGETFUL)
    for source in (cases, STORED):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def run(name, **more):
    return isobatch.run(name, JOBS[name]["output"], model="thinker", **JOBS[name]["options"], **more)


@pytest.mark.parametrize("name", JOBS)
def test_it_verifies_and_resumes_with_the_question_that_it_began_with(name):
    job, encoding = JOBS[name], {"encoding": "cp1252"} if name == "windows.csv" else {}
    verdict = isobatch.verify(name, job["output"], **encoding)
    assert (verdict.problems, verdict.recomputed) == ([], job["resumed"])
    for _ in range(2):  # The second time it has today's manifest.
        summary = run(name, **encoding)
        assert (summary.digest, summary.fingerprint) == (job["digest"], job["fingerprint"])
        assert summary.resumed >= job["resumed"] and not isobatch.verify(name, job["output"]).wrong
    assert run(name, overwrite=True, **encoding).digest != job["digest"]


def test_max_tokens_beyond_the_context_fails_all_through_a_job_that_began_so():
    with Path("batch.jsonl").open("a") as file:
        print(json.dumps(completion("long", "x" * 390, max_tokens=11)), file=file)
    run("batch.jsonl")
    assert error_of(read_records(Path("batch.out.jsonl"))[-1])["code"] == "context_length_exceeded"
    run("batch.jsonl", overwrite=True)
    assert not error_of(read_records(Path("batch.out.jsonl"))[-1])


def test_a_job_whose_encoding_was_guessed_says_to_name_it():
    with pytest.raises(isobatch.SetupError, match=r"line 5: .*--encoding cp1252"):
        run("windows.csv")
    with pytest.raises(isobatch.SetupError, match=r"line 5: .*--encoding cp1252"):
        isobatch.verify("windows.csv", "windows.out.csv")


def test_its_output_gets_todays_guards_and_is_then_held_to_them():
    for _ in range(3):  # Until the old output can no longer be the one in place.
        run("text-cell.xlsx")
    output = Path("text-cell.out.csv")
    assert b"\"'=HYPERLINK" in output.read_bytes()
    output.write_bytes(output.read_bytes().replace(b"'=", b"="))
    assert isobatch.verify("text-cell.xlsx", output).wrong


def test_it_resumes_behind_a_uri():
    job = JOBS["batch.jsonl"]
    assert (
        isobatch.run("batch.jsonl", Path(job["output"]).absolute().as_uri(), model="thinker").digest
        == job["digest"]
    )
