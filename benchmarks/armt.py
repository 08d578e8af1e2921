"""An ARMT with random weights: diagonals against plain batching, and against attention."""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import time

from isobatch.bench.random_model import random_model, usual_fields
from isobatch.engine.config import EngineConfig
from isobatch.engine.engine import Engine
from isobatch.engine.request import Request
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.loading.options import EngineOptions
from isobatch.loading.sizing import best_step_tokens, capacity_for
from isobatch.machine import usable_cores
from isobatch.step import pages_for


def engine_of(layers: int, width: int, segment: int | None, tokens: int) -> Engine:
    """Without a segment it has full attention."""
    fields = usual_fields("isobatch_armt" if segment else "llama", layers, width)
    fields |= {
        "segment_size": segment,
        "num_memory_tokens": max((segment or 0) // 8, 1),
        "memory_key_size": 16,
    }
    model = random_model(fields, CpuKernels(numerics_of("bf16"), usable_cores()))
    capacity = capacity_for(model, EngineOptions(kv_tokens=tokens))
    return Engine(model, EngineConfig(capacity, best_step_tokens(model), 64))


def seconds_for(engine: Engine, requests: int, tokens: int) -> float:
    engine.clear()
    for i in range(requests):
        engine.add(Request(i, random.Random(i).choices(range(256), k=tokens), 1))
    start = time.perf_counter()
    while engine.busy:
        assert all(update.finish == "length" for update in engine.step())
    return time.perf_counter() - start


def segments(args: argparse.Namespace) -> None:
    tokens = args.tokens or 2048
    for segment in (8, 32, 128, 512):
        engine, times = engine_of(args.layers, args.width, segment, tokens), {}
        # The last has as many tokens, in requests of one segment each.
        arms = {
            "sequential": (False, 1),
            "diagonal": (True, 1),
            "chosen": (None, 1),
            "requests": (False, tokens // segment),
        }
        for _ in range(args.repeat):
            for name, (engine.runner.grid.diagonal, requests) in arms.items():
                times.setdefault(name, []).append(seconds_for(engine, requests, tokens // requests))
        medians = {name: round(statistics.median(each), 3) for name, each in times.items()}
        print(json.dumps({"segment": segment} | medians), flush=True)


def one_length(layers: int, width: int, segment: int | None, tokens: int) -> dict:
    engine = engine_of(layers, width, segment, tokens)
    each, seconds = engine.model.footprint, seconds_for(engine, 1, tokens)
    return {
        "model": "ARMT" if segment else "full attention",
        "tokens": tokens,
        "seconds": round(seconds, 2),
        "state_mib": round((each.slot_bytes + pages_for(tokens) * each.page_bytes) / 2**20, 2),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }


def lengths(args: argparse.Namespace) -> None:
    most = args.tokens or 131072
    for tokens in (most // 64, most // 16, most // 4, most):
        for segment in (512, None):
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # For a peak of its own.
                print(
                    json.dumps(pool.apply(one_length, (args.layers, args.width, segment, tokens))), flush=True
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=["segments", "lengths"])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    (segments if args.sweep == "segments" else lengths)(args)


if __name__ == "__main__":
    main()
