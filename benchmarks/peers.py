#!/usr/bin/env python3
"""Time a peer engine on workload files; print one JSON line for each. Model loading is not timed.

    peers.py transformers FILE...
    peers.py vllm FILE...                    (a CPU build of vLLM, in an environment of its own)
    peers.py llama.cpp FILE... --gguf F      (llama-server on PATH; it listens on loopback only)
    peers.py ik_llama.cpp FILE... --gguf F   (the same, with that fork's llama-server)
    peers.py openvino FILE... --exported D   (openvino-genai, on a folder from `optimum-cli export openvino`)

`--batch N` sets how many requests run together; give it once, or once for each file. `--patience S` stops a
file after S seconds, unless the peer is a server. `--alone N` times nothing: it runs each
file's first N rows together and then one at a time, and counts those whose text differs. That also works for
the peer `isobatch`. `--texts DIR` keeps the answers, which should be read before a time is trusted.
On AMX, llama.cpp built by GCC 12 needs a memory barrier before it loads the tile configuration.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPResponse
from itertools import groupby
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
Run = Callable[[list[dict]], list[str]]  # request bodies -> completions


@contextmanager
def transformers(model: str, args: argparse.Namespace) -> Iterator[Run]:
    from transformers import AutoTokenizer

    from isobatch.bench.transformers_peer import TransformersPeer

    tokenizer, peer = AutoTokenizer.from_pretrained(model), TransformersPeer(model, None, "bf16", CORES)

    def run(bodies: list[dict]) -> list[str]:
        rows = [(tokenizer(body["prompt"]).input_ids, body["max_tokens"]) for body in bodies]
        return tokenizer.batch_decode(peer.generate(rows, args.batch or 32))

    yield run


@contextmanager
def vllm(model: str, args: argparse.Namespace) -> Iterator[Run]:
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_CPU_KVCACHE_SPACE="4",
        VLLM_CPU_OMP_THREADS_BIND=f"0-{CORES - 1}",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        dtype="bfloat16",
        max_model_len=8192,
        max_num_seqs=args.batch or 256,
        enable_prefix_caching=True,
        enforce_eager=args.eager,
    )

    def run(bodies: list[dict]) -> list[str]:
        engine.reset_prefix_cache()
        params = [SamplingParams(temperature=0, max_tokens=b["max_tokens"], ignore_eos=True) for b in bodies]
        results = engine.generate([b["prompt"] for b in bodies], params, use_tqdm=False)
        return [result.outputs[0].text for result in results]

    yield run


@contextmanager
def openvino(model: str, args: argparse.Namespace) -> Iterator[Run]:
    """Rows share a prefix only once it is cached, so they go in sorted, and a first prompt goes alone."""
    import openvino_genai as genai

    config = genai.SchedulerConfig()
    config.enable_prefix_caching, config.cache_size = True, 2
    config.max_num_batched_tokens, config.max_num_seqs = 512, args.batch or 256
    pipeline = genai.ContinuousBatchingPipeline(args.exported, config, "CPU")
    settings = partial(genai.GenerationConfig, ignore_eos=True, apply_chat_template=False)

    def generate(bodies: list[dict]) -> list[str]:
        limits = [settings(max_new_tokens=body["max_tokens"]) for body in bodies]
        return [each.m_generation_ids[0] for each in pipeline.generate([b["prompt"] for b in bodies], limits)]

    def run(bodies: list[dict]) -> list[str]:
        alone = int(bodies[0]["max_tokens"] == 1)
        return [text for part in (bodies[:alone], bodies[alone:]) if part for text in generate(part)]

    yield partial(in_sorted_order, run)


def in_sorted_order(run: Run, bodies: list[dict]) -> list[str]:
    order = sorted(range(len(bodies)), key=lambda i: bodies[i]["prompt"])
    texts = dict(zip(order, run([bodies[i] for i in order]), strict=True))
    return [texts[i] for i in range(len(bodies))]


@contextmanager
def llama_server(gguf: str, *flags: object, within: Sequence[str] = ()) -> Iterator[str]:
    """Gives its URL. `within` is a command that executes it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*within, "llama-server", "-m", Path(gguf).resolve(), "--host", "127.0.0.1", "--port", port]
    server = subprocess.Popen(
        [*map(str, (*command, "-t", CORES, *flags))],
        cwd=tempfile.gettempdir(),  # ik_llama.cpp writes a log there.
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(240):
            try:
                urllib.request.urlopen(f"{url}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.5)
        yield url
    finally:
        server.kill()
        server.wait()


def completion(url: str, body: dict, stream: bool = False) -> HTTPResponse:
    payload = {"prompt": body["prompt"], "n_predict": body["max_tokens"], "stream": stream}
    payload |= {"temperature": 0, "ignore_eos": True, "cache_prompt": True}
    return urllib.request.urlopen(f"{url}/completion", json.dumps(payload).encode(), 3600)


@contextmanager
def llama_cpp(model: str, args: argparse.Namespace) -> Iterator[Run]:
    """Requests are sent sorted by prompt, which lets a slot reuse its last prefix."""
    pool = ThreadPoolExecutor(slots := args.batch or 32)
    own = ["--webui", "none", "-rtr"] if args.peer == "ik_llama.cpp" else ["--no-webui"]

    def complete(body: dict) -> str:
        try:
            with completion(url, body) as reply:
                return json.load(reply)["content"]
        except urllib.error.HTTPError as error:
            # Random weights write random bytes, which the server refuses to send once it has computed them.
            if b"invalid UTF-8" not in error.read():
                raise
            return "\N{REPLACEMENT CHARACTER}"

    with llama_server(args.gguf, "-np", slots, "-c", max(8192, 1024 * slots), *own, *args.flag) as url:
        yield partial(in_sorted_order, lambda bodies: list(pool.map(complete, bodies)))


@contextmanager
def isobatch(model: str, args: argparse.Namespace) -> Iterator[Run]:
    from isobatch import LLM

    engine = LLM(model, precision=args.precision)

    def run(bodies: list[dict]) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in"), Path(folder, "out")
            rows = ({"custom_id": str(i), "url": "/v1/completions", "body": b} for i, b in enumerate(bodies))
            source.write_text("".join(json.dumps(row) + "\n" for row in rows))
            engine.run(source, output, progress=False)
            records = map(json.loads, output.read_bytes().splitlines())
            return [record["response"]["body"]["choices"][0]["text"] for record in records]

    yield run


PEERS = {
    "isobatch": isobatch,
    "transformers": transformers,
    "vllm": vllm,
    "openvino": openvino,
    "llama.cpp": llama_cpp,
    "ik_llama.cpp": llama_cpp,
}


def timed(
    run: Run, bodies: list[dict], patience: int | None, give_up: Callable[[], None], kept: Path | None
) -> dict:
    watchdog, start = threading.Timer(patience or None, give_up), time.perf_counter()
    watchdog.daemon = True
    watchdog.start()
    texts = run(bodies)
    seconds = round(time.perf_counter() - start, 2)
    watchdog.cancel()
    if kept:
        kept.write_text(json.dumps(texts, indent=0))
    return {"seconds": seconds}


def report(peer: str, file: Path, result: dict) -> None:
    print(json.dumps({"peer": peer, "workload": file.stem} | result), flush=True)


def start_after(file: Path, args: argparse.Namespace) -> None:
    """Only a new process is sure to stop a peer's own threads."""
    report(args.peer, file, {"seconds": args.patience, "stopped": True})
    os.execv(sys.executable, [sys.executable, *sys.argv, "--skip", str(args.files.index(file) + 1)])


def changed_by_the_batch(run: Run, rows: list[dict]) -> dict:
    changed = sum(run([row]) != [text] for row, text in zip(rows, run(rows), strict=True))
    return {"rows": len(rows), "changed": changed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--batch", type=int, action="append", dest="batches")
    parser.add_argument("--gguf")
    parser.add_argument("--exported")
    parser.add_argument("--flag", action="append", default=[], help="passed on to llama-server")
    parser.add_argument("--eager", action="store_true", help="vLLM without torch.compile")
    parser.add_argument("--precision", default="bf16", help="isobatch's")
    parser.add_argument("--patience", type=int)
    parser.add_argument("--skip", type=int, default=0, help="so many of the files")
    parser.add_argument("--alone", type=int)
    parser.add_argument("--texts", type=Path)
    args = parser.parse_args()
    if args.gguf and args.patience:
        parser.error("--patience would leave llama-server running")
    batches = args.batches or [None]
    sizes = dict(zip(args.files, batches * len(args.files) if len(batches) == 1 else batches, strict=True))
    jobs = {f: [json.loads(line)["body"] for line in f.read_text().splitlines()] for f in args.files}
    for batch, files in groupby(args.files[args.skip :], sizes.get):
        args.batch = batch
        with PEERS[args.peer](jobs[args.files[0]][0]["model"], args) as run:
            run([{"prompt": f"{i} is a number, and the next one is", "max_tokens": 4} for i in range(4)])
            for file in files:
                if args.alone:
                    result = changed_by_the_batch(run, jobs[file][: args.alone])
                else:
                    kept = args.texts and args.texts / f"{file.stem}.json"
                    result = timed(run, jobs[file], args.patience, partial(start_after, file, args), kept)
                report(args.peer, file, result)


if __name__ == "__main__":
    main()
