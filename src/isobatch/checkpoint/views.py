"""Stored weights in another arrangement or number format, worked out only while they are read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from isobatch.checkpoint.safetensors import SLAB_BYTES, StoredTensor
from isobatch.kernels.interface import Floats, Weights

Order = NDArray[np.int64]


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    read: Callable[[int, int], Floats]
    """Takes a first row and a count."""
    at_once: bool = False
    """Whether a few rows cost as much to read as all."""
    dtype: ClassVar[str] = "f32"

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    def rows(self, first: int, count: int) -> "View":
        return replace(self, shape=(count, self.width), read=lambda start, n: self.read(first + start, n))

    def slabs(self) -> Iterator[NDArray[np.uint8]]:
        rows = self.height if self.at_once else max(1, SLAB_BYTES // (4 * self.width))
        for first in range(0, self.height, rows):
            yield np.ascontiguousarray(self.read(first, min(rows, self.height - first))).view(np.uint8)

    def floats(self) -> Floats:
        return np.ascontiguousarray(self.read(0, self.height)).reshape(self.shape)


Source = StoredTensor | View


def held(values: Floats) -> View:
    return View(
        values.shape, lambda first, count: values.reshape(-1, values.shape[-1])[first : first + count]
    )


def split(tensor: Source, parts: int) -> list[Source]:
    """Equal runs of rows, as fused checkpoints stack their experts."""
    height = tensor.height // parts
    return [tensor.rows(i * height, height) for i in range(parts)]


def transposed(tensor: Source) -> View:
    return View(
        (tensor.width, tensor.height), lambda first, count: tensor.floats().T[first : first + count], True
    )


def picked(weights: Weights, outputs: Order | range) -> Weights:
    """The map to those outputs alone, in that order."""
    tensor, order = weights.weight, np.asarray(outputs)
    assert isinstance(tensor, Source)

    def read(first: int, count: int) -> Floats:
        wanted = order[first : first + count]
        low, high = int(wanted.min()), int(wanted.max())
        return np.asarray(tensor.rows(low, high + 1 - low).floats()[wanted - low])

    view = View((len(order), tensor.width), read, isinstance(tensor, View) and tensor.at_once)
    run = isinstance(outputs, range) and outputs.step == 1
    bias = held(weights.bias.floats().ravel()[order]) if weights.bias else None
    return Weights(tensor.rows(int(order[0]), len(order)) if run else view, bias)
