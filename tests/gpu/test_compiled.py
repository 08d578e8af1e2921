"""What the kernels compile to, for Ampere and for Hopper. It needs no GPU."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import isobatch.kernels.gpu

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_code.py"
# A program's most shared memory: on the smallest card of sm_8x, and on Hopper.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


@pytest.fixture(scope="module", params=SHARED_BYTES)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return json.loads(subprocess.check_output([sys.executable, SCRIPT, str(capability)], env=environment))


def code_of(compiled, kernel, use=""):
    (found,) = [each for each in compiled if (each["kernel"], each["use"]) == (kernel, use)]
    return " ".join(found["instructions"])


def test_every_kernel_compiles_and_fits_without_spilling(compiled, capability):
    files = Path(isobatch.kernels.gpu.__file__).parent.glob("*.py")
    written = {
        f"{file.stem}.{name}"
        for file in files
        for name in re.findall(r"@kernel\ndef (\w+)", file.read_text())
    }
    assert {each["kernel"] for each in compiled} == written and len(written) > 30
    assert not [(each["kernel"], each["use"]) for each in compiled if each["spilled_bytes"] > 0]
    assert max(each["shared_bytes"] for each in compiled) <= SHARED_BYTES[capability]


def test_products_use_tensor_cores_and_nothing_adds_floats_atomically(compiled, capability):
    instruction = "wgmma.mma_async" if capability == 90 else "mma.sync"
    for each in compiled:
        code = " ".join(each["instructions"])
        assert not re.search(r"(atom|red)\.\S*\.b?f\d\d", code)
        if each["kernel"] in ("products._multiply", "attention._attend", "overlap.produce"):
            # In f32 they would round to TF32.
            assert ("mma" not in code) if each["use"].startswith("f32") else instruction in code


def test_the_count_of_rows_never_chooses_the_code(compiled):
    uses = Counter(
        (each["kernel"], each["use"]) for each in compiled if re.search("narrow|wide", each["use"])
    )
    assert set(uses.values()) == {1} and uses["products._multiply", "bf16 wide"]


def has_release(code, scope):
    """After the last plain store before it, there is a barrier."""
    order = rf"(release\.{scope}|{scope}\.release)"
    return re.search(rf"st\.global\S* (bar\S*\.sync )+(atom|st)\.\S*{order}", code)


def has_acquire(code, scope):
    return re.search(rf"ld\.\S*(acquire\.{scope}|{scope}\.acquire)", code)


def test_signals_have_their_barrier_order_and_scope(compiled):
    produce, send, receive = (code_of(compiled, f"overlap.{name}") for name in ("produce", "send", "receive"))
    post = code_of(compiled, "posting.post")
    assert has_release(produce, "gpu") and has_acquire(send, "gpu")
    assert has_release(send, "sys") and has_acquire(receive, "sys")
    assert has_release(post, "sys") and has_acquire(post, "sys") and "atom" not in post
    assert has_release(code_of(compiled, "mlx5._post"), "sys") and has_acquire(
        code_of(compiled, "mlx5._poll"), "sys"
    )
    assert all("%globaltimer" in code for code in (send, receive, post)) and "acquire" not in produce
    # The controls: the wrong scope, and the same kernels without communication.
    assert not has_release(produce, "sys") and not has_acquire(receive, "gpu")
    for kernel, scope in (("overlap.produce", "gpu"), ("posting.post", "sys")):
        assert not has_release(code_of(compiled, kernel, "without communication"), scope)
