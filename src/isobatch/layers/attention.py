"""Attention with grouped queries over a paged cache."""

from dataclasses import dataclass

from isobatch.errors import SetupError
from isobatch.kernels.interface import Array, Kernels, Pages, Weights
from isobatch.layers.interface import Context, Work
from isobatch.layers.rotary import Rotary


@dataclass(frozen=True)
class KvState:
    """Keys and values of every token so far."""

    kernels: Kernels
    heads: int
    head_dim: int

    @property
    def page_bytes(self) -> int:
        return self.kernels.page_bytes(self.heads, self.head_dim)

    def allocate(self, pages: int) -> Pages:
        return self.kernels.pages(pages, self.heads, self.head_dim)


class Attention:
    def __init__(
        self,
        kernels: Kernels,
        qkv: list[Weights],
        output: Weights,
        head_dim: int,
        rotary: Rotary | None,
        scale: float,
    ) -> None:
        if head_dim % 2 or head_dim > kernels.max_head_dim:
            raise SetupError(f"head_dim is {head_dim}, but must be even and at most {kernels.max_head_dim}.")
        queries, keys, values = (part.weight.height for part in qkv)
        self._kernels = kernels
        self._qkv = kernels.matrix(*qkv)
        self._output = kernels.matrix(output)
        self._heads = queries // head_dim
        self._rotary = rotary
        self._scale = scale
        self.state = KvState(kernels, keys // head_dim, head_dim)
        channels = 2 * queries + keys + values
        weights = channels * output.weight.height
        self.work = Work(weights, weights, per_key=2 * queries, floats=channels)

    def __call__(self, x: Array, context: Context, state: Pages) -> Array:
        qkv = self._kernels.linear(x, self._qkv)  # [rows, (heads + 2 kv_heads) * head_dim]
        if self._rotary:
            self._rotary.rotate(qkv, self._heads + self.state.heads, context)
        mixed = self._kernels.attention(qkv, self._heads, state, context.batch, self._scale)
        return self._kernels.linear(mixed, self._output)
