"""The ring and the endpoint under ThreadSanitizer, which sees the missing barriers that x86 would hide."""

import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
MESSAGES = 1 << 17


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    program = tmp_path_factory.mktemp("stress") / "stress"
    sources = [Path(__file__).with_name("stress.cpp"), *SOURCES.glob("transport/*.cpp")]
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{SOURCES}"]
    subprocess.run(["g++", *flags, *sources, "-o", program], check=True)
    # The sanitizer cannot lay out its shadow memory among the random addresses of some kernels.
    fixed = ["setarch", "-R"] * (subprocess.run(["setarch", "-R", "true"]).returncode == 0)
    return lambda what, count: subprocess.run(
        [*fixed, program, what, str(count)], capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize("what", ["ring", "puts mapped", "puts framed", "bands mapped", "bands framed"])
def test_each_message_arrives_once_whole_and_in_order(stress, what):
    count = MESSAGES // 16 if "bands" in what else MESSAGES
    done = stress(what, count)
    assert (done.returncode, done.stdout, done.stderr) == (0, str(count), "")


@pytest.mark.parametrize("what", ["relaxed publish", "relaxed retire"])
def test_control_each_barrier_of_the_ring_is_needed(stress, what):
    done = stress(what, 4096)
    assert done.returncode and "ThreadSanitizer: data race" in done.stderr
