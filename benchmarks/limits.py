#!/usr/bin/env python3
"""Time `generate` on a model that does not fit: isobatch and llama.cpp, under the same limits.

    limits.py DATA FILE.gguf --within 'systemd-run --scope -p MemoryMax=1580000000 \\
        -p "IOReadBandwidthMax=/dev/sda 500M"' [--rows 1319] [--slots 4 32 256]

isobatch runs the whole job, with no options, and then again without the limits. llama.cpp would take hours,
so it is timed for a while, from when its slots are full. That leaves out its start and its last rows, in its
favour. `llama-server` must be on PATH.
"""

import argparse
import json
import os
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from offload import run, write_job
from peers import completion, llama_server

# Repacking would copy the weights, which then could not be paged out.
FLAGS = shlex.split("--no-webui --no-repack --no-warmup -kvu -ub 2048 --cache-ram 0 -ctk q8_0 -ctv q8_0")
SLOT_TOKENS = 192


def peer(gguf: str, bodies: list[dict], slots: int, seconds: float, within: list[str]) -> dict:
    with Path(gguf).open() as file:  # Pages that another group has cached would not count against the limit.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    moments, pool = [list[float]() for _ in bodies], ThreadPoolExecutor(slots)

    def ask(body: dict, times: list[float]) -> None:
        with completion(url, body, stream=True) as reply:
            for line in reply:
                if line.startswith(b"data: "):
                    times += [time.perf_counter()] * (json.loads(line[6:])["tokens_predicted"] - len(times))

    def watch(duration: float) -> None:
        """A request that failed would make the peer look slow."""
        time.sleep(duration)
        for each in asked:
            if each.done():
                each.result()

    context = max(SLOT_TOKENS * slots, 4096)
    with llama_server(gguf, "-np", slots, "-c", context, *FLAGS, within=within) as url:
        asked = [pool.submit(ask, body, times) for body, times in zip(bodies, moments, strict=True)]
        while len(firsts := sorted(times[0] for times in moments if times)) < slots:
            watch(1)
        watch(seconds)
        pool.shutdown(wait=False, cancel_futures=True)
    later = [moment for times in moments for moment in times if moment > firsts[slots - 1]]
    return {"completion_tokens": len(later), "seconds": max(later) - firsts[slots - 1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("gguf")
    parser.add_argument("--within", type=shlex.split, required=True, help="executes a command under limits")
    parser.add_argument("--rows", type=int, default=1319)
    parser.add_argument("--slots", type=int, nargs="*", default=[4, 32, 256])
    parser.add_argument("--seconds", type=float, default=80)
    args = parser.parse_args()

    def report(name: str, result: dict) -> None:
        rate = round(result["completion_tokens"] / result["seconds"], 1)
        print(json.dumps({"run": name, "output_tokens_per_second": rate} | result), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        bodies = write_job(job := Path(folder, "job.jsonl"), args.data, args.rows)
        for slots in args.slots:
            report(f"llama.cpp, {slots} slots", peer(args.gguf, bodies, slots, args.seconds, args.within))
        report("isobatch", run(job, "--model", args.gguf, within=args.within))
        report("isobatch, resident", run(job, "--model", args.gguf))


if __name__ == "__main__":
    main()
