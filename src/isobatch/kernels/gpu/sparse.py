"""Native sparse attention, with a program for each row and head of keys. Its products are in f32.

Order of summation: a block's mean takes the compiler's tree. Means are folded 16 at a time, from the first,
as attention folds keys. The chosen blocks are folded one at a time: the row's own, then from the best down.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.attention import FLOOR, fold
from isobatch.kernels.gpu.cache import PAGE, Pages, place_of
from isobatch.kernels.gpu.device import Device, kernel
from isobatch.kernels.gpu.numbers import LOWEST_RANK, dot, index_of, power_of_two, rank_of, widened
from isobatch.kernels.gpu.tables import Batch

AT_ONCE = constexpr(16)


def attend_sparsely(
    device: Device,
    qkv: Tensor,
    heads: int,
    cache: Pages,
    means: Tensor,
    batch: Batch,
    scale: float,
    block: int,
    chosen: int,
) -> Tensor:
    """`means` is [pages, heads, blocks, key and value, size]."""
    kv_heads, out = cache.keys.shape[1], device.empty(len(qkv), 2 * heads * cache.size)
    shape = kv_heads, cache.size, cache.keys.shape[3], power_of_two(cache.size, 16), block
    tables = batch.positions, batch.owners, batch.pages, batch.page_starts
    device.launch(_average, (len(qkv), kv_heads), *cache[:2], means, None, *tables, *shape)
    for copies in batch.copies:
        device.launch(_average, (len(copies), kv_heads), *cache[:2], means, copies, *tables, *shape)
    lanes = power_of_two(heads // kv_heads, 16), power_of_two(chosen, 2)
    arrays = qkv, *cache[:2], means, out, *tables
    device.launch(
        _attend_sparsely,
        (len(qkv), kv_heads),
        *arrays,
        float(scale),
        *shape,
        heads,
        chosen,
        *lanes,
        num_stages=1,
    )
    return out


@kernel
def _average(
    keys: tensor, values: tensor, means: tensor, copies: tensor,
    positions: tensor, owners: tensor, pages: tensor, page_starts: tensor,
    HEADS: constexpr, SIZE: constexpr, ROW: constexpr, LANES: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """The block that a row ends, or those that a copy filled."""
    number, head = tl.program_id(0), tl.program_id(1)
    if copies is None:
        position = tl.load(positions + number)
        if (position < 0) | (position % BLOCK != BLOCK - 1):
            return
        page = tl.load(pages + tl.load(page_starts + tl.load(owners + number)) + position // PAGE)
        first = position % PAGE // BLOCK
        end = first + 1
    else:
        page, first, end = tl.load(copies + 3 * number + 1), 0, tl.load(copies + 3 * number + 2) // BLOCK
    lane = tl.arange(0, LANES)
    for block in range(first, end):
        place = (page.to(tl.int64) * HEADS + head) * (PAGE // BLOCK) + block
        at = (place * BLOCK + tl.arange(0, BLOCK))[:, None] * ROW + tl.minimum(lane, SIZE - 1)[None, :]
        target = means + place * 2 * SIZE + lane
        tl.store(target, tl.sum(widened(tl.load(keys + at)), 0) / BLOCK, lane < SIZE)
        tl.store(target + SIZE, tl.sum(widened(tl.load(values + at)), 0) / BLOCK, lane < SIZE)


@triton.jit
def _scores(queries: tensor, keys: tensor, scale: float) -> tensor:
    return dot(queries, tl.trans(keys), tl.full((queries.shape[0], AT_ONCE), 0, tl.float32)) * scale


@triton.jit
def _merged(best: tensor, new: tensor) -> tensor:
    """The highest of both, from the highest down, as `best` is."""
    place = tl.arange(0, best.shape[0])
    old_places = place + tl.sum((new[None, :] > best[:, None]).to(tl.int32), 1)
    new_places = tl.sum((best[None, :] > new[:, None]).to(tl.int32), 1)
    new_places += tl.sum((new[None, :] > new[:, None]).to(tl.int32), 1)
    old = tl.max(tl.where(old_places[None, :] == place[:, None], best[None, :], LOWEST_RANK), 1)
    return tl.maximum(
        old, tl.max(tl.where(new_places[None, :] == place[:, None], new[None, :], LOWEST_RANK), 1)
    )


@kernel
def _attend_sparsely(
    qkv: tensor, keys: tensor, values: tensor, means: tensor, out: tensor,
    positions: tensor, owners: tensor, pages: tensor, page_starts: tensor, scale: float,
    HEADS: constexpr, SIZE: constexpr, ROW: constexpr, LANES: constexpr, BLOCK: constexpr,
    QUERIES: constexpr, CHOSEN: constexpr, GROUP_LANES: constexpr, CHOSEN_LANES: constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, table = tl.load(positions + row), pages + tl.load(page_starts + tl.load(owners + row))
    member, lane, offset = (
        tl.arange(0, GROUP_LANES)[:, None],
        tl.arange(0, LANES)[None, :],
        tl.arange(0, AT_ONCE),
    )
    real, column = member < QUERIES // HEADS, (head * (QUERIES // HEADS) + member) * SIZE + lane
    queries = tl.load(qkv + row * (QUERIES + 2 * HEADS) * SIZE + column, real & (lane < SIZE), 0.0)
    ended, own = (position + 1) // BLOCK, tl.maximum(position, 0) // BLOCK
    floor, nothing = tl.full((GROUP_LANES,), FLOOR, tl.float32), tl.full((GROUP_LANES,), 0, tl.float32)

    highest, total, mixed = floor, nothing, tl.full((GROUP_LANES, LANES), 0, tl.float32)
    for first in range(0, ended, AT_ONCE):
        place = place_of(table, tl.minimum(first + offset, ended - 1) * BLOCK, head, HEADS) // BLOCK
        held = means + place[:, None] * 2 * SIZE + lane
        scores, seen = (
            _scores(queries, tl.load(held, lane < SIZE, 0.0), scale),
            (first + offset < ended)[None, :],
        )
        highest, total, mixed = fold(
            scores, seen, tl.load(held + SIZE, lane < SIZE, 0.0), highest, total, mixed
        )
    target = out + row * 2 * QUERIES * SIZE + column
    tl.store(target, tl.where(ended > 0, mixed / total[:, None], 0.0), real & (lane < SIZE))

    best = tl.full((CHOSEN_LANES,), LOWEST_RANK, tl.int64)
    for first in range(0, own, AT_ONCE):
        place = place_of(table, tl.minimum(first + offset, own - 1) * BLOCK, head, HEADS) // BLOCK
        scores = _scores(queries, tl.load(means + place[:, None] * 2 * SIZE + lane, lane < SIZE, 0.0), scale)
        importance = tl.sum(tl.where(real, tl.exp(scores - highest[:, None]) / total[:, None], 0.0), 0)
        best = _merged(best, tl.where(first + offset < own, rank_of(importance, first + offset), LOWEST_RANK))

    highest, total, mixed = floor, nothing, tl.full((GROUP_LANES, LANES), 0, tl.float32)
    for turn in range(tl.minimum(own + (position >= 0), CHOSEN)):
        rank = tl.max(tl.where(tl.arange(0, CHOSEN_LANES) == turn - 1, best, LOWEST_RANK))
        at = tl.where(turn == 0, own, index_of(rank)) * BLOCK + offset
        cell = place_of(table, tl.minimum(at, position), head, HEADS)[:, None] * ROW + tl.minimum(
            lane, SIZE - 1
        )
        scores, seen = (
            _scores(queries, widened(tl.load(keys + cell)), scale),
            (offset < BLOCK) & (at <= position),
        )
        highest, total, mixed = fold(
            scores, seen[None, :], widened(tl.load(values + cell)), highest, total, mixed
        )
    tl.store(target + QUERIES * SIZE, mixed / total[:, None], real & (lane < SIZE))
