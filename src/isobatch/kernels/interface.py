"""What a device must offer. Models and layers know nothing else of it.

Every operation treats each row by itself: a row's result has the same bits whatever rows stand beside it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isobatch.step import Ints, Step

Precision = Literal["f32", "bf16", "int8"]
Floats = NDArray[np.float32]

# Opaque to callers. Each is made by a device's kernels and only ever handed back to them.
Array: TypeAlias = Any
Matrix: TypeAlias = Any
ExpertSet: TypeAlias = Any
Pages: TypeAlias = Any
Batch: TypeAlias = Any


class Tensor(Protocol):
    """Stored weights, read on demand. The last axis is a row, and the others are flattened."""

    @property
    def dtype(self) -> str: ...
    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...

    def slabs(self) -> Iterator[NDArray[np.uint8]]:
        """The raw rows, a few at a time. Each slab is valid only until the next is asked for."""

    def floats(self) -> Floats: ...


class Weights(NamedTuple):
    """One linear map: `weight` is [outputs, inputs]."""

    weight: Tensor
    bias: Tensor | None = None


class GatedWeights(NamedTuple):
    """down(silu(gate x) * up x)."""

    gate: Weights
    up: Weights
    down: Weights


class Draw(NamedTuple):
    """How to choose one row's next token. `prompt` and `generated` matter only to the penalties."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: int = 0
    choice: int = 0
    position: int = 0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    prompt: Sequence[int] = ()
    generated: Sequence[int] = ()
    bias_tokens: Sequence[int] = ()
    bias_values: Sequence[float] = ()
    allowed: bytes = b""
    """A bit for each token that may be drawn, lowest first, in whole 32-bit words. Empty allows all."""


class Kernels(Protocol):
    device: str
    isa: str
    precision: Precision
    numerics_version: int
    max_head_dim: int

    def vector(self, values: Floats) -> Array: ...

    def floats(self, x: Array) -> Floats:
        """A result, in the host's memory."""

    def ints(self, x: Array) -> Ints:
        """The same for a result of integers."""

    def matrix(self, *parts: Weights, exact: bool = False) -> Matrix:
        """Packs the parts one below another. An `exact` matrix multiplies in f32 at any precision."""

    def table(self, weights: Weights, tied: bool) -> tuple[Matrix, Matrix | None]:
        """An embedding table and, if `tied`, the same weights as a matrix. They share memory if they can."""

    def expert_set(self, experts: Sequence[GatedWeights]) -> ExpertSet: ...

    def page_bytes(self, heads: int, head_dim: int) -> int: ...

    def pages(self, count: int, heads: int, head_dim: int) -> Pages:
        """One layer's KV cache."""

    def batch(self, step: Step) -> Batch:
        """The step's page tables in the device's form, made once for all layers."""

    def embed(self, table: Matrix, tokens: Ints, scale: float) -> Array: ...

    def take(self, x: Array, rows: Ints) -> Array: ...

    def linear(self, x: Array, matrix: Matrix) -> Array: ...

    def mlp(self, x: Array, up: Matrix, down: Matrix) -> Array:
        """down(gelu(up x))."""

    def add_scaled(self, x: Array, y: Array, scale: float) -> None:
        """x += y * scale."""

    def divide(self, x: Array, divisor: float) -> None:
        """x /= divisor."""

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array: ...

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array: ...

    def mean_rows(self, x: Array, starts: Ints) -> Array:
        """The mean of each run of rows `starts[i]:starts[i + 1]`."""

    def unit_length(self, x: Array) -> Array: ...

    def rotary_frequencies(self, base: float, head_dim: int) -> Floats: ...

    def rotary_table(self, positions: Ints, frequencies: Floats) -> Array:
        """[rows, head_dim]: cosines, then sines."""

    def rotate(self, x: Array, table: Array, heads: int) -> None:
        """Rotates the first `heads` heads of each row, in place."""

    def attention(self, qkv: Array, heads: int, cache: Pages, batch: Batch, scale: float) -> Array:
        """Stores the keys and values in `cache`, applies the step's copies, and attends."""

    def route(self, logits: Array, slots: int) -> tuple[Array, Array]:
        """Each row's best experts, ties to the lower index, and the softmax over their logits."""

    def experts(self, x: Array, choices: Array | None, experts: ExpertSet) -> Array:
        """[rows, slots, width]. Without choices, every row takes the first expert: [rows, width]."""

    def combine(self, outputs: Array, weights: Array) -> Array:
        """The weighted sum over slots, in slot order."""

    def score(self, logits: Array, rows: Ints, tokens: Ints, top: int) -> tuple[Floats, Ints, Floats]:
        """Log probabilities of `tokens` (NaN if the logits are not finite), the `top` tokens, and theirs."""

    def sample(self, logits: Array, rows: Ints, draws: list[Draw]) -> Ints:
        """A token for each of `rows`, or -1 where the logits are not finite."""
