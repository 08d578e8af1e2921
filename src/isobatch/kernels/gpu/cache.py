"""Writing a step's keys and values into pages. Each number is rounded once, and nothing is summed.

Stored values are always finite, because attention multiplies those that a row must not see by zero. A value
out of range is stored as zero and its key as NaN, which fails exactly the rows that do attend to it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import Device, kernel
from isobatch.kernels.gpu.numbers import HUGE, blocks_of, narrowed, power_of_two, row_block
from isobatch.kernels.gpu.tables import Batch
from isobatch.step import PAGE_TOKENS

PAGE = constexpr(PAGE_TOKENS)


def chunk_of(size: int) -> int:
    """How much of a head a product takes at once."""
    return power_of_two(size, 16) if size <= 128 else 64 if size % 128 else 128


def stored(size: int) -> int:
    return size + -size % chunk_of(size)


class Pages(NamedTuple):
    """[pages, heads, tokens, size], with zeros up to whole chunks."""

    keys: Tensor
    values: Tensor
    size: int
    value_size: int

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """As the kernels take it."""
        return self.keys.shape[1], self.size, self.value_size, self.keys.shape[3], self.values.shape[3]


def store(device: Device, qkv: Tensor, heads: int, cache: Pages, batch: Batch) -> None:
    """Copies come after the writes, so that a sequence can take over tokens of this same step."""
    count, (rows, block) = len(qkv) * cache.keys.shape[1], row_block(max(cache[2:]), 1 << 16)
    tables = batch.positions, batch.owners, batch.pages, batch.page_starts
    grid = (blocks_of(count, rows),)
    device.launch(_store, grid, qkv, *cache[:2], *tables, count, heads, *cache.shape, rows, block)
    for copies in batch.copies:
        for half in cache[:2]:
            size = half[0].numel()
            device.launch(
                _copy, (len(copies), blocks_of(size, 2048)), half, copies, size, half.shape[3], 2048
            )


@triton.jit
def place_of(table: tensor, position: tensor, head: tensor, HEADS: constexpr) -> tensor:
    """The row of the cache that has one head of a token."""
    return (tl.load(table + position // PAGE).to(tl.int64) * HEADS + head) * PAGE + position % PAGE


@kernel
def _store(
    qkv: tensor, keys: tensor, values: tensor,
    positions: tensor, owners: tensor, pages: tensor, page_starts: tensor, count: int,
    QUERIES: constexpr, HEADS: constexpr, SIZE: constexpr, VALUE: constexpr, KEY_ROW: constexpr,
    VALUE_ROW: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    number, lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    row, head = tl.minimum(number, count - 1) // HEADS, number % HEADS
    position = tl.load(positions + row)
    live = (number < count) & (position >= 0)
    table = pages + tl.load(page_starts + tl.load(owners + row))
    place = place_of(table, tl.maximum(position, 0), head, HEADS)
    source = qkv + row.to(tl.int64) * (QUERIES * SIZE + HEADS * (SIZE + VALUE)) + QUERIES * SIZE + lane
    key = tl.load(source + head * SIZE, live & (lane < SIZE), 0.0)
    value = tl.load(source + HEADS * SIZE + head * VALUE, live & (lane < VALUE), 0.0)
    finite = tl.min((tl.abs(value) < HUGE).to(tl.int32), 1)[:, None] == 1
    key, value = tl.where(finite, key, float("nan")), tl.where(finite, value, 0.0)
    tl.store(keys + place * KEY_ROW + lane, narrowed(key, keys.dtype.element_ty), live & (lane < SIZE))
    tl.store(values + place * VALUE_ROW + lane, narrowed(value, keys.dtype.element_ty), live & (lane < VALUE))


@kernel
def _copy(half: tensor, copies: tensor, SIZE: constexpr, ROW: constexpr, BLOCK: constexpr) -> None:
    copy, at = copies + 3 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, target = tl.load(copy).to(tl.int64), tl.load(copy + 1).to(tl.int64)
    wanted = (at < SIZE) & (at // ROW % PAGE < tl.load(copy + 2))
    tl.store(half + target * SIZE + at, tl.load(half + source * SIZE + at, wanted), wanted)
