"""The loop that a player works on, from users' files."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from isobatch.audio.files import is_silent, read_sound
from isobatch.audio.stream.interface import Codec
from isobatch.audio.stream.player import Loop
from isobatch.errors import SetupError

log = logging.getLogger(__name__)


def read_loop(codec: Codec, seconds: float, start: float, source: Path | None, target: Path | None) -> Loop:
    """A short source shortens the loop, and a short target is repeated."""
    frames = max(round(seconds * codec.rate / codec.hop), 1)
    own = None if source is None else _latent_of(source, codec, start, frames)
    frames = frames if own is None else own.shape[1]
    other = None if target is None else _latent_of(target, codec, start, frames)
    return Loop(frames, own, None if other is None else other[:, torch.arange(frames) % other.shape[1]])


@torch.no_grad()
def _latent_of(path: Path, codec: Codec, start: float, frames: int) -> Tensor:
    whole = read_sound(path, codec.rate, codec.channels)
    sound, length = whole[:, round(start * codec.rate) :], whole.shape[1] / codec.rate
    if not (frames := min(frames, sound.shape[1] // codec.hop)):
        raise SetupError(f"{path} lasts {length:.2f} s, which leaves nothing to loop from {start:g} s on.")
    sound, end = sound[:, : frames * codec.hop], start + frames * codec.hop / codec.rate
    if is_silent(sound):
        raise SetupError(f"{path} is silent from {start:g} s to {end:g} s. Choose another --start.")
    if end - start < length - 1:
        log.info("Using %g s to %g s of %s. --start and --loop choose the part.", start, end, path)
    return codec.encode(torch.from_numpy(sound))
