#!/usr/bin/env python3
"""Plant a sparse graph on four stems of a song, search for it, and time batched rendering."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from isobatch.audio.files import write_sound
from isobatch.audio.mix.console import Console, Node
from isobatch.audio.mix.processors import EQUALISER_BINS, KINDS
from isobatch.audio.mix.song import LEVEL, read_stems

RATE = 16000
STEMS = ["bgvox-main.m4a", "garage-beat.m4a", "minilogue-synth.m4a", "vox-lead.m4a"]


def planted() -> Console:
    def node(kind: str, chain: int, wet: float, **given: object) -> Node:
        made = Node.fresh(kind, chain, torch.Generator().manual_seed(1))
        for name, value in given.items():
            made.parameters[name] += torch.as_tensor(value)
        made.logit = torch.tensor(wet).logit()
        return made

    nodes = [
        node("gain", 0, 1.0, log_gain=[-0.9, 0.2]),
        node("equaliser", 1, 1.0, log_magnitude=torch.linspace(-1, 1.2, EQUALISER_BINS)),
        node("imager", 2, 1.0, log_side_gain=[1.0]),
        node("reverb", 3, 0.6),
    ]
    return Console(RATE, [0] * len(STEMS), nodes)


def rendering(stems: torch.Tensor, tracks: int) -> None:
    generator, excerpt = (
        torch.Generator(),
        stems[:, :, : round(3.8 * RATE)].repeat(tracks // len(stems), 1, 1),
    )
    nodes = [Node.fresh(kind, chain, generator) for chain in range(tracks + 1) for kind in KINDS]
    for tensor in (tensor for node in nodes for tensor in node.tensors):
        tensor.requires_grad_()
    console, times = Console(RATE, [0] * tracks, nodes), {True: [], False: []}
    for batched in (True, False) * 5:
        start = time.perf_counter()
        console.render(excerpt, batched).square().sum().backward()
        times[batched].append(time.perf_counter() - start)
    together, apart = min(times[True]), min(times[False])
    print(f"{tracks} tracks, forward and backward: {together:.3f} s batched, {apart:.3f} s one by one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("song", type=Path, help="the folder of Caesium's stems")
    args, options = parser.parse_known_args()
    stems = read_stems(args.song, STEMS, RATE).sound
    stems = stems * LEVEL / 2 / stems.square().mean((1, 2), keepdim=True).sqrt()
    with tempfile.TemporaryDirectory() as folder:
        for name, stem in zip(STEMS, stems, strict=True):
            write_sound(Path(folder, name).with_suffix(".wav"), stem.numpy(), RATE)
        write_sound(target := Path(folder, "target.wav"), planted().render(stems).numpy(), RATE)
        command = ["isobatch", "audio", "mix", folder, target, "-o", Path(folder, "out"), "--json", *options]
        print(json.loads(subprocess.check_output(command)))
    for tracks in (4, 16):
        rendering(stems, tracks)


if __name__ == "__main__":
    main()
