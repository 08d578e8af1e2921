"""Many clients at once, some of them rude, and a SIGKILL. It fails if a row, a page or memory goes astray.

One more tenant sends the worst requests that are legal. The others' times are given with and without them.
"""

import argparse
import http.client
import json
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
from local_server import connect, free_port, serving

from isobatch.server.tenants.keyring import create_key
from isobatch.server.tenants.memory import HELD_BYTES, MOST_VALUES

WORDS = ["alpha ", "beta ", "gamma ", "delta ", "é ", "字"]
OVERSIZED = b" " * (17 << 20)
# Between the middle of the second server's life and its end.
MOST_GROWTH = 0.05
KV_TOKENS, GREEDY_CLIENTS = 16384, 4


class Soak:
    def __init__(self, folder: Path, pause: float) -> None:
        self.port, self._pause, self._seed = free_port(), pause, 0
        self.keys = {name: create_key(folder / "tenants.json", name) for name in (*"abcd", "greedy", None)}
        self.stop = threading.Event()
        self.counts: Counter[str] = Counter()
        self.first_tokens: list[float] = []
        self.gaps: list[float] = []
        self.accepted: dict[str, tuple[str, int]] = {}

    def call(
        self, who: str | None, path: str, body: object = None, kind: str = "", leave: float = 0
    ) -> bytes:
        """Empty unless it succeeded. `leave` is how long to stay before hanging up."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.keys[who]}", "Content-Type": kind}
        with connect(self.port) as connection:
            times = [time.perf_counter()]
            connection.request("POST" if data else "GET", path, data, headers)
            if leave:
                time.sleep(leave)
                self.counts["hung up"] += 1
                return b""
            response = connection.getresponse()
            if who != "greedy" and "event-stream" in response.headers.get("content-type", ""):
                times += [time.perf_counter() for line in response if line.startswith(b"data: {")]
                self.first_tokens += np.diff(times[:2]).tolist()
                self.gaps += np.diff(times[1:]).tolist()
            content = response.read()
        self.counts[str(response.status)] += 1
        return content if response.status == 200 else b""

    def client(self, number: int) -> None:
        draw, who = random.Random(number), "abcd"[number % 4]
        while not self.stop.wait(draw.expovariate(1 / self._pause)):
            body, luck = _body(draw) | {"stream": draw.random() < 0.5}, draw.random()
            try:
                if luck < 0.005:
                    self.submit(who, draw)
                elif luck < 0.015:
                    self.call(who, "/v1/completions", OVERSIZED if luck < 0.01 else iter([OVERSIZED]))
                elif luck < 0.15:
                    self.call(
                        who, "/v1/completions", body | {"max_tokens": 200}, leave=draw.uniform(0.001, 0.2)
                    )
                else:
                    self.call(who, "/v1/completions", body if luck > 0.17 else b"{")
            except (OSError, http.client.HTTPException):
                self.counts["cut off"] += 1

    def greedy(self, number: int, requests: list[tuple[str, bytes]]) -> None:
        draw = random.Random(number)
        while not self.stop.is_set():
            try:
                self.call("greedy", *draw.choice(requests))
            except (OSError, http.client.HTTPException):
                self.stop.wait(0.1)

    def percentiles(self) -> dict[str, float]:
        """Of the other tenants' streams since the last call."""
        found = {"first_token": self.first_tokens, "gap": self.gaps}
        self.first_tokens, self.gaps = [], []
        return {name: round(float(np.quantile(times, 0.99)), 3) for name, times in found.items()}

    def submit(self, who: str, draw: random.Random) -> None:
        count = draw.randrange(1, 200)
        rows = [
            {"custom_id": str(i), "url": "/v1/completions", "body": _body(draw) if i % 20 else {}}
            for i in range(count)
        ]
        part = "--x\r\nContent-Disposition: form-data; name={}\r\n\r\n{}\r\n".format
        form = part("purpose", "batch") + part("file", "\n".join(map(json.dumps, rows))) + "--x--\r\n"
        if file := self.call(who, "/v1/files", form.encode(), "multipart/form-data; boundary=x"):
            asked = {"input_file_id": json.loads(file)["id"], "endpoint": "/v1/completions"}
            if batch := self.call(who, "/v1/batches", asked | {"completion_window": "24h"}):
                self.accepted[id := json.loads(batch)["id"]] = who, count
                if draw.random() < 0.1:
                    self.call(who, f"/v1/batches/{id}/cancel", b"{}")

    def metric(self, name: str) -> float:
        return float(re.search(rf"^{name} (.*)", self.call(None, "/metrics").decode(), re.MULTILINE)[1])

    def stray_rows(self) -> int:
        """Rows of accepted batches that have no outcome, or more than one."""
        stray = 0
        for id, (who, count) in self.accepted.items():
            batch = json.loads(self.call(who, f"/v1/batches/{id}"))
            files = filter(None, (batch["output_file_id"], batch["error_file_id"]))
            lines = [
                line for file in files for line in self.call(who, f"/v1/files/{file}/content").splitlines()
            ]
            seen = Counter(json.loads(line)["custom_id"] for line in lines)
            stray += sum(seen.pop(str(i), 0) != 1 for i in range(count)) + len(seen)
        return stray


