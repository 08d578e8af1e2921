"""The experts' last product, and its return to the rows' owners while it runs (Cui et al., ICPP 2026).

Order of summation: that of products.py, on the same tiles. `produce` never waits, so it cannot be starved by
`send`, which spins. The epoch is in device memory, where a CUDA graph does not freeze it.
"""

import triton.language as tl
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import kernel
from isobatch.kernels.gpu.products import tile_product
from isobatch.kernels.gpu.signals import await_count, publish

TILE_LATE, PEER_LATE = constexpr(1), constexpr(2)


@kernel
def produce(
    x: tensor, x_scales: tensor, weight: tensor, scales: tensor, bias: tensor, out: tensor,
    tiles: tensor, count: int, flags: tensor, epoch: tensor,
    HEIGHT: constexpr, DEPTH: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
    STEP: constexpr,
) -> None:  # fmt: skip
    """`tiles` has rows of (expert, first entry, entries, band). Without `flags` it has no code to signal."""
    ACROSS: constexpr = HEIGHT // COLUMNS
    for item in range(tl.program_id(0), count * ACROSS, tl.num_programs(0)):
        tile, column = tiles + 4 * (item // ACROSS), item % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
        first, entries, lane = tl.load(tile + 1), tl.load(tile + 2), tl.arange(0, ROWS)
        row = first + tl.minimum(lane, entries - 1)
        total = tile_product(
            x, x_scales, weight, scales, bias, row, tl.load(tile) * HEIGHT + column, DEPTH, STEP
        )
        wanted = (lane < entries)[:, None] & (column < WIDTH)[None, :]
        tl.store(out + row.to(tl.int64)[:, None] * WIDTH + column[None, :], total, wanted)
        if flags is not None:
            band = tl.load(tile + 3)
            if band >= 0:
                publish(flags + band * ACROSS + item % ACROSS, tl.load(epoch), "gpu")


@kernel
def send(
    out: tensor, bands: tensor, count: int, flags: tensor, epoch: tensor, buffers: tensor, signals: tensor,
    fault: tensor, rank: int, ranks: int, room: int, milliseconds: int,
    ACROSS: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """`bands` has rows of (owner, first entry, entries, first row at the owner).

    `buffers` and `signals` have each rank's addresses. A buffer has two halves of `room` rows, which the
    epochs take in turn.
    """
    now, program, whole = tl.load(epoch), tl.program_id(0), tl.full((), 1, tl.int1)
    for number in range(program, count, tl.num_programs(0)):
        for part in range(ACROSS):
            if whole:
                whole = await_count(flags + number * ACROSS + part, now, milliseconds, "gpu")
        band = bands + 4 * number
        source, size = (
            out + tl.load(band + 1).to(tl.int64) * WIDTH,
            tl.where(whole, tl.load(band + 2) * WIDTH, 0),
        )
        target = tl.multiple_of(tl.load(buffers + tl.load(band)).to(tl.pointer_type(tl.float32)), 16)
        target += ((now & 1) * room + tl.load(band + 3)).to(tl.int64) * WIDTH
        for start in range(0, size, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(target + at, tl.load(source + at, at < size, cache_modifier=".cg"), at < size)
    if whole:  # A peer that got no rows is told too, since it may reuse a half only when all have moved on.
        for peer in range(ranks):
            theirs = tl.load(signals + peer).to(tl.pointer_type(tl.int32))
            publish(theirs + rank * tl.num_programs(0) + program, now, "sys")
    else:
        tl.store(fault, TILE_LATE)


@kernel
def receive(signals: tensor, epoch: tensor, fault: tensor, count: int, milliseconds: int) -> None:
    """It waits for each program of each rank's sender."""
    now, whole = tl.load(epoch), tl.full((), 1, tl.int1)
    for number in range(count):
        if whole:
            whole = await_count(signals + number, now, milliseconds, "sys")
    tl.store(fault, PEER_LATE, ~whole & (tl.load(fault) == 0))
