"""Decoding only the frames that are about to be heard."""

import torch
from torch import Tensor

from isobatch.audio.stream.interface import Codec
from isobatch.errors import SetupError

# Frames on each side of the probe. A wide one is slow, and seldom needed.
REACHES = (16, 64, 256)


@torch.no_grad()
def margin_of(codec: Codec) -> int:
    """The decoder's receptive field, in frames on either side.

    A frame that is not a number spoils exactly the samples that depend on it, however small the weights.
    """
    for reach in REACHES:
        latent = torch.zeros(codec.width, 2 * reach + 1)
        latent[:, reach] = torch.nan
        if (sound := codec.decode(latent)).shape[1] != latent.shape[1] * codec.hop:
            raise SetupError(f"The decoder does not give {codec.hop} samples for each frame.")
        if not len(spoilt := sound.isnan().any(0).nonzero()[:, 0] // codec.hop):
            raise SetupError("The decoder hides values that are not numbers, so its margin cannot be found.")
        if (margin := int((spoilt - reach).abs().max())) < reach:
            return margin
    raise SetupError("The decoder has no finite margin. It may attend or normalise over time.")


@torch.no_grad()
def decode_window(
    codec: Codec, latent: Tensor, start: int, frames: int, margin: int, looped: bool = False
) -> Tensor:
    """Those frames of the whole sound. If it is `looped`, its end runs on into its start."""
    length, span = latent.shape[1], frames + 2 * margin
    if looped:
        first, part = start - margin, latent[:, torch.arange(start - margin, start - margin + span) % length]
    elif 0 <= start <= start + frames <= length:
        first = max(min(start - margin, length - span), 0)
        part = latent[:, first : first + span]
    else:
        raise SetupError(f"Frames {start} to {start + frames} are not within a latent of {length}.")
    return codec.decode(part)[:, (start - first) * codec.hop :][:, : frames * codec.hop]
