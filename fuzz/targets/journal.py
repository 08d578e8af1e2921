"""Resuming from a damaged manifest and journal. An input is the job's kind, the manifest, and the journal."""

import io
import json
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, cast

from isobatch.errors import RequestError, SetupError
from isobatch.files.places import Place
from isobatch.jobs.executor import EngineInfo, WorkDone
from isobatch.jobs.inputs.table_spec import TableSpec
from isobatch.jobs.inputs.table_task import TableTask
from isobatch.jobs.job import Job, run_job
from isobatch.jobs.journal import records
from isobatch.jobs.journal.ledger import Ledger
from targets._json import mutate_line

mutate = mutate_line
INPUTS = {
    True: "text,n\na,1\nb,2\n,3\na,4\nbad,5\n",
    False: '{"custom_id":"a","body":{}}\n{"custom_id":"bad"}\n{\n{"custom_id":"a"}\n{"custom_id":"b"}\n',
}


class Executor:
    """It answers without a model."""

    def __init__(self, model: str, revision: str | None, parts: dict[str, Any]) -> None:
        assert isinstance(revision, str | None)

    def prepare(self, task: object) -> EngineInfo:
        self._mass = {"label_mass": 1.0} if isinstance(task, TableTask) and task.spec.reports_mass else {}
        return EngineInfo("main", {"precision": "f32", "grammar": "1"}, "portable", 1, 1, 1, 100, ())

    def run(self, ledger: Ledger, *_: object) -> WorkDone:
        ledger.scan_all()
        for row in ledger.waiting():
            choice = {"output": row.key, "finish_reason": "stop", "probabilities": {"y": 0.25, "n": 0.75}}
            usage = {"prompt_tokens": 2, "completion_tokens": 1}
            record = records.success(
                row, {"place": row.place, "choices": [choice | self._mass], "usage": usage}
            )
            if row.problem:
                record = records.not_run(row, row.problem)
            elif b"bad" in row.data:
                record = records.refusal(row, RequestError("No."))
            ledger.write(row.line, record)
        return WorkDone(0, 0, 0)


def seeds(folder: Path) -> Iterator[bytes]:
    for is_table in (True, False):
        manifest, journal, _ = _whole(is_table, folder)
        lines = journal.splitlines(keepends=True)
        for kept in (journal, journal[:-40], b"".join(lines[::-1]) + bytes(9), *lines):
            yield b"%c\n%b\n%b" % (b"bt"[is_table], manifest, kept)


def check(data: bytes, folder: Path) -> None:
    kind, manifest, journal = [*data.split(b"\n", 2), b"", b""][:3]
    is_table = kind == b"t"
    _, genuine, expected = _whole(is_table, folder)
    paths = _paths(is_table, folder)
    paths[0].write_bytes(manifest)
    paths[1].write_bytes(journal)
    if is_table and len(data) % 2:
        paths[2].write_bytes(expected)
    try:
        _run(is_table, folder)
    except SetupError:
        assert [path.read_bytes() for path in paths[:2]] == [manifest, journal], "A refusal changed a file."
        return
    # Only a line feed ends a line. A carriage return is white space in JSON.
    found, wanted = (list(map(json.loads, io.BytesIO(each))) for each in (paths[2].read_bytes(), expected))
    if is_table:
        if "label_mass" not in found[0]:  # Only a job of version 1 has no such column.
            assert json.loads(manifest.decode(errors="replace"))["version"] == 1
            wanted = [{name: row[name] for name in row if name != "label_mass"} for row in wanted]
        # The fuzzer learns checksums from our comparisons. No check can catch a change that has one.
        if any(_is_forged(line, genuine) for line in io.BytesIO(journal)):
            found, wanted = ([(r["text"], r["n"]) for r in rows] for rows in (found, wanted))
        assert found == wanted
    else:  # Its user may edit the answers, but each row must be there once, in order.
        assert [each["id"][:42] for each in found] == [each["id"][:42] for each in wanted]


def _is_forged(line: bytes, genuine: bytes) -> bool:
    sealed = b"request_id" in line and records.read_outcome(line) and records.is_intact(line)
    return bool(sealed) and json.loads(line) not in map(json.loads, genuine.splitlines())


def _paths(is_table: bool, folder: Path) -> list[Path]:
    return [folder / f"out.jsonl{end}" for end in (".manifest.json", ".journal" * is_table, "")]


def _run(is_table: bool, folder: Path) -> None:
    (path := folder / "in").write_text(INPUTS[is_table])
    question = TableSpec(prompt="{text}", labels=("y", "n")) if is_table else None
    job = Job(input=Place(str(path)), model="m", spec=question, progress=False)
    assert run_job(job, Place(str(folder / "out.jsonl")), cast(Any, Executor)).summary.rows == 5


@cache
def _whole(is_table: bool, parent: Path) -> tuple[bytes, bytes, bytes]:
    """The manifest, on one line, the journal and the output of a job that ran undisturbed."""
    (folder := parent / "whole").mkdir()
    _run(is_table, folder)
    manifest, journal, output = (path.read_bytes() for path in _paths(is_table, folder))
    shutil.rmtree(folder)
    return json.dumps(json.loads(manifest)).encode(), journal, output
