"""Packing a checkpoint's weights for the CPU kernels."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from isobatch.kernels import _native
from isobatch.kernels._native import STRIP, Format, Part
from isobatch.kernels.interface import Floats, GatedWeights, Tensor, Weights
from isobatch.kernels.memory import Arena


class Fill(NamedTuple):
    matrix: _native.Matrix
    tensor: Tensor
    first_row: int
    part: Part


class Packer:
    def __init__(self, native: _native.Cpu) -> None:
        self._native = native
        self.arena = Arena()
        self._executor: Executor | None = None
        self._pending: list[Future[None]] = []

    @contextmanager
    def in_background(self, executor: Executor) -> Iterator[None]:
        """Matrices made inside are filled by `executor`, and can be used once the block ends.

        Reading the file and faulting in fresh memory cost more than packing, and both spread over threads.
        """
        self._executor = executor
        try:
            yield
            for future in self._pending:
                future.result()
        finally:
            for future in self._pending:
                future.cancel()
            self._executor, self._pending = None, []

    def matrix(self, format: Format, parts: Sequence[Weights]) -> _native.Matrix:
        fills: list[Fill] = []
        matrix = self._stacked(format, parts, fills)
        self._submit(fills)
        return matrix

    def expert_set(self, format: Format, experts: Sequence[GatedWeights]) -> _native.ExpertSet:
        fills: list[Fill] = []
        pairs = [
            (self._gated(format, gate, up, fills), self._stacked(format, [down], fills))
            for gate, up, down, _ in experts
        ]
        self._submit(fills)
        kind, slope, limit = experts[0].activation
        return _native.ExpertSet(pairs, _native.ActivationKind[kind], slope, limit)

    def _stacked(self, format: Format, parts: Sequence[Weights], fills: list[Fill]) -> _native.Matrix:
        matrix = self._empty(format, sum(part.weight.height for part in parts), parts[0].weight.width)
        first = 0
        for part in parts:
            fills.append(Fill(matrix, part.weight, first, Part.whole))
            first += part.weight.height
        if any(part.bias for part in parts):
            matrix.set_bias(stacked_bias(parts))
        return matrix

    def _gated(self, format: Format, gate: Weights, up: Weights, fills: list[Fill]) -> _native.Matrix:
        matrix = self._empty(format, gated_height(gate), gate.weight.width)
        fills += [Fill(matrix, gate.weight, 0, Part.gate), Fill(matrix, up.weight, 0, Part.up)]
        if gate.bias or up.bias:
            matrix.set_bias(gated_bias(gate, up))
        return matrix

    def _empty(self, format: Format, outputs: int, inputs: int) -> _native.Matrix:
        memory = self.arena.take(_native.matrix_bytes(format, outputs, inputs))
        return _native.Matrix(memory, format, outputs, inputs)

    def _submit(self, fills: list[Fill]) -> None:
        if self.arena.filled:
            return
        if self._executor:
            self._pending.append(self._executor.submit(self.fill, fills))
        else:
            self.fill(fills)

    def fill(self, fills: list[Fill]) -> None:
        for matrix, tensor, first, part in fills:
            for slab in tensor.slabs():
                self._native.fill(matrix, slab, _native.Source[tensor.dtype], first, part)
                first += len(slab)


def gated_height(gate: Weights) -> int:
    return 2 * STRIP * -(-gate.weight.height // STRIP)


def gated_bias(gate: Weights, up: Weights) -> Floats:
    return np.hstack([_whole_strips(_bias(gate)), _whole_strips(_bias(up))]).ravel()


def stacked_bias(parts: Sequence[Weights]) -> Floats:
    return _whole_strips(np.concatenate([_bias(part) for part in parts])).ravel()


def _bias(weights: Weights) -> Floats:
    return weights.bias.floats().ravel() if weights.bias else np.zeros(weights.weight.height, np.float32)


def _whole_strips(values: Floats) -> Floats:
    return np.pad(values, (0, -len(values) % STRIP)).reshape(-1, STRIP)
