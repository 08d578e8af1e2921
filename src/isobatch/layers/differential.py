"""Differential attention (Ye et al., ICLR 2025): one map from each half of a head, and their difference."""

from typing import Any

from isobatch.kernels.interface import Array, Pages
from isobatch.layers.attention import Attention
from isobatch.layers.interface import Context


class Differential(Attention):
    """The rotary positions and the scale must be those of half a head."""

    def __init__(self, *attention: Any, second_weight: float) -> None:
        super().__init__(*attention, wide=True)  # The difference would magnify the rounding.
        self._second_weight = second_weight
        self.work = self.work._replace(per_key=2 * self.work.per_key, floats=4 * self.work.floats)

    def _attend(self, qkv: Array, x: Array, context: Context, state: Pages) -> Array:
        kernels, heads, size = self._kernels, self.heads, self._cache.head_dim
        self._rotate(qkv, context, size // 2)
        queries, rest = kernels.split(qkv, heads * size, 2 * self._cache.heads * size)
        # Each half becomes a head of its own, with zeros for the other half, so both maps share one cache.
        first, second = kernels.split(kernels.reshape(queries, size), size // 2, size // 2)
        padded = kernels.reshape(
            kernels.join(first, kernels.zeros(len(first), size), second), 2 * heads * size
        )
        both = kernels.attention(kernels.join(padded, rest), 2 * heads, state, context.batch, self._scale)
        first, second = kernels.split(kernels.reshape(both, 2 * size), size, size)
        kernels.add_scaled(first, second, -self._second_weight)
        return kernels.reshape(first, heads * size)
