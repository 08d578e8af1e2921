"""Joining frames of sound."""

from torch import Tensor
from torch.nn import functional


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """From [..., frames, size] to [..., samples]."""
    parts = functional.pad(frames, (0, -frames.shape[-1] % hop)).split(hop, -1)
    last = len(parts) - 1
    return sum(functional.pad(part.flatten(-2), (n * hop, (last - n) * hop)) for n, part in enumerate(parts))
