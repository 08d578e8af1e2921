#!/usr/bin/env python3
"""The accuracy and the cost of --labels on public data, beside scoring each label in one spelling alone."""

import argparse
import csv
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from isobatch.arguments import job_of
from isobatch.backends import executor_of, open_service
from isobatch.files.places import place_of
from isobatch.jobs.inputs.wording import wording_of_format_1
from isobatch.jobs.job import run_job
from isobatch.loading.options import EngineOptions
from isobatch.protocol.dialects.chat_template import DEFAULT_DATE

# For each data set, a prompt that names the labels and one that does not.
PROMPTS = {
    "rte": (
        "Premise: {sentence1}\nHypothesis: {sentence2}\n"
        "Does the premise entail the hypothesis? Answer yes or no.",
        '{sentence1}\nDoes it follow that "{sentence2}"',
    ),
    "sst2": (
        "Is this review positive or negative?\nReview: {text}",
        "Classify the sentiment of this sentence: {text}",
    ),
    "boolq": (
        "Read the passage, and answer the question with yes or no.\n"
        "Passage: {passage}\nQuestion: {question}?",
        "{passage}\n\nBased on this text, {question}?",
    ),
}


def rows_of(data: Path, name: str) -> tuple[list[str], list[dict]]:
    """The labels, and rows whose `label` is the index of the right one."""
    if name == "boolq":
        rows = map(json.loads, (data / "boolq-dev.jsonl").read_bytes().splitlines()[:300])
        return ["yes", "no"], [row | {"label": int(not row["answer"])} for row in rows]
    with (data / f"{name}-dev.tsv").open(encoding="utf-8", newline="") as file:
        rows = [row | {"label": int(row["label"])} for row in csv.DictReader(file, delimiter="\t")]
    return ["yes", "no"] if name == "rte" else ["negative", "positive"], rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--precision", default="int8")
    args = parser.parse_args()
    service = open_service(args.model, None, EngineOptions(precision=args.precision), DEFAULT_DATE)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        for name, prompts in PROMPTS.items():
            labels, rows = rows_of(args.data, name)
            source.write_text("".join(json.dumps(row) + "\n" for row in rows))
            for prompt in prompts:
                print(name, repr(prompt))
                answers = []
                # In this order, a drift of the machine's speed falls on both methods alike.
                for case, exact in (
                    (str.lower, True),
                    (str.lower, False),
                    (str.title, False),
                    (str.title, True),
                ):
                    spelt = list(map(case, labels))
                    options = {"prompt": prompt, "labels": spelt, "overwrite": True, "progress": False}
                    job = job_of(source, args.model, None, options)
                    if exact:
                        job = replace(
                            job,
                            spec=msgspec.structs.replace(job.spec, wording=wording_of_format_1(spelt)),
                        )
                    service.clear()
                    summary = run_job(job, place_of(output), lambda *_: executor_of(service)).summary
                    found = list(map(json.loads, output.read_bytes().splitlines()))
                    chosen = [spelt.index(row["output"]) for row in found]
                    right = statistics.mean(i == row["label"] for i, row in zip(chosen, found, strict=True))
                    answers += [] if exact else [chosen]
                    mass = (
                        ""
                        if exact
                        else f", median mass {statistics.median(r['label_mass'] for r in found):.3f}"
                    )
                    print(
                        f"  {','.join(spelt)}{' in that spelling alone' * exact}: {right:.1%},",
                        f"{summary.seconds:.1f} s, {summary.computed_prompt_tokens:,} tokens{mass}",
                        flush=True,
                    )
                print(
                    f"  answers that the case changed: {sum(a != b for a, b in zip(*answers, strict=True))}"
                )


if __name__ == "__main__":
    main()
