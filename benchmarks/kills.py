"""Kills jobs with SIGKILL, resumes them, and fails if a row is lost, repeated or changed.

A kill is aimed at a random moment of a random phase, since by the clock alone few would meet the short phases
that rewrite files. The kernel sends it from a timer, so it is on time on a busy machine too. Each run is the
command line in a fork of this process, which saves starting Python. The model is the tests' tiny one.
"""

import argparse
import ctypes
import gzip
import json
import mmap
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openpyxl
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from isobatch import api, cli
from isobatch.jobs import job
from isobatch.jobs.executor import LocalExecutor
from isobatch.jobs.journal.ledger import Ledger
from isobatch.jobs.journal.output_file import OutputFile
from isobatch.kernels.variants import usable_variants

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.batches import completion, read_records, varied_rows, write_rows
from support.ggufs import write_gguf
from support.images import picture, url_of, write_vision_model
from support.pooling import write_classifier
from support.tables import csv_text, jsonl_text, read_table
from support.tiny import write_encoder, write_model

# In order, each with the call that starts it. Only a resume checks results, and only a table is exported.
PHASES = {
    "opening": (cli, "main"),
    "checking results": (Ledger, "resume"),
    "loading": (api, "with_profile"),
    "writing the manifest": (job, "_begin"),
    "planning": (LocalExecutor, "run"),
    "first results": (OutputFile, "append"),
    "running": (Ledger, "sync"),
    "ordering": (Ledger, "finish"),
    "exporting": (job, "export"),
    "closing": (job, "_summary"),
}
NAMES = list(PHASES)
WEIGHTS = {"running": 4, "ordering": 2, "exporting": 3, "checking results": 2}
ROWS = 120
MOST_KILLS = 4
LIMIT_SECONDS = 120


class Case(NamedTuple):
    input: str
    output: str
    question: tuple[str, ...] = ()
    """Empty for a Batch file."""
    model: str = "granitemoe"
    remote: bool = False
    options: tuple[str, ...] = ()

    @property
    def journal(self) -> str:
        return f"{self.output}.journal" if self.question else self.output


ASK = ("--prompt", "Review: {text}")
WRITE = (*ASK, "--max-tokens", "8", "--temperature", "1")
LABEL = (*ASK, "--labels", "yes,no,not sure")
CASES = {
    "Batch": Case("batch.jsonl", "out.jsonl"),
    "Batch, gzip": Case("batch.jsonl.gz", "out.jsonl", model="llama"),
    "Batch, shards": Case("batches", "out.jsonl"),
    "Batch, to a URI": Case("batch.jsonl", "out.jsonl", remote=True),
    "CSV to CSV": Case("table.csv", "out.csv", WRITE),
    "CSV to a URI": Case("table.csv", "out.parquet", WRITE, remote=True),
    "TSV to TSV, labels": Case("table.tsv", "out.tsv", LABEL),
    "JSONL to JSONL, gzip": Case("table.jsonl", "out.jsonl.gz", WRITE),
    "JSON to Parquet, schema": Case(
        "table.json", "out.parquet", (*ASK, "--schema", "schema.json", "--expand")
    ),
    "Parquet to Parquet, embeddings": Case("table.parquet", "out.parquet", (*ASK, "--embed"), "bert"),
    "CSV to CSV, gzip, packed labels": Case("table.csv.gz", "out.csv.gz", (*LABEL, "--pack", "3")),
    "xlsx to JSONL": Case("table.xlsx", "out.jsonl", WRITE),
    "Parquet shards to CSV, labels": Case("tables", "out.csv", LABEL),
    "Batch, int4": Case("batch.jsonl", "out.jsonl", options=("--precision", "int4")),
    "Batch, GGUF with experts on disk": Case(
        "batch.jsonl", "out.jsonl", (), "moe.gguf", options=("--expert-memory", "1MB")
    ),
    "Batch, adapters": Case("adapted.jsonl", "out.jsonl", (), "llama", options=("--adapter", "own=adapter")),
    "Batch, responses": Case("responses.jsonl", "out.jsonl"),
    "Images to CSV": Case(
        "pictures.jsonl", "out.csv", ("--prompt", "{image}{id}", "--max-tokens", "3"), "smolvlm"
    ),
    "Pairs to Parquet, classes": Case(
        "table.csv", "out.parquet", (*ASK, "--classify", "--pair", "{id}"), "classifier"
    ),
    "A sample, with examples": Case(
        "table.csv", "out.csv", (*LABEL, "--examples", "examples.csv", "--sample", "90")
    ),
}


