"""Fuzzes one of the parsers, guided by coverage. It needs `pip install atheris`, and the extra `[audit]`.

    python fuzz/run.py tables --minutes 10
    python fuzz/run.py tables --replay build/fuzz/tables/crash-0123456789ab

Budgets count CPU time, so a campaign may run at low priority or be paused (stop its process group).
The fuzzer is a child process, so that an input is kept however it ends: by a signal, a hang or its memory.
"""

import argparse
import faulthandler
import hashlib
import importlib
import logging
import mmap
import multiprocessing
import os
import random
import re
import shutil
import signal
import struct
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import cast

HERE = Path(__file__).resolve().parent
TARGETS = sorted(path.stem for path in (HERE / "targets").glob("[!_]*.py"))
MOST_BYTES = 1 << 14
MOST_MEMORY = 2 << 30
HANG_SECONDS = 20
TICK_SECONDS = 0.25
# The count of executions and the size of the latest input, which follows.
STATE = struct.Struct("QQ")


def load(name: str) -> ModuleType:
    """A target has `seeds(folder)` and `check(data, folder)`, and may have `mutate(data, draw)`."""
    logging.disable()
    sys.path.append(str(HERE.parent / "tests"))  # Its examples of operators are seeds.
    return importlib.import_module(f"targets.{name}")


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def fuzz(name: str, seconds: float, home: Path, scratch: Path, state: mmap.mmap) -> None:
    import atheris  # type: ignore[import-not-found, import-untyped, unused-ignore]

    os.dup2(os.open(home / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), 2)
    with atheris.instrument_imports(include=["isobatch", "targets"]):
        # An editable install's finder would otherwise come first, and leave the product unmeasured.
        sys.meta_path.sort(key=lambda finder: "editable" in type(finder).__module__)
        target = load(name)
    loader = type(sys.modules["isobatch.errors"].__loader__).__name__
    assert loader == "AtherisSourceFileLoader", "The product's coverage is not measured."
    for seed in target.seeds(emptied(scratch)):
        (home / "corpus" / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    end = time.process_time() + seconds

    def execute(data: bytes) -> None:
        if time.process_time() > end:
            os._exit(0)
        state[: STATE.size + len(data)] = STATE.pack(STATE.unpack_from(state)[0] + 1, len(data)) + data
        target.check(data, emptied(scratch))

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        draw = random.Random(seed)
        changed = target.mutate(data, draw) if hasattr(target, "mutate") and draw.random() < 0.7 else None
        return bytes(changed or atheris.Mutate(data, most))[:most]

    # libFuzzer's own limits follow the wall clock, and its handlers would hide Python's traceback.
    off = ["rss_limit_mb", "handle_segv", "handle_bus", "handle_abrt", "handle_term"]
    flags = [f"-{flag}=0" for flag in off] + [
        f"-{flag}=10000000" for flag in ("timeout", "report_slow_units")
    ]
    flags += [f"-max_len={MOST_BYTES}", f"-artifact_prefix={scratch}/"]
    faulthandler.enable(2)
    sys.stdout = sys.stderr
    atheris.Setup([name, *flags, str(home / "corpus")], execute, custom_mutator=mutate)
    atheris.Fuzz()


def watch(child: multiprocessing.process.BaseProcess, state: mmap.mmap) -> str | None:
    """Waits for the fuzzer's end, and says what was wrong."""
    latest, began, asleep = 0, 0.0, 0.0
    while child.is_alive():
        fields = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()
        used = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        if (count := STATE.unpack_from(state)[0]) != latest or not count:
            latest, began, asleep = count, used, 0.0
        asleep += TICK_SECONDS * (fields[0] == "S")  # Neither paused nor waiting for a core.
        hangs = used - began > HANG_SECONDS or asleep > 6 * HANG_SECONDS
        if hangs or int(fields[21]) * mmap.PAGESIZE > MOST_MEMORY:
            os.kill(cast(int, child.pid), signal.SIGABRT)  # It prints where it is.
            child.join(5)
            child.kill()
            return "a hang" if hangs else f"over {MOST_MEMORY >> 30} GiB of memory"
        child.join(TICK_SECONDS)
    status = child.exitcode or 0
    return None if not status else f"signal {-status}" if status < 0 else "an exception"


def campaign(name: str, minutes: float, home: Path, scratch: Path) -> int:
    (home / "corpus").mkdir(parents=True, exist_ok=True)
    state = mmap.mmap(-1, STATE.size + MOST_BYTES)
    arguments = name, 60 * minutes, home, scratch, state
    child = multiprocessing.get_context("fork").Process(target=fuzz, args=arguments, daemon=True)
    child.start()
    fault = watch(child, state)
    count, size = STATE.unpack_from(state)
    log = (home / "log").read_text(errors="replace")
    edges, features, kept = [("0",) * 3, *re.findall(r"cov: (\d+) ft: (\d+) corp: (\d+)", log)][-1]
    if fault:
        print(
            *[line for line in log.splitlines() if not line.startswith(("#", "INFO", "WARNING"))][-60:],
            sep="\n",
        )
    print(f"{name}: {count:,} executions, {edges} edges, {features} features, {kept} inputs in the corpus")
    if not fault:
        print(f"PASSED: nothing found in {minutes:g} min of CPU time")
    elif not count:
        print(f"FAILED before the first input: {fault}")
    else:
        data = state[STATE.size : STATE.size + size]
        (path := home / f"crash-{hashlib.sha1(data).hexdigest()[:12]}").write_bytes(data)
        print(f"FAILED: {fault}. Repeat it with: python {sys.argv[0]} {name} --replay {path}")
    return int(bool(fault))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build/fuzz", help="for the corpus")
    parser.add_argument("--replay", type=Path, nargs="+", help="check these inputs, without atheris")
    options = parser.parse_args()
    # Jobs wait for the disk, which memory spares them.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        scratch = Path(folder, "scratch")
        if not options.replay:
            return campaign(options.target, options.minutes, options.folder / options.target, scratch)
        for path in options.replay:
            load(options.target).check(path.read_bytes(), emptied(scratch))
    print("PASSED")
    return 0


if __name__ == "__main__":
    sys.exit(main())
