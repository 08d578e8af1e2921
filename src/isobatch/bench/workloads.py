"""Stand-ins for the four reference workloads, in random tokens, so that a benchmark needs no data set."""

import random
from collections.abc import Iterator
from pathlib import Path

import msgspec

from isobatch.protocol.bodies import COMPLETIONS_URL


def workloads_of(rng: random.Random, vocab: int, scale: float) -> dict[str, list[tuple[list[int], int]]]:
    """Each row is a prompt and the length of its answer."""

    def text(low: int, high: int) -> list[int]:
        return [rng.randrange(vocab) for _ in range(rng.randint(low, high))]

    def times(count: int) -> range:
        return range(max(1, round(count * scale)))

    def shared(
        prefixes: range, size: tuple[int, int], rows: range, answer: int
    ) -> Iterator[tuple[list[int], int]]:
        for prefix in [text(*size) for _ in prefixes]:
            yield from ((prefix + text(10, 45), answer) for _ in rows)

    return {
        "generate": [(text(35, 100), rng.randint(20, 150)) for _ in times(96)],
        "read": [(text(50, 270), 1) for _ in times(96)],
        "docqa": list(shared(times(32), (120, 320), range(4), 8)),
        "classify": list(shared(range(1), (640, 640), times(256), 1)),
    }


def write_workloads(folder: Path, vocab: int, scale: float) -> list[Path]:
    rng, paths = random.Random(0), []
    for name, rows in workloads_of(rng, vocab, scale).items():
        rng.shuffle(rows)
        paths.append(folder / f"{name}.jsonl")
        with paths[-1].open("wb") as file:
            for i, (prompt, answer) in enumerate(rows):
                body = {"prompt": prompt, "max_tokens": answer, "temperature": 0, "ignore_eos": True}
                file.write(
                    msgspec.json.encode({"custom_id": str(i), "url": COMPLETIONS_URL, "body": body}) + b"\n"
                )
    return paths