def write_models(folder: Path) -> None:
    for family in ("granitemoe", "llama"):
        write_model(folder / family, family)
    write_encoder(folder / "bert")
    write_gguf(folder / "moe.gguf", moe=True)
    write_vision_model(folder / "smolvlm", "smolvlm")
    write_classifier(folder / "classifier", "bert")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained(folder / "adapter")


def write_inputs(folder: Path) -> None:
    for name in ("batches", "tables"):
        (folder / name).mkdir()

    rows = varied_rows(ROWS)
    bad = [b"{broken", rows[3], completion("hot", temperature=9), completion("long", "a" * 999), b"{broken"]
    for i, row in enumerate([*bad, rows[-1], rows[8] | {"custom_id": "twin"}]):
        rows.insert(5 + 17 * i, row)
    write_rows(folder / "batch.jsonl", rows)

    # Some rows are equal, one is empty and one is too long.
    texts = [f'{"abc"[i % 3] * (i % 9)} "é",\n{"xyz"[i % 2] * (i % 50)}' for i in range(ROWS)]
    texts[7], texts[40], texts[41], texts[90] = "", texts[2], texts[2], "long " * 200
    table = [{"id": f"{i:04}", "text": text} for i, text in enumerate(texts)]
    (folder / "table.csv").write_text(csv_text(table) + "0998,too,many\n0999,last\n")
    (folder / "table.tsv").write_text(csv_text(table, delimiter="\t"))
    (folder / "table.jsonl").write_text(jsonl_text(table) + "{broken\n" + jsonl_text(table[:2]))
    (folder / "table.json").write_text(json.dumps(table))
    pq.write_table(pa.Table.from_pylist(table), folder / "table.parquet", row_group_size=50)
    book = openpyxl.Workbook()
    for cells in [table[0].keys(), *(row.values() for row in table)]:
        book.active.append(list(cells))
    book.save(folder / "table.xlsx")

    for name in ("batch.jsonl", "table.csv"):
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes()))
    for i in range(3):
        write_rows(folder / f"batches/part-{i}.jsonl", rows[i::3])
        pq.write_table(pa.Table.from_pylist(table[i::3]), folder / f"tables/part-{i}.parquet")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (folder / "schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))

    responses = ({"input": text, "max_output_tokens": 4} for text in texts)
    write_rows(
        folder / "responses.jsonl",
        [{"custom_id": str(i), "url": "/v1/responses", "body": body} for i, body in enumerate(responses)],
    )
    named = [completion(str(i), text, model=("own", "llama")[i % 2]) for i, text in enumerate(texts)]
    write_rows(folder / "adapted.jsonl", named)
    pictures = [row | {"image": url_of(picture(str(i % 9)))} for i, row in enumerate(table[:40])]
    (folder / "pictures.jsonl").write_text(jsonl_text(pictures))
    (folder / "examples.csv").write_text("text,output\ngood,yes\nbad,no\n")


def kill_after(seconds: float) -> None:
    """A POSIX timer can send any signal, and Python has none."""
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)
    times = (ctypes.c_long * 4)(0, 0, *divmod(max(round(seconds * 1e9), 1), 10**9))
    if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) or library.timer_settime(
        timer, 0, times, None
    ):
        raise OSError(ctypes.get_errno(), "cannot set a timer")


class Aim(NamedTuple):
    phase: str
    seconds: float


class Run(NamedTuple):
    status: int
    seconds: dict[str, float]
    """Of each phase that it reached."""

    @property
    def killed(self) -> bool:
        return self.status == -signal.SIGKILL


