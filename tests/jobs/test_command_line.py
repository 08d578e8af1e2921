import json
import os
import pty
import re
import subprocess
import sys
import time

import pytest

from isobatch.engine.runner import Runner
from isobatch.jobs import progress
from support.batches import COMMAND, completion, isobatch, varied_rows, write_rows


def test_exit_status(job):
    write_rows(job.input, [completion("a")])
    done = isobatch(*job.arguments)
    assert (done.returncode, done.stdout) == (0, "")
    write_rows(job.input, [completion("a"), completion("b", **{"\x1b[2J": 1})])
    done = isobatch(*job.arguments)
    assert done.returncode == 3
    assert "line 2: \\x1b[2J is not supported" in done.stderr


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (["--threads", "0"], "--threads"),
        (["--step-tokens", "many"], "--step-tokens"),
        (["--kv-tokens", "-1"], "--kv-tokens"),
        (["--precision", "int3"], "--precision"),
        (["--device", "tpu"], "--device"),
        (["--date", "tomorrow"], "--date"),
        (["--seed", "9" * 30], "--seed"),
        (["--revision", "main"], "--revision"),
        (["--summary", "no/such/folder.json"], "summary"),
        (["-o", "no/such/folder.jsonl"], "folder.jsonl"),
        (["-o", "."], "folder"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(job, extra, named):
    write_rows(job.input, [completion("a")])
    done = isobatch(*job.arguments, *extra, cwd=job.input.parent)
    assert done.returncode == 2 and named in done.stderr
    assert list(job.input.parent.iterdir()) == [job.input]


def test_a_missing_input(job):
    done = isobatch(*job.arguments)
    assert done.returncode == 2 and "in.jsonl" in done.stderr


def test_progress_appears_during_the_first_step(job, monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0.01)
    real, seen = Runner.run, []

    def long_step(self, *step):
        for _ in range(1000):
            if "left" in "".join(seen):
                break
            time.sleep(0.01)
            seen.append(capsys.readouterr().err)
        return real(self, *step)

    monkeypatch.setattr(Runner, "run", long_step)
    job.run(varied_rows(5), progress=True)
    assert re.search(r"0/5 rows, .*tokens/s, \d+:\d\d:\d\d left", "".join(seen))


def test_a_terminal_gets_a_bar(job):
    write_rows(job.input, varied_rows(200))
    reader, writer = pty.openpty()
    command = [*COMMAND, *map(str, job.arguments), "--step-tokens", "1"]
    with subprocess.Popen(command, stderr=writer, env=os.environ | {"TERM": "xterm"}):
        os.close(writer)
        shown = b""
        with os.fdopen(reader, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert "━".encode() in shown and b"/200 rows" in shown


def test_info():
    facts = json.loads(isobatch("info", "--json", env={"ISOBATCH_ISA": "portable"}).stdout)
    assert (facts["isa"], facts["numerics_version"]) == ("portable", 2)
    assert 0 < facts["available_memory_bytes"] <= facts["memory_bytes"]
    assert "numerics version 2" in isobatch("info").stdout


def test_a_job_imports_neither_torch_nor_transformers(job):
    write_rows(job.input, [completion("a")])
    script = (
        "import sys, isobatch; isobatch.run(*sys.argv[1:3], model=sys.argv[3]);"
        "print(*sorted({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, job.input, job.output, job.model])
        == b"numpy\n"
    )
