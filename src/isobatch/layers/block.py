"""Residual layers. Each half returns the residual stream, and may have changed it in place."""

from dataclasses import dataclass
from typing import Any

from isobatch.kernels.interface import Array, Kernels
from isobatch.layers.interface import Context, FeedForward, Mixer
from isobatch.layers.norm import LayerNorm, RmsNorm


@dataclass(frozen=True)
class Block:
    """Normalises before each half. A runner may batch each half in its own way."""

    kernels: Kernels
    mixer_norm: RmsNorm
    mixer: Mixer
    feed_norm: RmsNorm
    feed_forward: FeedForward
    residual_scale: float = 1.0

    def mix(self, x: Array, context: Context, state: Any) -> Array:
        self.kernels.add_scaled(x, self.mixer(self.mixer_norm(x), context, state), self.residual_scale)
        return x

    def feed(self, x: Array, chosen: list[Array]) -> Array:
        self.kernels.add_scaled(x, self.feed_forward(self.feed_norm(x), chosen), self.residual_scale)
        return x


@dataclass(frozen=True)
class PostNormBlock:
    """Normalises after each half, as BERT does."""

    kernels: Kernels
    mixer: Mixer
    mixer_norm: LayerNorm
    feed_forward: FeedForward
    feed_norm: LayerNorm

    def mix(self, x: Array, context: Context, state: Any) -> Array:
        self.kernels.add_scaled(x, self.mixer(x, context, state), 1.0)
        return self.mixer_norm(x)

    def feed(self, x: Array, chosen: list[Array]) -> Array:
        self.kernels.add_scaled(x, self.feed_forward(x, chosen), 1.0)
        return self.feed_norm(x)
