import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import isobatch
from isobatch.jobs.journal import records
from support import batches
from support.batches import completion, varied_rows
from support.tables import numbered
from support.tiny import edit_json


def edit_record(path, number, change, reseal=False):
    lines = path.read_bytes().splitlines()
    record = json.loads(lines[number])
    change(record["response"]["body"]["choices"][0])
    if reseal:
        records.sealed(record)
    lines[number] = json.dumps(record).encode()
    path.write_bytes(b"\n".join(lines) + b"\n")


def test_it_passes_on_another_instruction_set_and_names_an_edited_row(job):
    job.run(
        [*varied_rows(12), b"broken", completion("bad", temperature=9)],
        precision="int8",
        seed=5,
        date="2030-01-01",
    )
    command = ["verify", job.input, job.output, "--threads", 1, "--step-tokens", 7]
    done = batches.isobatch(*command, "--json", env={"ISOBATCH_ISA": "portable"})
    assert done.returncode == 0
    assert json.loads(done.stdout) == {
        "rows": 14,
        "recomputed": 14,
        "wrong": 0,
        "problems": [],
        "isa": "portable",
    }
    edit_record(job.output, 4, lambda choice: choice.update(text="#" + choice["text"][1:]))
    done = batches.isobatch(*command, "--sample", 1)
    assert done.returncode == 3 and "line 5 ('row-4')" in done.stdout and "1 problem:" in done.stdout


def test_a_forged_checksum_is_found_by_computing_the_row(job):
    job.run(varied_rows(3))
    edit_record(job.output, 2, lambda choice: choice.update(text="forged"), reseal=True)
    assert not isobatch.verify(job.input, job.output, sample=0).wrong
    (problem,) = isobatch.verify(job.input, job.output).problems
    assert "row-2" in problem and "another result" in problem


def test_every_character_of_a_line_is_covered(job):
    job.run([completion("a", max_tokens=1), completion("b", n=0), b"broken"])
    for line in job.output.read_bytes().splitlines(keepends=True):
        assert records.is_intact(line)
        for at in range(len(line) - 1):
            edited = line[:at] + (b"8" if line[at] == ord("7") else b"7") + line[at + 1 :]
            assert not (records.read_outcome(edited) and records.is_intact(edited)), edited


def test_missing_doubled_and_foreign_results(job):
    job.run(varied_rows(3))
    first, second, _ = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(first + second + second + b"notes\n")
    problems = "\n".join(isobatch.verify(job.input, job.output).problems)
    assert (
        "'row-1') has more than one" in problems
        and "Line 4" in problems
        and "'row-2') has no result" in problems
    )


def test_another_model_is_refused(job, tiny_copy):
    job.run(varied_rows(2))
    assert not isobatch.verify(job.input, job.output, model=tiny_copy).wrong
    edit_json(tiny_copy / "config.json", rms_norm_eps=1e-3)
    with pytest.raises(isobatch.SetupError, match="config"):
        isobatch.verify(job.input, job.output, model=tiny_copy)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_one_character_of_a_table(table, name):
    table.output = table.folder / name
    table.run(numbered(30), labels="positive,negative", max_tokens=None, limit=25)
    assert isobatch.verify(table.input, table.output, sample=3).recomputed == 3
    assert not isobatch.verify(table.input, table.output).wrong
    if name == "out.parquet":
        rows = table.rows()
        rows[17]["output"] = rows[17]["output"].replace("tive", "tiwe")
        pq.write_table(pa.Table.from_pylist(rows, pq.read_schema(table.output)), table.output)
    else:
        head, row, rest = table.output.read_bytes().partition(b"row 17")
        table.output.write_bytes(head + row + rest.replace(b"tive", b"tiwe", 1))
    (problem,) = isobatch.verify(table.input, table.output, sample=1).problems
    assert problem.startswith("Row 18 of") and "(input line 19): 'output'" in problem


def test_an_output_stored_in_format_1(job):
    shutil.copytree(Path(__file__).with_name("format_1"), job.input.parent, dirs_exist_ok=True)
    verdict = isobatch.verify(job.input, job.output, model=job.model)
    assert verdict.recomputed == 4 and verdict.wrong == 3
    # That job was killed: its last line is torn, and two rows never ran.
    assert "Line 5" in verdict.problems[0] and all("no result" in each for each in verdict.problems[1:])
