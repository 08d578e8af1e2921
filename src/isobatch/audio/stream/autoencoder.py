"""A small autoencoder of magnitude spectra, which learns in minutes. Griffin-Lim finds the phases."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from isobatch.audio.checkpoints import Network
from isobatch.audio.frames import overlap_add

RATE, HOP, WIDTH = 24_000, 960, 64
# Spectra in a frame, each of HOP samples.
SPECTRA = 4
BINS, STEP = HOP // 2 + 1, HOP // SPECTRA
EDGE = (HOP - STEP) // 2
# Magnitudes are raised to this, which is nearer to loudness.
POWER = 0.4
ROUNDS, MOMENTUM = 8, 0.9
# A bin far below this has no phase to speak of, and would make rounding errors large.
FAINT = 1e-2
# Of a latent in training, which has unit variance. The decoder must forgive the flow as much.
JITTER = 0.15


class Shape(msgspec.Struct, frozen=True):
    hidden: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 256


class Residual(nn.Sequential):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.GELU(), nn.Conv1d(width, width, 3, padding=1), nn.GELU(), nn.Conv1d(width, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Autoencoder(Network):
    KIND, SHAPE = "autoencoder", Shape
    rate, channels, hop, width = RATE, 1, HOP, WIDTH

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        hidden = shape.hidden
        self.encoder = nn.Sequential(
            nn.Conv1d(SPECTRA * BINS, hidden, 1),
            Residual(hidden),
            nn.Conv1d(hidden, WIDTH, 1),
            nn.BatchNorm1d(WIDTH, affine=False, momentum=0.02),
        )
        self.decoder = nn.Sequential(
            nn.Conv1d(WIDTH, hidden, 1),
            Residual(hidden),
            Residual(hidden),
            nn.Conv1d(hidden, SPECTRA * BINS, 1),
        )
        # The first phases are a random function of the latent. Fixed ones would buzz at the rate of frames,
        # and ones that depend on the place would differ from one window to the next.
        self.register_buffer("scramble", torch.randn(SPECTRA * BINS, WIDTH))

    def loss(self, sounds: Tensor, generator: torch.Generator) -> Tensor:
        """`sounds` are [rows, samples]."""
        latents = self.encoder(features := _features_of(sounds))
        decoded = self.decoder(latents + JITTER * torch.randn(latents.shape, generator=generator))
        return (decoded - features).square().mean() / features.square().mean()

    def encode(self, sound: Tensor) -> Tensor:
        return self.encoder(_features_of(sound))[0]

    def decode(self, latent: Tensor) -> Tensor:
        features = self.decoder(latent[None])[0].T.reshape(-1, BINS)
        magnitudes = features.clamp(0, HOP**POWER) ** (1 / POWER)
        spectra, before = torch.polar(magnitudes, (latent.T @ self.scramble.T).reshape(-1, BINS)), 0
        for _ in range(ROUNDS):
            consistent = _spectra_of(_sound_of(spectra))
            ahead, before = consistent + MOMENTUM * (consistent - before), consistent
            spectra = ahead * (magnitudes * (ahead.real.square() + ahead.imag.square() + FAINT**2).rsqrt())
        return _sound_of(spectra)[None]


def _features_of(sounds: Tensor) -> Tensor:
    """[rows, SPECTRA * BINS, frames]."""
    return (_spectra_of(sounds).abs() ** POWER).reshape(len(sounds), -1, SPECTRA * BINS).mT


def _spectra_of(sound: Tensor) -> Tensor:
    return torch.fft.rfft(
        nn.functional.pad(sound, (EDGE, EDGE)).unfold(-1, HOP, STEP) * torch.hann_window(HOP)
    )


def _sound_of(spectra: Tensor) -> Tensor:
    window = torch.hann_window(HOP)
    return overlap_add(torch.fft.irfft(spectra) * (window * STEP / window.square().sum()), STEP)[EDGE:-EDGE]