def run_command(arguments: list[str], folder: Path, aim: Aim | None) -> Run:
    starts = np.frombuffer(mmap.mmap(-1, 8 * len(PHASES)))

    def marking(phase: int, real: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*given: Any, **keywords: Any) -> Any:
            # A step that finishes no row also syncs.
            due = NAMES[phase] != "running" or starts[phase - 1]
            if due and not starts[phase:].any():
                starts[phase] = time.monotonic()
                if aim and aim.phase == NAMES[phase]:
                    kill_after(aim.seconds)
            return real(*given, **keywords)

        return marked

    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(LIMIT_SECONDS)
            os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            os.chdir(folder.parent)
            os.environ["ISOBATCH_CACHE"], sys.argv = str(folder / "cache"), ["isobatch", *arguments]
            for phase, (owner, name) in enumerate(PHASES.values()):
                setattr(owner, name, marking(phase, getattr(owner, name)))
            cli.main()
        except SystemExit as ended:
            status = ended.code
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    reached = np.flatnonzero(starts)
    lengths = np.diff([*starts[reached], time.monotonic()])
    return Run(status, {NAMES[phase]: length for phase, length in zip(reached, lengths, strict=True)})


class Result(NamedTuple):
    status: int
    digest: str
    rows: list[str]
    files: list[str]


def differences(found: Result, expected: Result) -> Iterator[str]:
    for name in ("status", "digest", "files"):
        if getattr(found, name) != getattr(expected, name):
            yield f"{name} {getattr(found, name)}, not {getattr(expected, name)}"
    ours, theirs = Counter(found.rows), Counter(expected.rows)
    counts = {
        "lost or changed": (theirs - ours).total(),
        "repeated": sum(count for row, count in (ours - theirs).items() if row in theirs),
        "unknown": sum(count for row, count in ours.items() if row not in theirs),
    }
    yield from (f"{count} {name}" for name, count in counts.items() if count)
    if ours == theirs and found.rows != expected.rows:
        yield "rows out of order"


class Trial:
    """One case's job, with what it gives and how long its phases take when nothing disturbs it."""

    def __init__(self, case: Case, root: Path) -> None:
        self.case, self.folder = case, root / "job"
        self.output = self.folder / "out" / case.output
        self.clear()
        first = self.run()
        if first.status not in (0, 3):
            sys.exit(f"{case} does not run:\n{self.log()}")
        self.expected = self.result(first.status)
        checking = self.run().seconds["checking results"]
        self.clear()
        second = self.run()
        assert self.result(second.status) == self.expected, "two undisturbed runs differ"
        # The shorter time, since other processes only ever lengthen a phase.
        self.seconds = {phase: min(time, second.seconds[phase]) for phase, time in first.seconds.items()}
        self.seconds["checking results"] = checking

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.output.parent.mkdir(parents=True)

    def run(self, aim: Aim | None = None) -> Run:
        case = self.case
        arguments = ["run", case.input, "-o", self.output.as_uri() if case.remote else str(self.output)]
        arguments += ["--model", case.model, *case.question, *case.options]
        arguments += ["--summary", str(self.folder / "summary.json")]
        # Small steps, so that rows finish a few at a time and out of order.
        arguments += ["--device", "cpu", "--threads", "1", "--max-running", "12", "--kv-tokens", "4096"]
        return run_command(arguments, self.folder, aim)

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    def rows(self) -> list[str]:
        if self.case.question:
            return [json.dumps(row) for row in read_table(self.output)]
        records = read_records(self.output)
        for record in records:
            # These describe the run, and the checksum covers them.
            del (record["error"] or record["response"])["request_id"]
            body = (record["response"] or {}).get("body", {})
            for name in ("created", "created_at"):
                body.pop(name, None)
            for name in ("prompt_tokens_details", "input_tokens_details"):
                body.get("usage", {}).pop(name, None)
        return [json.dumps(record) for record in records]

    def result(self, status: int) -> Result:
        files = sorted(path.name for path in self.output.parent.iterdir())
        return Result(status, self.summary()["digest"], self.rows(), files)

    def saved(self) -> int:
        """The whole lines of the journal."""
        journal = self.output.with_name(self.case.journal)
        return journal.read_bytes().count(b"\n") if journal.exists() else 0

    def aim(self, draw: random.Random) -> Aim:
        saved = self.saved()
        phases = [phase for phase in self.seconds if saved or phase != "checking results"]
        (phase,) = draw.choices(phases, [WEIGHTS.get(phase, 1) for phase in phases])
        done = saved / len(self.expected.rows)
        share = {"running": 1 - done, "checking results": done}.get(phase, 1)
        return Aim(phase, draw.random() * share * self.seconds[phase])

    def disturb(self, draw: random.Random) -> tuple[list[str], list[str]]:
        """The phases in which kills landed, which may be none, and all that was wrong afterwards."""
        self.clear()
        landed, faults, saved = [], [], 0
        while True:
            again = not landed or (len(landed) < MOST_KILLS and draw.random() < 0.5)
            if not (run := self.run(self.aim(draw) if again else None)).killed:
                break
            landed.append(list(run.seconds)[-1])
            if self.saved() < saved:
                faults.append(f"the journal shrank from {saved} rows to {self.saved()}")
            saved = self.saved()
            if self.case.question and self.output.exists() and self.rows() != self.expected.rows:
                faults.append("a kill left part of a table")
        if run.status not in (0, 3):
            return landed, [*faults, f"status {run.status}: {self.log().splitlines()[-1:]}"]
        if self.summary()["resumed"] < saved:
            faults.append(f"only {self.summary()['resumed']} of {saved} saved rows were resumed")
        return landed, [*faults, *differences(self.result(run.status), self.expected)]


