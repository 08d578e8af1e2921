"""The highest Poisson rate at which a server holds a P99 time between tokens: Sarathi-Serve's capacity.

Requests have the lengths of an Azure trace, scaled, and real text. Every trial replays the same lengths and
pattern of arrivals. Time in which no request is open is skipped, since it changes no measurement.
"""

import argparse
import csv
import json
import math
import random
import shlex
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
from local_server import connect, free_port, serving
from tokenizers import Tokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The paper's bound on the median scheduling delay. A client sees it as a later first token.
DELAY_SECONDS = 2.0


class Replay:
    def __init__(self, args: argparse.Namespace) -> None:
        self._random = random.Random(0)
        with (args.data / f"AzureLLMInferenceTrace_{args.trace}.csv").open() as file:
            rows = self._random.sample(list(csv.DictReader(file)), args.requests)
        self.lengths = [
            [max(round(int(row[name]) * args.scale), 2) for name in ("ContextTokens", "GeneratedTokens")]
            for row in rows
        ]
        waits = np.array([self._random.expovariate(1) for _ in rows])
        self._waits = waits / waits.mean()
        lines = (args.data / "boolq-dev.jsonl").read_text().splitlines()
        passages = dict.fromkeys(json.loads(line)["passage"] for line in lines)
        self._text = Tokenizer.from_pretrained(args.model).encode("\n".join(passages)).ids
        self._target = args.token_gap / 1000

    def stream(self, port: int, prompt: int, answer: int, stop: threading.Event | None = None) -> list[float]:
        """Seconds to each token. The prompt starts at a new place, so that no cache has it."""
        first = self._random.randrange(len(self._text) - prompt)
        body = {"prompt": self._text[first : first + prompt], "max_tokens": answer, "temperature": 0}
        start, times = time.perf_counter(), []
        with connect(port) as connection:
            data = json.dumps(body | {"ignore_eos": True, "stream": True})
            connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: {") and not json.loads(line[6:])["choices"][0]["finish_reason"]:
                    times.append(time.perf_counter() - start)
                    if stop and stop.is_set():
                        break
        return times

    def idle_first_token(self, port: int) -> float:
        median = int(np.median([prompt for prompt, _ in self.lengths]))
        return float(np.median([self.stream(port, median, 2)[0] for _ in range(5)]))

    def trial(self, port: int, rate: float, idle: float) -> dict:
        """It stops early once it cannot pass."""
        futures, stop = [], threading.Event()
        allowed = 0.01 * sum(answer - 1 for _, answer in self.lengths)
        with ThreadPoolExecutor(len(self.lengths)) as pool:
            due = time.perf_counter()
            for pause, lengths in zip(self._waits / rate, self.lengths, strict=True):
                due += pause
                if not wait(futures, max(due - time.perf_counter(), 0)).not_done:
                    due = time.perf_counter()
                done = [future.result() for future in futures if future.done()]
                late = sum(times[0] > idle + DELAY_SECONDS for times in done)
                if sum((np.diff(t) > self._target).sum() for t in done) > allowed + 1 or 2 * late > len(
                    self.lengths
                ):
                    stop.set()
                    break
                futures.append(pool.submit(self.stream, port, *lengths, stop))
        streams = [future.result() for future in futures]
        gap = float(np.quantile(np.concatenate([np.diff(times) for times in streams]), 0.99))
        first = float(np.median([times[0] for times in streams]))
        holds = not stop.is_set() and gap <= self._target and first <= idle + DELAY_SECONDS
        found = {"rate": rate, "p99_gap": gap, "median_first_token": first}
        return {name: round(value, 3) for name, value in found.items()} | {
            "holds": holds,
            "sent": len(streams),
        }


def capacity(replay: Replay, port: int, low: float, high: float, trials: int) -> dict:
    """Bisects. The rate is None if even the lowest that was tried fails."""
    idle, best = replay.idle_first_token(port), {"rate": None}
    for _ in range(trials):
        result = replay.trial(port, rate := math.sqrt(low * high), idle)
        print(json.dumps(result), file=sys.stderr, flush=True)
        low, high, best = (rate, high, result) if result["holds"] else (low, rate, best)
    return best | {"fails_at": round(high, 3), "idle_first_token": round(idle, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--trace", choices=["conv", "code"], default="conv")
    parser.add_argument("--scale", type=float, default=0.125)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--token-gap", type=float, default=400, help="the target, in milliseconds")
    parser.add_argument("--rates", type=float, nargs=2, default=[0.05, 1.6], help="requests a second")
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument(
        "--peer", action="append", default=[], help="NAME=COMMAND of a server that takes --port"
    )
    parser.add_argument("--only", action="append", help="a server's name")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = ["serve", "--model", args.model, "--data", folder, "--token-gap", str(args.token_gap)]
        servers = {
            "isobatch": [sys.executable, "-m", "isobatch", *ours],
            "prefill-first": [sys.executable, str(Path(__file__).with_name("prefill_first.py")), *ours],
        }
        servers |= {
            name: shlex.split(command) for name, command in (peer.split("=", 1) for peer in args.peer)
        }
        for name in args.only or servers:
            with serving(servers[name], port := free_port()):
                found = capacity(Replay(args), port, *args.rates, args.trials)
            print(json.dumps({"server": name} | found), flush=True)


if __name__ == "__main__":
    main()
