"""A recurrent model on the lengths of an Azure trace: sequences end to end, against padded batches.

The model has the shape of Mamba-2 130M and random weights. Every arm has the same number of lanes. The padded
arms run on our own kernels, so that only the batching differs.
"""

import argparse
import csv
import json
import random
import tempfile
import time
from pathlib import Path

from isobatch.bench.random_model import write_random_model
from isobatch.bench.transformers_peer import TransformersPeer
from isobatch.checkpoint.files import ModelFiles
from isobatch.engine.engine import Engine
from isobatch.engine.request import Request
from isobatch.loading.loader import load_engine
from isobatch.loading.options import EngineOptions
from isobatch.machine import usable_cores
from isobatch.models.registry import read_config

MAMBA = {"model_type": "mamba2", "vocab_size": 50288, "hidden_size": 768, "num_hidden_layers": 24}
MAMBA |= {"num_heads": 24, "head_dim": 64, "n_groups": 1, "tie_word_embeddings": True, "chunk_size": 64}
Lengths = list[tuple[int, int]]


def with_tokens(lengths: Lengths, draw: random.Random) -> list[tuple[list[int], int]]:
    return [(draw.choices(range(MAMBA["vocab_size"]), k=prompt), answer) for prompt, answer in lengths]


def seconds_for(engine: Engine, batches: list[Lengths]) -> float:
    """One batch ends before the next begins."""
    engine.clear()
    start, draw = time.perf_counter(), random.Random(0)
    for batch in batches:
        for i, row in enumerate(with_tokens(batch, draw)):
            engine.add(Request(i, *row))
        while engine.busy:
            assert all(update.finish in (None, "length") for update in engine.step())
    return time.perf_counter() - start


def padded(lengths: Lengths, lanes: int) -> list[Lengths]:
    batches = [lengths[first : first + lanes] for first in range(0, len(lengths), lanes)]
    return [[tuple(map(max, zip(*batch, strict=True)))] * len(batch) for batch in batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trace", choices=["conv", "code"], default="conv")
    parser.add_argument("--scale", type=float, default=0.125)
    parser.add_argument("--requests", type=int, default=48)
    parser.add_argument("--lanes", type=int, default=12)
    args = parser.parse_args()
    with (args.data / f"AzureLLMInferenceTrace_{args.trace}.csv").open() as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), args.requests)
    lengths = [
        tuple(max(round(int(row[name]) * args.scale), 1) for name in ("ContextTokens", "GeneratedTokens"))
        for row in rows
    ]
    equal = [tuple(sum(part) // len(lengths) for part in zip(*lengths, strict=True))] * 2 * args.lanes
    arms = {
        "end to end": [lengths],
        "padded": padded(lengths, args.lanes),
        "padded, sorted by prompt": padded(sorted(lengths), args.lanes),
        "equal lengths, end to end": [equal],
        "equal lengths, padded": padded(equal, args.lanes),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), MAMBA)
        files, options = ModelFiles(folder), EngineOptions(precision="bf16", max_running=args.lanes)
        engine = load_engine(files, read_config(files), options)[0]
        seconds_for(engine, [[(8, 2)] * args.lanes])
        for name, batches in arms.items():
            tokens = sum(prompt + answer - 1 for batch in batches for prompt, answer in batch)
            print(
                json.dumps(
                    {"arm": name, "tokens": tokens, "seconds": round(seconds_for(engine, batches), 1)}
                ),
                flush=True,
            )
        # f32 is its faster type on a CPU without bf16 instructions.
        precision = "bf16" if engine.model.kernels.isa.endswith("bf16") else "f32"
        peer = TransformersPeer(folder, None, precision, usable_cores())
        start, ordered = time.perf_counter(), with_tokens(sorted(lengths), random.Random(0))
        for first in range(0, len(ordered), args.lanes):
            peer.generate(ordered[first : first + args.lanes])
        print(
            json.dumps(
                {
                    "arm": f"transformers, sorted, {precision}",
                    "seconds": round(time.perf_counter() - start, 1),
                }
            )
        )


if __name__ == "__main__":
    main()
