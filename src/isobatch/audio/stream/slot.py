"""One request on its way from noise to a result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from isobatch.audio.training import generator_for

SHIFT, NO_STRENGTH = 3, 1e-6
CONTROLS = ("velocity", "noise", "pull", "target", "blend")

Controls = Mapping[str, float | Tensor]
"""Each of CONTROLS may be a number or a curve, [frames], but `target` is a latent."""


@dataclass(frozen=True, eq=False)
class Request:
    seed: int = 0
    strength: float = 1
    """How much of the source is replaced by noise."""
    source: Tensor | None = None
    condition: Any = None
    controls: Controls = field(default_factory=dict)


def schedule(steps: int, strength: float) -> list[float]:
    if strength <= NO_STRENGTH:
        return [0.0] * (steps + 1)
    start = steps / math.floor(steps / min(strength, 1))
    evenly = (start * left / steps for left in range(steps, -1, -1))
    return [SHIFT * u / (1 + (SHIFT - 1) * u) for u in evenly]


class Slot:
    def __init__(self, request: Request, steps: int, shape: tuple[int, int]) -> None:
        self.request, self.times, self.step = request, schedule(steps, request.strength), 0
        self._shape, source = shape, request.source
        noise = self._noise("start")
        self.x = noise if source is None else self.t * noise + (1 - self.t) * source
        self._clean = self.x if source is None else source

    @property
    def t(self) -> float:
        return self.times[self.step]

    @property
    def finished(self) -> bool:
        return self.step == len(self.times) - 1

    def advance(self, velocity: Tensor, shared: Controls) -> None:
        controls, source = {**self.request.controls, **shared}, self.request.source
        velocity, after = velocity * controls.get("velocity", 1), self.times[self.step + 1]
        clean = self.x - self.t * velocity
        # With this noise, the line through the clean estimate is Euler's step.
        noise = clean + velocity
        if "pull" in controls and "target" in controls and self.step >= (len(self.times) - 1) // 2:
            clean = clean + controls["pull"] * (controls["target"] - clean)
        if (blend := controls.get("blend")) is not None:
            noise = self._noise("blend")
            clean = clean if source is None else blend * clean + (1 - blend) * source
        if "noise" in controls:
            noise = noise + controls["noise"] * self._noise("added")
        self.x, self._clean, self.step = after * noise + (1 - after) * clean, clean, self.step + 1

    def migrate(self, strength: float) -> None:
        """To the same step of another schedule. Noise that it has too much of is taken out."""
        before, self.times = self.t, schedule(len(self.times) - 1, strength)
        if self.t < before:
            noise = (self.x - (1 - before) * self._clean) / before
            self.x = self.t * noise + (1 - self.t) * self._clean

    def _noise(self, purpose: str) -> Tensor:
        """Keyed, so that neither a neighbour nor a control that came and went can move a draw."""
        return torch.randn(self._shape, generator=generator_for(self.request.seed, self.step, purpose))
