"""Mixers with a fixed state: Mamba-2 (Dao and Gu, 2024) and the gated delta rule (Yang et al., 2025)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isobatch.errors import SetupError
from isobatch.kernels.interface import Array, Floats, Kernels, Recurrence, Weights
from isobatch.layers.interface import Context, Footprint, LayerWork
from isobatch.layers.norm import HeadNorm
from isobatch.step import Capacity

MAX_TAPS = 16
UNIT_LENGTH_EPS = 1e-6


class RecurrentWeights(NamedTuple):
    """`inputs`, `taps`, `steps` and `constants` are laid out as `Kernels.convolve` and `recur` take them."""

    gate: Weights
    inputs: Weights
    steps: Weights
    taps: Floats
    constants: Floats
    norm: HeadNorm
    output: Weights


@dataclass(frozen=True)
class SlotState:
    kernels: Kernels
    floats: tuple[int, ...]

    @property
    def footprint(self) -> Footprint:
        return Footprint(slot_bytes=4 * sum(self.floats))

    def allocate(self, capacity: Capacity) -> list[Array]:
        return [self.kernels.slots(capacity.slots, floats) for floats in self.floats]


class Recurrent:
    def __init__(self, kernels: Kernels, weights: RecurrentWeights, shape: Recurrence) -> None:
        gate, inputs, steps, taps, constants, self._norm, output = weights
        if len(taps) - 1 > MAX_TAPS:
            raise SetupError(f"The convolution has {len(taps) - 1} taps, but may have at most {MAX_TAPS}.")
        self._kernels, self._shape = kernels, shape
        self._gate, self._inputs, self._output = map(kernels.matrix, (gate, inputs, output))
        # A rounding in the decay compounds over the tokens, and its product is tiny.
        self._steps = kernels.matrix(steps, exact=True)
        self._taps, self._constants = kernels.vector(taps), kernels.vector(constants)
        self._unit_length = _unit_length(kernels, shape) if shape.corrects else None
        self.state = SlotState(kernels, ((len(taps) - 2) * inputs.weight.height, kernels.state_floats(shape)))
        self.work = LayerWork.of(
            gate, inputs, steps, output, floats=2 * (inputs.weight.height + gate.weight.height)
        )

    def __call__(self, x: Array, context: Context, state: list[Array]) -> Array:
        kernels, (history, memory) = self._kernels, state
        inputs = kernels.convolve(kernels.linear(x, self._inputs), self._taps, history, context.runs)
        if self._unit_length:
            self._unit_length(inputs)
        mixed = kernels.recur(
            inputs, kernels.linear(x, self._steps), self._constants, self._shape, memory, context.runs
        )
        if self._shape.corrects:
            self._norm(mixed)
        kernels.gate(mixed, kernels.linear(x, self._gate), "silu")
        if not self._shape.corrects:
            self._norm(mixed)
        return kernels.linear(mixed, self._output)


def _unit_length(kernels: Kernels, shape: Recurrence) -> HeadNorm:
    """For the delta rule's keys and queries. The queries also take attention's usual scale."""
    size = shape.key_dim
    scales = np.array([1 / math.sqrt(size), 1 / size], np.float32).repeat(shape.key_heads * size)
    return HeadNorm(kernels, scales.reshape(-1, size), UNIT_LENGTH_EPS / size, shape.heads * shape.value_dim)
