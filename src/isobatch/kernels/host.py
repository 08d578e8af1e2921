"""The operations that only move numbers, for kernels whose arrays are NumPy's."""

from itertools import accumulate, pairwise

import numpy as np

from isobatch.kernels.interface import Array
from isobatch.step import Ints


def same(x: Array) -> Array:
    return x


def take(x: Array, rows: Ints) -> Array:
    return x[rows]


def put(x: Array, rows: Ints, values: Array) -> None:
    x[rows] = values


def reshape(x: Array, width: int) -> Array:
    return x.reshape(-1, width)


def split(x: Array, *widths: int) -> list[Array]:
    return [x[:, first:end].copy() for first, end in pairwise(accumulate(widths, initial=0))]


def join(*parts: Array) -> Array:
    return np.concatenate(parts, axis=1)