def controls(trial: Trial) -> dict[str, list[str]]:
    """What the comparison says of a finished job's output, a row to a line, once that has been spoilt."""
    trial.clear()
    status, lines = trial.run().status, trial.output.read_bytes().splitlines(keepends=True)
    spoilt = {
        "dropped": lines[:-1],
        "repeated": [*lines, lines[-1]],
        "changed": [lines[0].replace(b'"finish_reason":', b'"finish_season":'), *lines[1:]],
        "swapped": [lines[1], lines[0], *lines[2:]],
    }
    found = {}
    for name, kept in spoilt.items():
        trial.output.write_bytes(b"".join(kept))
        found[name] = list(differences(trial.result(status), trial.expected))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()
    if not (names := [name for name in CASES if args.only in name]):
        parser.error(f"the cases are {'; '.join(CASES)}")
    usable_variants()  # Once, and not in every fork.
    phases, cases, faults, missed = Counter(), Counter(), [], 0
    with tempfile.TemporaryDirectory() as folder:
        write_models(root := Path(folder))
        write_inputs(root)
        trials = {name: Trial(CASES[name], root) for name in names}
        caught = {name: controls(Trial(CASES[name], root)) for name in ("Batch", "xlsx to JSONL")}
        for number in range(args.jobs):
            name, draw, landed = names[number % len(names)], random.Random(f"{args.seed} {number}"), []
            while not landed:
                landed, found = trials[name].disturb(draw)
                faults += [f"job {number} ({name}), killed in {landed}: {fault}" for fault in found]
                missed += not landed
                if found:
                    break
            phases.update(landed)
            cases[name] += bool(landed)
    used = os.times()
    report = {
        "jobs_killed": cases.total(),
        "kills": phases.total(),
        "kills_of_a_resume": phases.total() - cases.total(),
        "jobs_that_ended_before_their_kill": missed,
        "kills_by_phase": {phase: phases[phase] for phase in PHASES},
        "jobs_by_case": cases,
        "controls": caught,
        "cpu_seconds": round(sum(used[:4])),
        "faults": faults,
    }
    print(json.dumps(report, indent=2))
    sys.exit(bool(faults) or not all(found for each in caught.values() for found in each.values()))


if __name__ == "__main__":
    main()
