"""Sorting (row, choice) pairs by expert on the device, so that the host never learns the counts.

Only integers are summed. An expert's pairs keep their order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import Device, kernel

PAIRS_AT_ONCE = 2048


class Sorted(NamedTuple):
    order: Tensor
    bounds: Tensor
    """Expert `e` has the pairs `order[bounds[e]:bounds[e + 1]]`."""
    first: int
    last: int
    """Only the experts from `first` up to `last` are to run."""


def by_expert(device: Device, choices: Tensor, experts: int) -> Sorted:
    pairs = choices.numel()
    order, bounds = (device.empty(size, dtype=torch.int32) for size in (pairs, experts + 1))
    device.launch(_sort, (experts,), choices, order, bounds, pairs, PAIRS_AT_ONCE)
    return Sorted(order, bounds, 0, experts)


@kernel
def _sort(choices: tensor, order: tensor, bounds: tensor, pairs: int, BLOCK: constexpr) -> None:
    expert, lanes, place = tl.program_id(0), tl.arange(0, BLOCK), 0
    for first in range(0, pairs, BLOCK):
        lower = tl.load(choices + first + lanes, first + lanes < pairs, expert) < expert
        place += tl.sum(lower.to(tl.int32))
    tl.store(bounds, 0, expert == 0)
    for first in range(0, pairs, BLOCK):
        own = tl.load(choices + first + lanes, first + lanes < pairs, -1) == expert
        tl.store(order + place + tl.cumsum(own.to(tl.int32)) - 1, first + lanes, own)
        place += tl.sum(own.to(tl.int32))
    tl.store(bounds + expert + 1, place)


@triton.jit
def tile_at(
    number: tensor, bounds: tensor, first: tensor, last: tensor, GROUPS: constexpr, ROWS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """A tile's group, its first entry and its group's end. Past the last tile both are 0."""
    groups = tl.arange(0, GROUPS)
    wanted = (groups >= first) & (groups < last)
    starts, ends = tl.load(bounds + groups, wanted, 0), tl.load(bounds + groups + 1, wanted, 0)
    tiles = (ends - starts + ROWS - 1) // ROWS
    within = number - tl.cumsum(tiles) + tiles
    own = (within >= 0) & (within < tiles)
    group = tl.sum(tl.where(own, groups, 0))
    return group, tl.sum(tl.where(own, starts + within * ROWS, 0)), tl.sum(tl.where(own, ends, 0))
