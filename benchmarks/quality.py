#!/usr/bin/env python3
"""Perplexity on XQuAD's English articles and accuracy on BoolQ, at several precisions.

quality.py DATA [--model NAME] [--precision P]... [--articles N] [--rows N]
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import isobatch


def perplexity(llm: isobatch.LLM, data: Path, count: int) -> tuple[float, int]:
    articles = json.loads((data / "xquad.en.json").read_text("utf-8"))["data"][:count]
    texts = ["\n\n".join(paragraph["context"] for paragraph in article["paragraphs"]) for article in articles]
    results = llm.generate(texts, max_tokens=0, echo=True, logprobs=0)
    scores = [score for r in results for score in r.body["choices"][0]["logprobs"]["token_logprobs"][1:]]
    return math.exp(-statistics.fmean(scores)), len(scores)


def accuracy(llm: isobatch.LLM, data: Path, count: int) -> float:
    """The answer is whichever of yes and no has more probability among the 20 likeliest tokens."""
    rows = [json.loads(line) for line in (data / "boolq-dev.jsonl").read_text("utf-8").splitlines()[:count]]
    prompts = [f"{row['passage']}\nQuestion: {row['question']}?\nAnswer (yes or no):" for row in rows]
    right = 0
    for row, result in zip(
        rows, llm.generate(prompts, max_tokens=1, temperature=0, logprobs=20), strict=True
    ):
        top = result.body["choices"][0]["logprobs"]["top_logprobs"][0]
        yes, no = (
            sum(math.exp(p) for t, p in top.items() if t.strip().lower() == word) for word in ("yes", "no")
        )
        right += (yes > no) == row["answer"]
    return right / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--precision", action="append", help="default: bf16 and int8")
    parser.add_argument("--articles", type=int, default=20)
    parser.add_argument("--rows", type=int, default=1000)
    args = parser.parse_args()
    for precision in args.precision or ["bf16", "int8"]:
        llm = isobatch.LLM(args.model, precision=precision)
        value, tokens = perplexity(llm, args.data, args.articles)
        result = {"precision": precision, "perplexity": round(value, 4), "tokens": tokens}
        print(json.dumps(result | {"boolq": accuracy(llm, args.data, args.rows)}), flush=True)
        del llm


if __name__ == "__main__":
    main()
