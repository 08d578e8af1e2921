#!/usr/bin/env python3
"""Trained separators on long mixtures, and what the gate and the identity loss are worth."""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from msgspec.structs import replace

from isobatch.audio.training import Budget, generator_for
from isobatch.audio.voices import learning, pieces
from isobatch.audio.voices.loss import improvement
from isobatch.audio.voices.models import Models
from isobatch.audio.voices.separator import RATE
from isobatch.audio.voices.speakers import Speakers, read_speakers, split

SECONDS, MIXTURES = 10, 40


def long_mixtures(folder: Path, model: Path) -> None:
    models = Models.read(model)
    testing = split(read_speakers(folder, 2), models.separators[2].shape.segment).testing
    # Some speakers have too little that is held out, so it is repeated.
    sounds = {name: sound.repeat(3) for name, sound in zip(testing.names, testing.sounds, strict=True)}
    for count in models.separators:
        targets = Speakers(sounds, SECONDS * RATE).voices(MIXTURES, count, generator_for(count))
        counted, gains = [models.count(mixture) for mixture in targets.sum(1)], []
        for likeness in (pieces.LIKENESS, 0):
            with patch.object(pieces, "LIKENESS", likeness):
                started = time.monotonic()
                found = torch.stack([models.separate(mixture, count) for mixture in targets.sum(1)])
                speed = SECONDS * MIXTURES / (time.monotonic() - started)
                gains.append(improvement(found, targets))
        print(f"{count} voices: {gains[0]:+.1f} dB, {gains[1]:+.1f} dB by overlap alone, {speed:.0f}x")
        print("  counted as", {each: counted.count(each) for each in models.separators})


def ablations(folder: Path, unseen: Path, steps: int) -> None:
    (shape, rate), weight = learning.SIZES["small"], learning.IDENTITY_WEIGHT
    for name, gated, identity in (
        ("MulCat", True, weight),
        ("One LSTM", False, weight),
        ("No identity", True, 0),
    ):
        with tempfile.TemporaryDirectory() as output, patch.object(learning, "IDENTITY_WEIGHT", identity):
            own, budget = replace(shape, gated=gated), Budget(0, steps)
            tests = learning.learn(folder, Path(output), own, rate, budget, unseen, False)
        for test, scores in tests.items():
            gains = f"{scores.si_snr_improvement[2]:+.1f} dB, ideal mask {scores.ideal_mask[2]:+.1f} dB"
            print(f"{name}, {test}: {gains}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speakers", type=Path)
    parser.add_argument("--model", type=Path, help="Trained on those speakers, for the long mixtures.")
    parser.add_argument("--unseen", type=Path, help="Other speakers, for the ablations.")
    parser.add_argument("--steps", type=int, default=2500)
    given = parser.parse_args()
    if given.model:
        long_mixtures(given.speakers, given.model)
    if given.unseen:
        ablations(given.speakers, given.unseen, given.steps)


if __name__ == "__main__":
    main()
