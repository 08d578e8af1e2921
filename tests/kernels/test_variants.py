"""Every variant, on every CPU, gives one set of bits."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from isobatch.errors import SetupError
from isobatch.kernels import _native, variants

SOURCES = Path(__file__).parents[2] / "csrc"
# Numerics version 1. A change here is a change to users' results: see docs/reference/numerics.md.
GOLDEN = {
    "linear f32": 199475474119005249,
    "experts f32": 7551997759008174115,
    "attention f32": 10705852067790167884,
    "linear bf16": 10999294797302778564,
    "experts bf16": 4711488722202689946,
    "attention bf16": 7062262523466216015,
    "rows": 6128477190110190913,
    "tokens": 8650451830222195198,
    "linear int8": 7607191944841174307,
    "experts int8": 2434180401451708904,
    "encoder": 2572352010783163832,
    "masks": 7315967697527551177,
    "units": 8924206524228809267,
    "routes": 13615458992559714523,
    "windows": 9725075194520479836,
    "recurrences": 1874256441817740589,
    "associations": 13920149055432637815,
    # Version 2.
    "int4": 17780457118658818596,
}


@pytest.mark.parametrize("variant", _native.supported_variants())
def test_each_variant_has_the_golden_bits(variant):
    assert dict(_native.self_check(variant)) == GOLDEN


def test_a_variant_that_differs_is_dropped(monkeypatch, caplog):
    fastest, real = _native.supported_variants()[0], _native.self_check
    if fastest == "portable":
        pytest.skip("this CPU has one variant")
    monkeypatch.setattr(
        _native, "self_check", lambda name: [(k, h + (name == fastest)) for k, h in real(name)]
    )
    assert variants.usable_variants.__wrapped__() == tuple(_native.supported_variants()[1:])
    assert fastest in caplog.text


def test_the_environment_forces_a_variant(monkeypatch):
    monkeypatch.setenv("ISOBATCH_ISA", "portable")
    assert variants.choose_variant() == "portable"
    monkeypatch.setenv("ISOBATCH_ISA", "altivec")
    with pytest.raises(SetupError, match=r"altivec.*portable"):
        variants.choose_variant()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs no emulation")
def test_arm_has_the_golden_bits_under_emulation(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs g++-aarch64-linux-gnu and qemu-user")
    flags = ["-std=c++17", f"-I{SOURCES}", *(SOURCES / "flags.txt").read_text().split()]

    def build(source, *extra):
        target = tmp_path / f"{source.stem}{len(extra)}.o"
        subprocess.run([compiler, *flags, *extra, "-c", source, "-o", target], check=True)
        return target

    def run(objects, cpu="neoverse-n1"):
        subprocess.run([compiler, "-static", "-pthread", *objects, "-o", tmp_path / "check"], check=True)
        lines = subprocess.check_output([emulator, "-cpu", cpu, tmp_path / "check"], text=True).splitlines()
        found = {}
        for variant, kernel, value in (line.split(",") for line in lines):
            found.setdefault(variant, {})[kernel] = int(value)
        return found

    neon = SOURCES / "isa/neon.cpp"
    sources = {
        *SOURCES.glob("*.cpp"),
        *SOURCES.glob("isa/*.cpp"),
        Path(__file__).with_name("self_check_main.cpp"),
    }
    with ThreadPoolExecutor(2) as pool:
        exact = pool.submit(build, neon)
        inexact = pool.submit(build, neon, "-funsafe-math-optimizations", "-O1")  # It compiles sooner.
        rest = list(pool.map(build, sources - {neon}))
    assert run([*rest, exact.result()]) == dict.fromkeys(["neondot", "neon", "portable"], GOLDEN)
    assert run([*rest, exact.result()], "cortex-a53") == dict.fromkeys(["neon", "portable"], GOLDEN)
    # The control: a compiler that may reorder arithmetic changes the bits, and the check sees it.
    assert run([*rest, inexact.result()])["neon"] != GOLDEN


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_an_older_x86_gets_only_the_variants_that_it_can_run():
    script = "from isobatch.kernels.variants import usable_variants; print(*usable_variants())"
    for cpu, expected in (("Nehalem", ["portable"]), ("Haswell", ["avx2", "portable"])):
        command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script]
        assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == expected
