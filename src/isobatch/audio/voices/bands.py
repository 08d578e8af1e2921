"""A separator for CPUs: MulCat blocks that run across the bands of a spectrogram and along time, in turn."""

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from isobatch.audio.checkpoints import Network
from isobatch.audio.voices.loss import matched
from isobatch.audio.voices.separator import (
    RATE,
    MulCat,
    Pairs,
    Segment,
    Separator,
    Size,
    Voices,
)

# 64 ms, which resolves the harmonics of a low voice.
WINDOW, HOP = 512, 256
# Runs of bands: how many, and the bins of each. They are narrow where speech has its power.
BANDS = ((4, 16), (2, 32), (2, 64))
BIN_FEATURES = 3


class BandShape(msgspec.Struct, frozen=True):
    voices: Voices = 2
    features: Size = 64
    hidden: Size = 48
    pairs: Pairs = 3
    segment: Segment = 2 * RATE
    gated: bool = True

    @property
    def piece(self) -> int:
        """Twice what it learns from. Fewer seams gain more than the unfamiliar length costs."""
        return 2 * self.segment


class BandSeparator(Network):
    """Its masks add up to 1, so the voices add up to the mixture."""

    KIND, SHAPE = "band separator", BandShape
    shape: BandShape

    def __init__(self, shape: BandShape) -> None:
        super().__init__(shape)
        width = shape.features
        self.encoders = nn.ParameterList(
            torch.randn(bands, BIN_FEATURES * bins, width) * (BIN_FEATURES * bins) ** -0.5
            for bands, bins in BANDS
        )
        self.places = nn.Parameter(0.1 * torch.randn(sum(bands for bands, _ in BANDS), 1, width))
        self.blocks = nn.ModuleList(
            MulCat(width, shape.hidden, shape.gated, nn.LayerNorm(width, elementwise_affine=False))
            for _ in range(2 * shape.pairs)
        )
        for block in self.blocks:
            block.open_gate()
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU())
        self.decoders = nn.ParameterList(
            torch.randn(shape.voices, bands, 2 * width, 2 * bins) * 0.1 * width**-0.5 for bands, bins in BANDS
        )

    def matrices(self) -> list[Tensor]:
        return [each for each in self.blocks.parameters() if each.ndim == 2]

    def forward(self, mixtures: Tensor, every_stage: bool = False) -> Tensor:
        """From [rows, samples] to [stages, rows, voices, samples]."""
        (rows, samples), window = mixtures.shape, torch.hann_window(WINDOW).sqrt()
        # Every sample lies in two frames, or the inverse would divide by the window's tail.
        padded = functional.pad(mixtures, (0, -samples % HOP))
        spectra = torch.stft(padded, WINDOW, HOP, None, window, pad_mode="constant", return_complex=True)
        level = (WINDOW * mixtures.square().mean(-1) + 1e-16).sqrt()[:, None, None]
        x, stages = self._encoded(spectra / level), []
        for number, block in enumerate(self.blocks, 1):
            # [bands, rows, frames, features] and [frames, rows, bands, features] in turn.
            x = block(x.flatten(1, 2)).unflatten(1, (rows, -1)).transpose(0, 2)
            if number == len(self.blocks) or (every_stage and number % 2 == 0):
                voices = (self._masks(x) * spectra[:, None]).flatten(0, 1)
                stages.append(torch.istft(voices, WINDOW, HOP, None, window)[:, :samples])
        return torch.stack(stages).unflatten(1, (rows, -1))

    def voices_of(self, mixtures: Tensor) -> Tensor:
        """The mean of two passes, whose frames lie half a hop apart and so err differently."""
        first, second = (self(functional.pad(mixtures, (lead, 0)))[-1, ..., lead:] for lead in (0, HOP // 2))
        return (first + matched(second, first)) / 2

    def _encoded(self, spectra: Tensor) -> Tensor:
        """A bin's log magnitude, and its group delay, which says where in the frame its sound lies."""
        (rows, _, frames), bins = spectra.shape, spectra[:, :-1]
        sizes = bins.abs() + 1e-5
        delays = (spectra[:, 1:] * bins.conj()).sgn() * sizes**0.3
        features = torch.stack([(sizes + 0.01).log() / 2 + 1, delays.real, delays.imag])
        runs = features.permute(2, 0, 1, 3).split([bands * width for bands, width in BANDS])
        encoded = [
            run.reshape(len(encoder), -1, rows * frames).mT @ encoder
            for run, encoder in zip(runs, self.encoders, strict=True)
        ]
        return (torch.cat(encoded) + self.places).unflatten(1, (rows, frames))

    def _masks(self, x: Tensor) -> Tensor:
        """Complex, [rows, voices, bins, frames]."""
        runs = self.head(x).split([bands for bands, _ in BANDS])
        parts = [
            torch.einsum("brtf,vbfk->rvbkt", run, decoder - decoder.mean(0)).flatten(2, 3)
            for run, decoder in zip(runs, self.decoders, strict=True)
        ]
        real, imaginary = functional.pad(torch.cat(parts, 2), (0, 0, 0, 2)).unflatten(2, (-1, 2)).unbind(3)
        return torch.complex(real + 1 / self.shape.voices, imaginary)


AnySeparator = Separator | BandSeparator
