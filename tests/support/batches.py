"""Writing Batch files, running the command and reading what it wrote."""

import json
import os
import random
import resource
import signal
import subprocess
import sys

from isobatch import run

COMMAND = [sys.executable, "-m", "isobatch"]


def completion(custom_id, prompt="Hello", **fields):
    body = {"prompt": prompt, "max_tokens": 4} | fields
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def chat(custom_id, text="Hello", **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | fields
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def varied_rows(count, seed=0):
    """Rows that share prefixes of many lengths, and between them use every sampling setting."""
    draw = random.Random(seed).random  # The only method whose stream Python promises to keep.

    def text(most):
        return "".join("abcdefg hijé字"[int(draw() * 13)] for _ in range(1 + int(draw() * most)))

    stems = [text(120) for _ in range(3)]
    settings = [
        {"temperature": 0},
        {"temperature": 0.9, "n": 2},
        {"top_p": 0.8, "seed": -5},
        {"top_k": 20, "min_p": 0.05, "stop": "e"},
        {
            "frequency_penalty": 0.7,
            "presence_penalty": 0.4,
            "repetition_penalty": 1.2,
            "logit_bias": {"70": 3},
        },
    ]
    rows = []
    for i in range(count):
        prompt = stems[i % 3][: int(draw() * 150)] + text(20)
        fields = settings[i % 5] | {"max_tokens": 1 + int(draw() * 30)}
        if i % 2:
            rows.append(chat(f"row-{i}", prompt, logprobs=True, top_logprobs=2, **fields))
        else:
            rows.append(completion(f"row-{i}", prompt, logprobs=2, echo=i % 6 == 0, **fields))
    return rows


def write_rows(path, rows):
    """A row that is bytes is written as it is."""
    path.write_bytes(b"".join((r if isinstance(r, bytes) else json.dumps(r).encode()) + b"\n" for r in rows))
    return path


def read_records(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_bytes().splitlines()]


def error_of(record):
    return record["error"] or record["response"]["body"].get("error")


def choices_by_id(path):
    return {r["custom_id"]: r["response"]["body"]["choices"] for r in read_records(path) if not error_of(r)}


def heed_interrupts():
    """For `preexec_fn`. A shell's background jobs inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def limit_files(size):
    """For `preexec_fn`. It stands in for a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def isobatch(*arguments, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


class Workspace:
    def __init__(self, folder, model):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", model
        self.manifest = folder / "out.jsonl.manifest.json"
        self.arguments = ["run", self.input, "-o", self.output, "--model", model]

    def run(self, rows=None, **options):
        if rows is not None:
            write_rows(self.input, rows)
        return run(self.input, self.output, **{"model": self.model, "progress": False} | options)
