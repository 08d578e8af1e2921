#!/usr/bin/env python3
"""Time a large job with its experts resident, offloaded, and offloaded in ordinary batches of 8.

    offload.py DATA [--rows 768] [--expert-memory 604MB] [--model NAME]

The job is the `generate` workload with more rows. Batches of 8 run only `--few` of them, and are compared by
tokens a second. It prints a JSON line for each run, and one for the disk's speed past the page cache.
"""

import argparse
import json
import mmap
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import generate

from isobatch.checkpoint.packed_cache import cache_folder
from isobatch.experts.stream import READERS

READ_BYTES = 4 << 20


def write_job(job: Path, data: Path, rows: int) -> list[dict]:
    bodies = [
        {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        for prompt, tokens in generate(data, random.Random(0), rows / 96)
    ]
    lines = ({"custom_id": str(i), "url": "/v1/completions", "body": body} for i, body in enumerate(bodies))
    job.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return bodies


def run(job: Path, *options: object, within: Sequence[str] = ()) -> dict:
    summary = job.with_name("summary")
    command = [sys.executable, "-m", "isobatch", "run", job, "-o", job.with_name("out"), "--overwrite"]
    process = subprocess.Popen(
        [*map(str, (*within, *command, "--summary", summary, *options))], stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The job failed with {options}.")
    totals = json.loads(summary.read_text())
    rate = (totals["prompt_tokens"] + totals["completion_tokens"]) / totals["seconds"]
    names = ("rows", "seconds", "completion_tokens", "step_tokens", "expert_bytes_read", "digest")
    kept = {name: totals[name] for name in names}
    return kept | {"tokens_per_second": round(rate, 1), "peak_bytes": 1024 * usage.ru_maxrss}


def disk_rate(path: Path) -> float:
    file, size = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size

    def read(reader: int) -> int:
        block = mmap.mmap(-1, READ_BYTES)
        return sum(
            os.preadv(file, [block], at) for at in range(reader * READ_BYTES, size, READERS * READ_BYTES)
        )

    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        return sum(pool.map(read, range(READERS))) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=768)
    parser.add_argument("--few", type=int, default=48)
    parser.add_argument("--expert-memory", default="604MB", help="default: a quarter of Granite's, in bf16")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    offloaded = ["--expert-memory", args.expert_memory]
    runs = {
        "resident": [],
        "offloaded": offloaded,
        "batches of 8": [*offloaded, "--max-running", 8, "--limit", args.few],
    }
    with tempfile.TemporaryDirectory() as folder:
        write_job(job := Path(folder, "job.jsonl"), args.data, args.rows)
        for name, options in runs.items():
            print(json.dumps({"run": name} | run(job, "--model", args.model, *options)), flush=True)
    packed = max(cache_folder().glob("*-experts"), key=lambda path: path.stat().st_mtime)
    print(json.dumps({"disk_bytes_per_second": round(disk_rate(packed))}))


if __name__ == "__main__":
    main()
