"""Rows of f32 in the form that a product takes, padded with zeros to whole tiles of K.

Order of roundings in int8, which gives the CPU's bits (csrc/ops/quantise.h): flip the signs; butterflies at
distances 1, 2, 4 and on; m = the row's largest magnitude; q = nearest_even(x * (127 / m)); scale = m / 127.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import Device, kernel
from isobatch.kernels.gpu.numbers import HUGE, blocks_of, narrowed, row_block
from isobatch.kernels.gpu.sorting import Sorted
from isobatch.kernels.numerics import splitmix64

# The K of one tile. It is part of the order of summation.
DEPTHS = {torch.float32: 16, torch.bfloat16: 64, torch.int8: 128}
SMALLEST_MIX, LARGEST_MIX = 64, 256
SIGNS = np.array([1 - 2 * (splitmix64(i) >> 63) for i in range(LARGEST_MIX)], np.float32)
TINY = constexpr(2.0**-50)


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None = None


def padded(width: int, dtype: torch.dtype) -> int:
    return width + -width % DEPTHS[dtype]


def mix_block(width: int) -> int:
    """Mixing both sides multiplies their product by this."""
    whole = width + -width % SMALLEST_MIX
    return min(whole & -whole, LARGEST_MIX)


class Operands:
    def __init__(self, device: Device) -> None:
        self._device, self._signs = device, device.copy_of(SIGNS)

    def of(self, x: Tensor, dtype: torch.dtype, among: Sorted | None = None) -> Operand:
        """In int8, `among` leaves out the rows of experts that are not to run."""
        device, (rows, width), depth = self._device, x.shape, padded(x.shape[1], dtype)
        if dtype == x.dtype and depth == width:
            return Operand(x)
        values, (height, block) = device.empty(rows, depth, dtype=dtype), row_block(depth)
        if dtype != torch.int8:
            grid = blocks_of(rows, height), blocks_of(depth, block)
            device.launch(_round, grid, x, values, rows, width, depth, height, block)
            return Operand(values)
        scales, stages = device.empty(rows), mix_block(width).bit_length() - 1
        shape = width, depth, stages, *row_block(depth, LARGEST_MIX, 1024)
        chosen = among or (None, None, 0, rows)
        device.launch(
            _quantise, (blocks_of(rows, shape[3]),), x, self._signs, values, scales, *chosen, *shape
        )
        return Operand(values, scales)


@kernel
def _round(
    x: tensor, out: tensor, rows: int, WIDTH: constexpr, DEPTH: constexpr, ROWS: constexpr, BLOCK: constexpr
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0)
    tl.store(
        out + row * DEPTH + column, narrowed(values, out.dtype.element_ty), (row < rows) & (column < DEPTH)
    )


@triton.jit
def _mixed(x: tensor, signs: tensor, wanted: tensor, STAGES: constexpr, BLOCK: constexpr) -> tensor:
    lane = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], x.shape)
    values = tl.load(x, wanted, 0.0) * signs
    for stage in tl.static_range(STAGES):
        values = tl.gather(values, lane ^ (1 << stage), 1) + tl.where(
            (lane >> stage & 1) == 1, -values, values
        )
    return values


@kernel
def _quantise(
    x: tensor, signs: tensor, out: tensor, scales: tensor, order: tensor, bounds: tensor,
    first: int, last: int,
    WIDTH: constexpr, DEPTH: constexpr, STAGES: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    if order is not None:
        first, last = tl.load(bounds + first), tl.load(bounds + last)
    first += tl.program_id(0) * ROWS
    if first >= last:
        return
    row = first + tl.arange(0, ROWS)[:, None]
    live, lane = row < last, tl.arange(0, BLOCK)[None, :]
    if order is not None:
        row = tl.load(order + row, live, 0)
    source, flips = x + row.to(tl.int64) * WIDTH + lane, tl.load(signs + lane)
    sizes = tl.full((ROWS, BLOCK), 0, tl.float32)
    for start in range(0, DEPTH, BLOCK):
        size = tl.abs(_mixed(source + start, flips, live & (start + lane < WIDTH), STAGES, BLOCK))
        sizes = tl.maximum(sizes, tl.where(size < HUGE, size, HUGE))
    largest = tl.max(sizes, 1)[:, None]
    usable = (largest >= TINY) & (largest < HUGE)
    factor = tl.div_rn(tl.full((ROWS, 1), 127, tl.float32), largest)
    for start in range(0, DEPTH, BLOCK):
        values = _mixed(source + start, flips, live & (start + lane < WIDTH), STAGES, BLOCK)
        # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        codes = tl.where(usable, (values * factor + 12582912.0).to(tl.int32, bitcast=True), 0)
        tl.store(
            out + row.to(tl.int64) * DEPTH + start + lane, codes.to(tl.int8), live & (start + lane < DEPTH)
        )
    scale = tl.where(largest < TINY, 0.0, tl.div_rn(largest, tl.full((ROWS, 1), 127, tl.float32)))
    tl.store(scales + row, tl.where(largest < HUGE, scale, float("nan")), live)
