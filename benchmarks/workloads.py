#!/usr/bin/env python3
"""Write the reference workloads as OpenAI Batch files.

    workloads.py DATA OUT_DIR [--seed N] [--scale X] [--model NAME]

docs/reference/performance.md lists the files that DATA must hold.
Prompts are raw completions, greedy, with `ignore_eos`, so that every engine does the same work.
"""

import argparse
import csv
import json
import random
from collections.abc import Iterator
from pathlib import Path

Job = Iterator[tuple[str, int]]  # prompt, tokens to generate


def read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def generate(data: Path, rng: random.Random, scale: float) -> Job:
    """Short prompts, long answers of uneven length: bound by decoding."""
    for row in rng.sample(read_jsonl(data / "gsm8k-test.jsonl"), round(96 * scale)):
        yield f"Question: {row['question']}\nAnswer:", min(192, len(row["answer"]) // 3)


def read(data: Path, rng: random.Random, scale: float) -> Job:
    """A different passage in each prompt, one token out: bound by prefill."""
    for row in rng.sample(read_jsonl(data / "boolq-dev.jsonl"), round(96 * scale)):
        yield f"{row['passage']}\nQuestion: {row['question']}?\nAnswer (yes or no):", 1


def docqa(data: Path, rng: random.Random, scale: float) -> Job:
    """Several questions on each passage, shuffled: the prefixes must be found."""
    articles = json.loads((data / "xquad.en.json").read_text("utf-8"))["data"]
    passages = [p for article in articles for p in article["paragraphs"]]
    prompts = [
        f"Answer from the passage, in a few words.\n\n{p['context']}\n\nQuestion: {qa['question']}\nAnswer:"
        for p in rng.sample(passages, round(32 * scale))
        for qa in p["qas"]
    ]
    rng.shuffle(prompts)
    for prompt in prompts:
        yield prompt, 8


def classify(data: Path, rng: random.Random, scale: float) -> Job:
    """One long few-shot prefix, a short item, one token out."""
    with (data / "sst2-dev.tsv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
    rows = rng.sample(rows, 16 + round(256 * scale))
    names = ("negative", "positive")
    shots = "".join(
        f"Review: {row['text'].strip()}\nSentiment: {names[int(row['label'])]}\n\n" for row in rows[:16]
    )
    for row in rows[16:]:
        yield f"{shots}Review: {row['text'].strip()}\nSentiment:", 1


def long(data: Path, rng: random.Random, scale: float) -> Job:
    """Prompts of about 4,000 tokens: attention counts."""
    passages = [row["passage"] for row in read_jsonl(data / "boolq-dev.jsonl")]
    for _ in range(max(1, round(4 * scale))):
        yield "\n\n".join(rng.sample(passages, 80))[:15000] + "\n\nSummary:", 16


def lone(data: Path, rng: random.Random, scale: float) -> Job:
    """One request by itself: bound by reading the weights."""
    yield "Once upon a time", 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="at most 3")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for workload in (generate, read, docqa, classify, long, lone):
        name = workload.__name__
        with (args.out / f"{name}.jsonl").open("w", encoding="utf-8") as out:
            for i, (prompt, tokens) in enumerate(workload(args.data, random.Random(args.seed), args.scale)):
                body = {
                    "model": args.model,
                    "prompt": prompt,
                    "max_tokens": tokens,
                    "temperature": 0,
                    "ignore_eos": True,
                }
                line = {"custom_id": f"{name}-{i}", "method": "POST", "url": "/v1/completions", "body": body}
                print(json.dumps(line), file=out)


if __name__ == "__main__":
    main()
