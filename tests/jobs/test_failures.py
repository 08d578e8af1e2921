"""Real processes that are killed, interrupted or run out of room."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import isobatch as api
from isobatch.engine.runner import Runner
from support.batches import (
    COMMAND,
    Workspace,
    heed_interrupts,
    isobatch,
    limit_files,
    read_records,
    varied_rows,
    write_rows,
)

ROWS = varied_rows(400)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, tiny):
    job = Workspace(tmp_path_factory.mktemp("undisturbed"), tiny)
    return job.run(ROWS).digest, job.output.stat().st_size


@pytest.fixture
def undisturbed(job, reference):
    write_rows(job.input, ROWS)
    return reference


def start(job):
    command = [*COMMAND, *map(str, job.arguments), "--max-running", "3"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_interrupts)


def wait_for_size(process, path, size):
    while process.poll() is None and (not path.exists() or path.stat().st_size < size):
        time.sleep(0.0005)


def assert_completes(job, digest):
    summary = job.output.with_name("summary.json")
    assert isobatch(*job.arguments, "--summary", summary).returncode in (0, 3)
    assert [record["custom_id"] for record in read_records(job.output)] == [row["custom_id"] for row in ROWS]
    totals = json.loads(summary.read_text())
    assert totals["digest"] == digest
    return totals["resumed"]


def test_sigkill_at_random_moments(job, undisturbed):
    digest, size = undisturbed
    rng, finished = random.Random(0), []
    # The last target is the whole output, so that kill lands in or near the final reordering.
    for share in [0, 0, *sorted(rng.random() for _ in range(12)), 0.999]:
        with start(job) as process:
            wait_for_size(process, job.output, share * size)
            time.sleep(rng.random() * 0.01)
            process.kill()
        finished.append(job.output.read_bytes().count(b"\n"))
    assert finished == sorted(finished)
    assert len(set(finished)) > 5
    assert assert_completes(job, digest) == finished[-1]


def test_the_benchmark_of_kills_finds_no_fault_in_any_format():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    done = subprocess.run([sys.executable, script, "--jobs", "40"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_ctrl_c(job, undisturbed):
    with start(job) as process:
        wait_for_size(process, job.output, 1)
        process.send_signal(signal.SIGINT)
        message = process.stderr.read()
    assert process.returncode == 130
    assert "Interrupted" in message and "Traceback" not in message
    assert 0 < assert_completes(job, undisturbed[0]) < len(ROWS)


def test_ctrl_c_during_the_first_write_keeps_that_row(job, undisturbed, monkeypatch):
    real = os.pwrite

    def pwrite(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "pwrite", pwrite)
        api.LLM(job.model).run(job.input, job.output, progress=False)
    assert assert_completes(job, undisturbed[0]) == 1


def test_a_full_disk(job, undisturbed):
    digest, size = undisturbed
    done = isobatch(*job.arguments, preexec_fn=limit_files(size // 2))
    assert done.returncode == 1
    assert str(job.output) in done.stderr and "again" in done.stderr
    assert 0 < assert_completes(job, digest) < len(ROWS)


def test_running_out_of_memory(job, undisturbed, monkeypatch):
    llm, real = api.LLM(job.model, max_running=8), Runner.run

    def run(self, *step):
        if job.output.stat().st_size:
            raise MemoryError
        return real(self, *step)

    with monkeypatch.context() as patch, pytest.raises(api.IsobatchError, match="Out of memory"):
        patch.setattr(Runner, "run", run)
        llm.run(job.input, job.output, progress=False)
    again = llm.run(job.input, job.output, progress=False)
    assert again.resumed and again.digest == undisturbed[0]


def test_an_input_that_changes_under_the_job(job, monkeypatch):
    real = Runner.run

    def run(self, *step):
        job.input.write_bytes(b"")
        return real(self, *step)

    monkeypatch.setattr(Runner, "run", run)
    with pytest.raises(api.IsobatchError, match="changed at"):
        job.run(ROWS[:20], max_running=2)