def _body(draw: random.Random) -> dict:
    prompt = "".join(draw.choices(WORDS, k=draw.randrange(1, 25)))
    return {"prompt": prompt, "max_tokens": draw.randrange(1, 40), "n": draw.choice([1, 1, 2]), "logprobs": 1}


def _worst(context: int) -> list[tuple[str, bytes]]:
    """Each is at one of the limits, or just beyond it."""
    longest, chat = min(context, KV_TOKENS // 2 - 200), {"messages": [{"role": "user", "content": "a"}]}
    free = {"type": "object", "additionalProperties": {"type": "string", "pattern": "^(a|b|ab){1,200}c$"}}
    chats = [
        {"max_tokens": 1, "chat_template_kwargs": {"x": [[]] * (MOST_VALUES // 2 - 99)}},
        {"max_tokens": 1, "chat_template_kwargs": {"x": [[]] * 4_000_000}},
        {"max_tokens": 1, "user": "\\" * 8_000_000},
        {"n": 128, "max_tokens": 120, "ignore_eos": True, "logprobs": True, "top_logprobs": 20},
        {"n": 128, "max_tokens": 60, "structured_outputs": {"json": free}},
    ]
    completions = [
        {"prompt": [1] * (longest - 8), "max_tokens": 8},
        {"prompt": [2] * (longest - 60), "n": 128, "max_tokens": 60, "ignore_eos": True, "stream": True},
        {"prompt": [[i] for i in range(16)], "n": 128, "max_tokens": 20, "ignore_eos": True},
        {"prompt": [[3] * (longest - 1)] * (1_900_000 // longest), "max_tokens": 1},
    ]
    requests = [("/v1/chat/completions", chat | fields) for fields in chats]
    requests += [("/v1/completions", fields) for fields in completions]
    return [(url, json.dumps(body, separators=(",", ":")).encode()) for url, body in requests]


def _peak_of(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's mean wait between requests")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        soak = Soak(Path(folder), args.pause)
        command = [
            sys.executable,
            "-m",
            "isobatch",
            "serve",
            "--model",
            args.model,
            "--kv-tokens",
            str(KV_TOKENS),
        ]
        command += ["--data", f"{folder}/data", "--tenants", f"{folder}/tenants.json"]
        clients = [threading.Thread(target=soak.client, args=(i,), daemon=True) for i in range(args.clients)]
        with serving(command, soak.port, log):
            for client in clients:
                client.start()
            time.sleep(0.2 * args.seconds)
            undisturbed, calm = soak.percentiles(), soak.metric("process_resident_memory_bytes")
            worst = _worst(json.loads(soak.call(None, "/v1/models"))["data"][0]["max_model_len"])
            for i in range(GREEDY_CLIENTS):
                clients.append(threading.Thread(target=soak.greedy, args=(i, worst), daemon=True))
                clients[-1].start()
            time.sleep(0.2 * args.seconds)
            unfinished = soak.metric("isobatch_unfinished_batch_rows")
        with serving(command, soak.port, log) as server:
            memory, start = [], time.monotonic()
            for i in range(1, 81):
                time.sleep(max(start + i * args.seconds / 100 - time.monotonic(), 0))
                memory.append(soak.metric("process_resident_memory_bytes") / 2**20)
            disturbed = soak.percentiles()
            soak.stop.set()
            for client in clients:
                client.join()
            while soak.metric("isobatch_unfinished_batches"):
                time.sleep(0.5)
            eighths = [round(float(np.median(part))) for part in np.split(np.array(memory), 8)]
            report = {
                "replies": dict(sorted(soak.counts.items())),
                "batches": len(soak.accepted),
                "batch_rows": sum(count for _, count in soak.accepted.values()),
                "rows_unfinished_at_the_kill": unfinished,
                "stray_rows": soak.stray_rows(),
                "pages_in_use": soak.metric("isobatch_kv_pages_used"),
                "preemptions": soak.metric("isobatch_preemptions_total"),
                "p99_seconds": {"without the greedy tenant": undisturbed, "with": disturbed},
                "memory_mib": eighths,
                "most_added_mib": round((_peak_of(server.pid) - calm) / 2**20),
                "memory_is_flat": eighths[-1] <= (1 + MOST_GROWTH) * max(eighths[2:4]),
                "faults_logged": Path(log.name).read_text().count(" while "),
            }
    print(json.dumps(report, indent=2))
    lost = report["stray_rows"] or report["pages_in_use"] or report["faults_logged"]
    lost = lost or report["most_added_mib"] > 2 * HELD_BYTES >> 20
    sys.exit(bool(lost or not report["memory_is_flat"] or any(code.startswith("5") for code in soak.counts)))


if __name__ == "__main__":
    main()
