"""A pre-norm residual layer."""

from dataclasses import dataclass
from typing import Any

from isobatch.kernels.interface import Array, Kernels
from isobatch.layers.interface import Context, FeedForward, Mixer
from isobatch.layers.norm import RmsNorm


@dataclass(frozen=True)
class Block:
    """Its halves update the residual stream in place. A runner may batch each in its own way."""

    kernels: Kernels
    mixer_norm: RmsNorm
    mixer: Mixer
    feed_norm: RmsNorm
    feed_forward: FeedForward
    residual_scale: float = 1.0

    def mix(self, x: Array, context: Context, state: Any) -> None:
        self.kernels.add_scaled(x, self.mixer(self.mixer_norm(x), context, state), self.residual_scale)

    def feed(self, x: Array) -> None:
        self.kernels.add_scaled(x, self.feed_forward(self.feed_norm(x)), self.residual_scale)
