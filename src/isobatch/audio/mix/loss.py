"""How far apart two mixes sound: A-weighted mel spectra at three sizes, of left, right, mid and side."""

import torch
from torch import Tensor

SIZES, BANDS = (512, 1024, 4096), 96
# Of left, right, mid and side.
WEIGHTS = torch.tensor([0.25, 0.25, 0.25, 0.25])
# Beside a mix at an RMS of 0.1. Below it differences do not count, so a silent side cannot rule the loss.
FLOOR = 1e-3


class Loss:
    def __init__(self, rate: int) -> None:
        self._windows = [torch.hann_window(size) for size in SIZES]
        self._filters = [_mel_filters(size, rate) for size in SIZES]

    def spectra(self, mix: Tensor) -> list[Tensor]:
        """From [excerpts, 2, samples] to [excerpts, 4, bands, frames] at each size."""
        found = []
        for size, window, filters in zip(SIZES, self._windows, self._filters, strict=True):
            both = torch.stft(
                mix.flatten(0, 1), size, size // 4, window=window, pad_mode="constant", return_complex=True
            )
            left, right = both.unflatten(0, (-1, 2)).unbind(1)
            four = torch.stack([left, right, left + right, left - right], 1)
            found.append(filters @ (four.real.square() + four.imag.square() + 1e-12).sqrt() + FLOOR)
        return found

    def __call__(self, mix: Tensor, target: list[Tensor]) -> Tensor:
        """`target` is `spectra` of the other mix."""
        total = torch.zeros(())
        for ours, theirs in zip(self.spectra(mix), target, strict=True):
            sizes = torch.linalg.vector_norm(theirs, dim=(0, 2, 3))
            relative = torch.linalg.vector_norm(ours - theirs, dim=(0, 2, 3)) / sizes.clamp(
                0.03 * sizes.max()
            )
            total = total + WEIGHTS @ (relative + (ours / theirs).log().abs().mean((0, 2, 3)))
        return total / len(SIZES)


def _mel_filters(size: int, rate: int) -> Tensor:
    """Triangles of unit area, at least a bin wide, with the A curve of IEC 61672."""
    hertz = torch.linspace(0, rate / 2, size // 2 + 1, dtype=torch.float64)
    edges = 700 * (torch.linspace(0, 1, BANDS + 2, dtype=torch.float64) * (1 + hertz[-1] / 700).log()).expm1()
    widths = ((edges[2:] - edges[:-2]) / 2).clamp(rate / size)[:, None]
    triangles = (1 - (hertz - edges[1:-1, None]).abs() / widths).clamp(0)
    squares = hertz.square()
    poles = (squares + 20.6**2) * ((squares + 107.7**2) * (squares + 737.9**2)).sqrt() * (squares + 12194**2)
    return (triangles / triangles.sum(1, keepdim=True) * 1.259 * 12194**2 * squares.square() / poles).float()
