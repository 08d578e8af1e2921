"""A small flow model: dilated convolutions, told the time and which recording to sound like."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from isobatch.audio.checkpoints import Network
from isobatch.audio.stream.autoencoder import WIDTH
from isobatch.errors import SetupError, excerpt

DILATIONS, WAVES = (1, 2, 4, 8, 16, 1), 16
# The share of rows that learn without their prompt.
UNPROMPTED = 0.2


class Shape(msgspec.Struct, frozen=True):
    prompts: Annotated[list[str], msgspec.Meta(max_length=100_000)]
    hidden: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 160


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int, dilation: int) -> None:
        super().__init__()
        self.dilation, self.modulation = dilation, nn.Linear(hidden, 3 * hidden)
        self.mix, self.out = nn.Linear(3 * hidden, hidden), nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, told: Tensor) -> Tensor:
        """[rows, frames, hidden]. With the channels last, a convolution is one plain product."""
        (scale, shift, gate), gap = self.modulation(told).chunk(3, -1), self.dilation
        y = torch.addcmul(shift, nn.functional.layer_norm(x, x.shape[-1:]), 1 + scale)
        padded = nn.functional.pad(y, (0, 0, gap, gap))
        y = self.mix(torch.cat([padded[:, : -2 * gap], y, padded[:, 2 * gap :]], -1))
        return torch.addcmul(x, gate, self.out(nn.functional.gelu(y)))


class SmallFlow(Network):
    KIND, SHAPE = "flow", Shape

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.choices: list[str] | None = ["", *shape.prompts]
        self.time = nn.Sequential(
            nn.Linear(2 * WAVES, shape.hidden), nn.SiLU(), nn.Linear(*[shape.hidden] * 2)
        )
        self.prompts = nn.Parameter(0.3 * torch.randn(len(self.choices), shape.hidden))
        self.first, self.last = nn.Linear(WIDTH, shape.hidden), nn.Linear(shape.hidden, WIDTH)
        self.blocks = nn.ModuleList(Block(shape.hidden, dilation) for dilation in DILATIONS)

    def condition(self, prompt: str, frames: int) -> int:
        assert self.choices
        if prompt not in self.choices:
            known = excerpt(self.shape.prompts, 400)
            raise SetupError(f"The prompt {excerpt(prompt)} is not one of this model's: {known}")
        return self.choices.index(prompt)

    def forward(self, x: Tensor, t: Tensor, conditions: Sequence[int]) -> Tensor:
        angles = t[:, None] * torch.logspace(0, 1.5, WAVES)
        told = self.time(torch.cat([angles.cos(), angles.sin()], 1)) + self.prompts[torch.tensor(conditions)]
        hidden = self.first(x.mT)
        for block in self.blocks:
            hidden = block(hidden, nn.functional.silu(told)[:, None])
        return self.last(hidden).mT

    def loss(self, latents: Tensor, conditions: Tensor, generator: torch.Generator) -> Tensor:
        t, dropped = torch.rand(2, len(latents), generator=generator)
        velocity = torch.randn(latents.shape, generator=generator) - latents
        told = (conditions * (dropped > UNPROMPTED)).tolist()
        return (self(latents + t[:, None, None] * velocity, t, told) - velocity).square().mean()
