#!/usr/bin/env python3
"""Label real data with single prompts, plain packing, voting and early stopping, and print what each took."""

import argparse
import csv
import json
import math
import tempfile
from pathlib import Path

import isobatch

BOOLQ = """Read the passage, and answer its question with yes or no.

Example passage: The lighthouse was built in 1874 and has been automatic since 1962.
Example question: does a keeper still work the lighthouse
Answer: no

Example passage: Both species of the genus are found in Chile, and one also in Peru.
Example question: can the genus be found in peru
Answer: yes

Passage: {passage}
Question: {question}"""
RTE = """Does the premise show that the hypothesis is true? Answer yes or no.

Example premise: The mayor, who took office in May, opened the new bridge on Friday.
Example hypothesis: A bridge was opened.
Answer: yes

Example premise: The firm said that it might move its offices to Leeds next year.
Example hypothesis: The firm has moved to Leeds.
Answer: no

Premise: {sentence1}
Hypothesis: {sentence2}"""
# Text after a cell cannot be shared between single prompts, so this is packing's best case.
SST2 = """Review: {text}
Each review is a sentence from a film critic. Decide whether the critic liked the film. Sarcasm counts by \
what is meant, and not by what is said. A mixed review counts by its last clause. Praise for an actor in a \
bad film is negative. Answer positive or negative."""


def tasks(data: Path) -> dict[str, tuple[str, list[str], list[dict]]]:
    """The template, the labels, and rows that each have their `right` label."""

    def table(name: str, labels: list[str]) -> list[dict]:
        with (data / name).open(encoding="utf-8", newline="") as file:
            return [
                row | {"right": labels[int(row["label"])]} for row in csv.DictReader(file, delimiter="\t")
            ]

    boolq = map(json.loads, (data / "boolq-dev.jsonl").read_bytes().splitlines()[:160])
    yes_no, moods = ["yes", "no"], ["negative", "positive"]
    return {
        "boolq": (BOOLQ, yes_no, [row | {"right": yes_no[not row["answer"]]} for row in boolq]),
        "rte": (RTE, yes_no, table("rte-dev.tsv", yes_no)),
        "sst2": (SST2, moods, table("sst2-dev.tsv", moods)[:160]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--pack", type=int, default=4)
    parser.add_argument("--only", action="append", choices=["boolq", "rte", "sst2"])
    args = parser.parse_args()
    llm = isobatch.LLM(args.model, precision=args.precision)
    modes = {
        "single": {},
        "plain packing": {"pack": args.pack, "rounds": 1},
        "voting": {"pack": args.pack, "early_stop": False},
        "early stopping": {"pack": args.pack},
    }
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        for name, (prompt, labels, rows) in tasks(args.data).items():
            source.write_text("".join(json.dumps(row) + "\n" for row in rows))
            for mode, options in modes.items() if name in (args.only or [name]) else ():
                llm._service.engine.clear()
                done = llm.run(
                    source, output, prompt=prompt, labels=labels, overwrite=True, progress=False, **options
                )
                results = [json.loads(line) for line in output.read_bytes().splitlines()]
                right = sum(row["output"] == row["right"] for row in results) / len(rows)
                print(
                    f"{name}, {mode}: {right:.1%} +- {math.sqrt(right * (1 - right) / len(rows)):.1%} right; "
                    f"{done.prompt_tokens + done.completion_tokens:,} tokens sent, "
                    f"{done.computed_prompt_tokens:,} computed; {done.seconds:.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
