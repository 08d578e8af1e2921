"""`isobatch audio train stream`: the autoencoder, then a flow on its latents."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from isobatch.audio.checkpoints import load
from isobatch.audio.files import read_sounds, sounds_in
from isobatch.audio.stream import autoencoder, flow
from isobatch.audio.stream.autoencoder import HOP, RATE, Autoencoder
from isobatch.audio.stream.flow import SmallFlow
from isobatch.audio.stream.loading import AUTOENCODER, FLOW
from isobatch.audio.training import Budget, digest_of, generator_for, prepare_folder, train
from isobatch.errors import SetupError, valid_text

log = logging.getLogger(__name__)

AUTOENCODER_SHARE, LEARNING_RATE = 0.4, 2e-3
# Rows and frames in a batch.
AUTOENCODER_BATCH, FLOW_BATCH = (24, 16), (12, 96)
# Of a recording's loudest frame, in power. A crop never starts in a pause.
HEARD = 1e-3
# The autoencoder hears up to so many recordings at once, at levels within so many dB of their own.
LAYERS, SPREAD_DB = 3, 9
ENCODING_FRAMES, TESTS = 10_000, 20


class Recordings:
    def __init__(self, path: Path) -> None:
        self.sounds, self._starts, names = list[Tensor](), list[Tensor](), list[str]()
        for each, sound in read_sounds(sounds_in(path) if path.is_dir() else [path], RATE, 1):
            whole = torch.nn.functional.pad(torch.from_numpy(sound[0]), (0, -sound.shape[1] % HOP))
            powers = whole.view(-1, HOP).square().mean(1)
            self.sounds.append(whole)
            self._starts.append((powers >= HEARD * powers.max()).nonzero()[:, 0])
            names.append(
                valid_text(each.relative_to(path).parts[0] if each.parent != path != each else each.stem)
            )
        if not names:
            raise SetupError(f"All the sound in {path} is silent.")
        self.prompts = sorted(set(names))
        self.conditions = torch.tensor([1 + self.prompts.index(name) for name in names])

    def places(self, count: int, generator: torch.Generator) -> list[tuple[int, int]]:
        """A recording and a frame."""
        draws = torch.randint(2**40, (count, 2), generator=generator).tolist()
        own = [(which % len(self.sounds), frame) for which, frame in draws]
        return [(which, int(self._starts[which][frame % len(self._starts[which])])) for which, frame in own]


def learn(path: Path, output: Path, budget: Budget, overwrite: bool) -> dict[str, object]:
    recordings = Recordings(path)
    prepare_folder(output, [AUTOENCODER, FLOW], overwrite)
    data = digest_of(recordings.sounds)

    def codec_loss(codec: Autoencoder, generator: torch.Generator) -> Tensor:
        rows, frames = AUTOENCODER_BATCH
        places = recordings.places(rows * LAYERS, generator)
        crops = torch.stack(
            [_looped(recordings.sounds[which].view(-1, HOP), at, frames) for which, at in places]
        )
        levels, present = torch.rand(2, rows, LAYERS, 1, generator=generator)
        present[:, 0] = 1
        gains = 10 ** (SPREAD_DB * (2 * levels - 1) / 20) * (present > 0.5)
        return codec.loss((crops.view(rows, LAYERS, -1) * gains).sum(1), generator)

    def flow_loss(model: SmallFlow, generator: torch.Generator) -> Tensor:
        rows, frames = FLOW_BATCH
        places = recordings.places(rows, generator)
        crops = torch.stack([_looped(latents[which].T, at, frames).T for which, at in places])
        return model.loss(crops, recordings.conditions[[which for which, _ in places]], generator)

    first, second = budget.part(AUTOENCODER_SHARE), budget.part(1 - AUTOENCODER_SHARE)
    if (output / FLOW).exists():
        # The flow has learnt these latents, so only it may train further.
        codec = load(output / AUTOENCODER, Autoencoder)[0].requires_grad_(False)
    else:
        codec = train(
            output / AUTOENCODER,
            lambda: Autoencoder(autoencoder.Shape()),
            codec_loss,
            data,
            first,
            LEARNING_RATE,
        )
    latents = [
        torch.cat([codec.encode(part[None]) for part in sound.split(ENCODING_FRAMES * HOP)], 1)
        for sound in recordings.sounds
    ]
    shape = flow.Shape(recordings.prompts)
    model = train(output / FLOW, lambda: SmallFlow(shape), flow_loss, data, second, LEARNING_RATE)
    return {
        "prompts": recordings.prompts,
        "autoencoder_loss": sum(float(codec_loss(codec, generator_for(n))) for n in range(TESTS)) / TESTS,
        "flow_loss": sum(float(flow_loss(model, generator_for(n))) for n in range(TESTS)) / TESTS,
    }


def _looped(frames: Tensor, start: int, count: int) -> Tensor:
    """A crop runs on from a recording's end to its start, so a short one does not teach silence."""
    return frames[torch.arange(start, start + count) % len(frames)]
