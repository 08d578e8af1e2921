#!/usr/bin/env python3
"""Time jobs on tables, each beside what it is compared with. Engines take turns, and medians are printed.

tables.py embed DATA     against sentence-transformers, on XQuAD's distinct passages and questions
tables.py schema DATA    a JSON schema against free text of the same lengths, on GSM8K
tables.py scale MODEL    100,000 rows against 1,000,000, best with a tiny model
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import isobatch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FIELDS = {"working": {"type": "string"}, "answer": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def in_turns(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in times.items()}


def write_lines(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def embed(args: argparse.Namespace, folder: Path) -> None:
    """isobatch's time includes reading the table and writing Parquet. The peer's is `encode` alone."""
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(MINILM, device="cpu")
    ours = {
        f"isobatch {precision}": isobatch.LLM(MINILM, precision=precision)
        for precision in ("f32", "bf16", "int8")
    }
    question = {"prompt": "{text}", "embed": True, "truncate": True, "overwrite": True, "progress": False}
    for language in ("en", "zh"):
        articles = json.loads((args.source / f"xquad.{language}.json").read_text("utf-8"))["data"]
        passages = [passage for article in articles for passage in article["paragraphs"]]
        kinds = {
            "passages": [p["context"] for p in passages],
            "questions": [q["question"] for p in passages for q in p["qas"]],
        }
        for kind, repeated in kinds.items():
            texts = list(dict.fromkeys(repeated))
            table = write_lines(folder / "in.jsonl", [{"text": text} for text in texts])
            runs = {f"peer {size}": lambda t=texts, n=size: peer.encode(t, batch_size=n) for size in (8, 32)}
            runs |= {
                name: lambda e=llm, t=table: e.run(t, folder / "out.parquet", **question)
                for name, llm in ours.items()
            }
            rates = {name: len(texts) / seconds for name, seconds in in_turns(runs, args.rounds).items()}
            best = max(rate for name, rate in rates.items() if name not in ours)
            print(
                f"{language} {kind}:",
                *(f"{n} {rate:.1f} rows/s ({rate / best:.2f}x);" for n, rate in rates.items()),
            )


def schema(args: argparse.Namespace, folder: Path) -> None:
    """The free rows are given the constrained rows' lengths, so that both do the same arithmetic."""
    # A grammar allows no drafts, so the free text has none either.
    llm, output = isobatch.LLM(args.model, precision=args.precision, draft_tokens=0), folder / "out.jsonl"
    problems = (args.source / "gsm8k-test.jsonl").read_text("utf-8").splitlines()[: args.rows]
    ask = "\nAnswer in JSON, with your working and the answer."
    bodies = [
        {"messages": [{"role": "user", "content": json.loads(p)["question"] + ask}], "temperature": 0}
        for p in problems
    ]

    def job(name: str, fields: list[dict]) -> Callable[[], object]:
        rows = [
            {"custom_id": str(i), "url": "/v1/chat/completions", "body": body | more}
            for i, (body, more) in enumerate(zip(bodies, fields, strict=True))
        ]
        source = write_lines(folder / name, rows)

        def run() -> None:
            llm._service.engine.clear()
            llm.run(source, output, overwrite=True, progress=False)

        return run

    held = job("held", [{"structured_outputs": {"json": SCHEMA}, "max_tokens": 100}] * len(bodies))
    held()
    lengths = [
        json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in output.open("rb")
    ]
    free = job("free", [{"max_tokens": length, "ignore_eos": True} for length in lengths])
    times = in_turns({"schema": held, "free": free}, args.rounds)
    cost = 1 - times["free"] / times["schema"]
    print(f"{sum(lengths):,} tokens: {times}. The schema costs {cost:.1%} of throughput.")


def scale(args: argparse.Namespace, folder: Path) -> None:
    for rows in (100_000, 1_000_000):
        draw, source, output = random.Random(0), folder / f"{rows}.csv", folder / f"{rows}.parquet"
        with source.open("w") as file:
            file.write("id,text\n")
            file.writelines(f"{i:07},{draw.getrandbits(48):012x}\n" for i in range(rows))
        command = [sys.executable, "-m", "isobatch", "run", source, "-o", output, "--model", args.source]
        command += ["--prompt", "Review: {text}", "--labels", "y,n", "--summary", folder / "summary"]
        started, journal = time.perf_counter(), Path(f"{output}.journal")
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while not (journal.exists() and journal.stat().st_size) and process.poll() is None:
            time.sleep(0.01)
        first, peak = time.perf_counter() - started, os.wait4(process.pid, 0)[2].ru_maxrss
        seconds = json.loads((folder / "summary").read_text())["seconds"]
        print(
            f"{rows:,} rows: {rows / seconds:,.0f} rows/s, {peak / 1024:.0f} MiB, first after {first:.1f} s"
        )


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (embed, schema, scale)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("source", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="for schema")
    parser.add_argument("--precision", default="auto", help="for schema")
    parser.add_argument("--rows", type=int, default=64, help="for schema")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[args.benchmark](args, Path(folder))


if __name__ == "__main__":
    main()
