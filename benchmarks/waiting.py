#!/usr/bin/env python3
"""Send a trace's requests to a real server at 70% of its planned capacity, and compare the delays."""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from local_server import connect, free_port, serving

import isobatch
from isobatch.files.places import place_of
from isobatch.planning.capacity.trace import read_trace
from isobatch.planning.capacity.traffic import Traffic


def ask(port: int, prompt: list[int], answer: int, due: float) -> tuple[float, float]:
    """Seconds to the first token and to the last."""
    time.sleep(max(due - time.monotonic(), 0))
    body = {"prompt": prompt, "max_tokens": answer, "ignore_eos": True, "stream": True, "temperature": 0}
    with connect(port) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        assert response.status == 200, response.read()
        times = [time.monotonic() - due for line in response if line.startswith(b"data:")]
    return times[0], times[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    options = {"model": args.model, "precision": args.precision, "seed": args.seed}
    rate = 0.7 * isobatch.plan_server(args.trace, rate=0.01, **options).capacity
    plan = isobatch.plan_server(args.trace, rate=rate, requests=args.requests, **options)
    trace = read_trace(place_of(args.trace))
    assert plan.ours.replicas == 1 and plan.requests == len(trace.prompts)
    print(f"{rate:.3f} requests a second, for {args.requests / rate:.0f} s", flush=True)
    # The same arrivals as the plan's, since a hundred others would differ by more than the model does.
    traffic, draw, port = (
        Traffic.drawn(trace.prompts, trace.answers, args.requests, args.seed),
        random.Random(0),
        free_port(),
    )
    prompts = [[255 + int(30000 ** draw.random()) for _ in range(length)] for length in traffic.prompts]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "isobatch",
            "serve",
            "--model",
            args.model,
            "--precision",
            args.precision,
            "--data",
            folder,
        ]
        with serving(command, port), ThreadPoolExecutor(args.requests) as pool:
            due = time.monotonic() + 1 + traffic.times / rate
            first, last = np.transpose(
                list(pool.map(ask, [port] * len(due), prompts, traffic.answers.tolist(), due))
            )
    for name, planned, measured in (
        ("first token", plan.ours.first_token, first.mean()),
        ("whole answer", plan.ours.total, last.mean()),
        ("whole answer, P95", plan.ours.total_p95, np.quantile(last, 0.95)),
    ):
        print(f"{name}: planned {planned:.2f} s, measured {measured:.2f} s ({planned / measured - 1:+.0%})")


if __name__ == "__main__":
    main()
