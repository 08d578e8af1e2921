#!/usr/bin/env python3
"""Speed by depth, a moving slider, how soon each kind of control is heard, and windowed decoding."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

from isobatch.audio.stream import decode_window
from isobatch.audio.stream.interface import Model
from isobatch.audio.stream.loading import load_model
from isobatch.audio.stream.player import Loop, Player
from isobatch.audio.stream.sources import read_loop

STEPS, STRIDE = 8, 3
KINDS = {
    "per request (strength)": {"strength": 0.3},
    "migrated (strength)": {"strength": 0.3, "migrate": True},
    "shared (velocity)": {"velocity": 0.8},
    "weights (bend)": {"bend": 0.8},
}


def seconds_of(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=9))


def warm(model: Model, loop: Loop, depth: int = STEPS, **settings: object) -> Player:
    player = Player(model, loop, depth, STEPS, STRIDE)
    player.change(settings)
    player.play()
    return player


def speeds(model: Model, loop: Loop) -> None:
    for depth in (1, 4, 8):
        player = warm(model, loop, depth)
        tick = seconds_of(player.play)
        rates = f"{depth / STEPS / tick:.1f} results/s, {player.tick_seconds / tick:.1f}x real time"
        print(f"{loop.frames} frames, depth {depth}: {1000 * tick:.1f} ms a tick, {rates}")


def slider(model: Model, loop: Loop) -> None:
    for resets in (False, True):
        player = warm(model, loop)
        before = player.results
        for tick in range(60):
            player.change({"strength": 0.3 + tick / 100})
            if resets:  # One schedule for all: a change discards whatever is unfinished.
                player.ring._slots = [slot for slot in player.ring._slots if slot.finished]
            player.play()
        print(f"{'One global schedule' if resets else 'A schedule a slot'}: {player.results - before} of 60")


def responses(model: Model, loop: Loop) -> None:
    for kind, changes in KINDS.items():
        player, final, gaps = warm(model, loop), warm(model, loop, **changes).latent, []
        first = player.latent
        player.change(changes)
        for _ in range(2 * STEPS):
            player.play()
            gaps.append(
                [float((player.latent - end).norm() / (final - first).norm()) for end in (first, final)]
            )
        onset = next(tick for tick, gap in enumerate(gaps) if gap[0] > 1e-3)
        converged = 1 + max(tick for tick, gap in enumerate(gaps) if gap[1] > 1e-3)
        print(f"{kind}: onset after {onset} ticks, converged after {converged}")


def windows(model: Model, loop: Loop) -> None:
    codec, margin, latent = model.codec, warm(model, Loop(1)).margin, loop.source
    whole, frames = codec.decode(latent), 3 * codec.rate // codec.hop
    errors = [
        (
            decode_window(codec, latent, start, frames, margin)
            - whole[:, start * codec.hop :][:, : frames * codec.hop]
        )
        for start in range(0, loop.frames - frames + 1, frames)
    ]
    full = seconds_of(lambda: codec.decode(latent))
    part = seconds_of(lambda: decode_window(codec, latent, loop.frames // 2, frames, margin))
    print(f"Margin {margin}. Whole {1000 * full:.0f} ms, 3 s window {1000 * part:.1f} ms: {full / part:.1f}x")
    print(
        f"Largest difference {torch.stack(errors).abs().max():.1e}, beside a peak of {whole.abs().max():.2f}"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path, help="At least a minute of sound.")
    given = parser.parse_args()
    model = load_model(given.model)
    short, long = (read_loop(model.codec, seconds, 0, given.source, None) for seconds in (10, 60))
    for measure, loop in (
        (speeds, short),
        (speeds, long),
        (slider, short),
        (responses, short),
        (windows, long),
    ):
        measure(model, loop)


if __name__ == "__main__":
    main()
