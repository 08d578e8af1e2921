"""The README's job, from a wheel in an environment that holds nothing else, outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from isobatch.checkpoint.files import ModelFiles
from support.batches import choices_by_id

pytestmark = pytest.mark.real
CHECKOUT = Path(__file__).parents[2]
# A child's peak starts at its parent's size, so a small process in between takes the measurement.
MEASURE = (
    "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def test_the_example_runs_from_a_wheel_within_its_memory(tmp_path):
    def call(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    # Compiling every module and installing a second pip would take longer than the job.
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    call(*pip, "install", "--quiet", "--no-compile", os.environ.get("ISOBATCH_WHEEL", CHECKOUT))
    assert "isobatch" in (installed := call(*pip, "freeze")) and "torch" not in installed

    job = ["run", CHECKOUT / "examples/requests.jsonl", "-o", "results.jsonl", "--summary", "summary.json"]
    peak = 1024 * int(call("env/bin/python", "-c", MEASURE, "env/bin/isobatch", *job, "--kv-tokens", "1024"))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert "Rotterdam" in choices_by_id(tmp_path / "results.jsonl")["extract"][0]["message"]["content"]
    assert summary["digest"] == "84f5248345cde756f3433d00aca6f93c"  # On every CPU.
    weights = sum(path.stat().st_size for path in ModelFiles(summary["model"]).weight_files())
    pool = 1024 * 24 * 2 * 8 * 64 * 2  # tokens, layers, keys and values, heads, head size, bytes
    assert weights < peak < weights + pool + 500e6
