"""Returning experts' rows to their owners from a GPU, straight into the owners' memory, tile by tile."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isobatch.errors import PlacementError
from isobatch.experts.tiles import overlapped
from isobatch.kernels.gpu import overlap
from isobatch.kernels.gpu.device import Action, Device, Side
from isobatch.kernels.gpu.matrices import Matrices
from isobatch.kernels.gpu.operands import DEPTHS, Operand
from isobatch.step import Ints

SEND_FLOATS = 4096
# Left alone, the assembler spills to fit more programs on an SM than the sender has.
SEND_REGISTERS = 64


class Window(NamedTuple):
    """One rank's memory that its peers write, and where each rank has its own."""

    buffer: Tensor
    """[2, rows, width]."""
    signals: Tensor
    """[ranks, a sender's programs]."""
    buffers: list[int]
    all_signals: list[int]


def virtual_windows(
    device: Device, ranks: int, rows: int, width: int, senders: int, far: bool = False
) -> list[Window]:
    """For ranks in one process. `far` puts the buffers in the host's memory, behind a slow link."""
    make = device.pinned if far else device.zeros
    buffers = [make(2, rows, width, dtype=torch.float32) for _ in range(ranks)]
    signals = [device.zeros(ranks, senders, dtype=torch.int32) for _ in range(ranks)]
    addresses = [[each.data_ptr() for each in kind] for kind in (buffers, signals)]
    return [Window(*own, *addresses) for own in zip(buffers, signals, strict=True)]


def symmetric_window(device: Device, group: Any, rows: int, width: int, senders: int) -> Window:
    """For a process group with a GPU for each rank. All call it at once, and only at the start."""
    from torch.distributed import _symmetric_memory as symmetric

    buffer = symmetric.empty(2, rows, width, dtype=torch.float32, device=device.where)
    signals = symmetric.empty(group.size(), senders, dtype=torch.int32, device=device.where).zero_()
    handles = [symmetric.rendezvous(each, group) for each in (buffer, signals)]
    handles[1].barrier()
    return Window(buffer, signals, *(list(handle.buffer_ptrs) for handle in handles))


class Plan(NamedTuple):
    tiles: Tensor
    bands: Tensor
    entries: int


class Return:
    """Each call is `start`, `sent` and `result`, on every rank. None of the three waits for the device."""

    def __init__(self, device: Device, rank: int, window: Window, producers: int, seconds: float) -> None:
        """The programs of all ranks on a GPU must fit it at once: `producers`, and the window's senders."""
        self._device, self._rank, self._window, self._producers = device, rank, window, producers
        self._milliseconds, self._calls = min(round(1000 * seconds), 2**31 - 1), 0
        self._addresses = [device.copy_of(np.array(each, np.uint64).view(np.int64)) for each in window[2:]]
        self.epoch, self._fault = (device.zeros(1, dtype=torch.int32) for _ in range(2))
        self._flags = device.zeros(0, dtype=torch.int32)
        self._streams, self._running = (Side(device), Side(device, urgent=True)), list[Action]()
        self._held: object = None

    def plan(self, counts: Ints, height: int) -> Plan:
        """`counts` is [rank, owner, expert]. An owner gets the ranks' rows in the order of the ranks."""
        totals, own = counts.sum(2), counts[self._rank]
        if totals.sum(0).max() > self._window.buffer.shape[1]:
            raise PlacementError("A rank is owed more rows than its window holds.")
        _, tiles, bands = overlapped(own, self._rank, height)
        (owners, firsts, sizes), entries = bands.T, totals[self._rank]
        sources, targets = (entries.cumsum() - entries)[owners], totals[: self._rank].sum(0)[owners]
        table = np.stack([owners, sources + firsts, sizes, targets + firsts], 1).astype(np.int32)
        return Plan(self._device.upload(tiles), self._device.upload(table), int(entries.sum()))

    def start(self, plan: Plan, hidden: Operand, down: Matrices, overlap_it: bool = True) -> Tensor:
        """`hidden` has the entries by owner, and then by expert. So has the result, for the rank's own."""
        device, window, across = self._device, self._window, down.weight.shape[1] // down.tile.columns
        out = device.empty(plan.entries, down.outputs)
        if len(self._flags) < len(plan.bands) * across + 1:
            self._flags = self.epoch.repeat(2 * len(plan.bands) * across + 1)
        device.run(self.epoch.add_, 1)
        self._calls, self._held = self._calls + 1, (plan, hidden, out)
        produced = self._streams[0].submit(lambda: self.produce(plan, hidden, down, out, self._flags))
        if not overlap_it:
            produced()
        given = out, plan.bands, len(plan.bands), self._flags, self.epoch, *self._addresses, self._fault
        (ranks, senders), room = window.signals.shape, window.buffer.shape[1]
        numbers = self._rank, ranks, room, self._milliseconds, across, down.outputs, SEND_FLOATS
        self._running = [
            produced,
            self._streams[1].submit(
                lambda: device.launch(
                    overlap.send, (senders,), *given, *numbers, num_warps=8, maxnreg=SEND_REGISTERS
                )
            ),
        ]
        return out

    def produce(self, plan: Plan, hidden: Operand, down: Matrices, out: Tensor, flags: Tensor | None) -> None:
        tile, shape = down.tile, (*down.weight.shape[1:], down.outputs)
        self._device.launch(
            overlap.produce,
            (self._producers,),
            *(
                *hidden,
                down.weight,
                down.scales,
                down.bias,
                out,
                plan.tiles,
                len(plan.tiles),
                flags,
                self.epoch,
            ),
            *(*shape, tile.rows, tile.columns, DEPTHS[down.weight.dtype]),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def sent(self) -> None:
        """Later work of the main stream may use `start`'s result, and change its input."""
        for wait in self._running:
            wait()

    def result(self) -> Tensor:
        """The rows that came, with a gap where the rank's own would be. Valid until the next call starts."""
        signals = self._window.signals
        self._device.launch(
            overlap.receive, (1,), signals, self.epoch, self._fault, signals.numel(), self._milliseconds
        )
        return self._window.buffer[self._calls % 2]

    def check(self) -> None:
        """It waits for the device, so call it once a step, before any result is used."""
        if fault := int(self._fault):
            late = "its own experts" if fault == overlap.TILE_LATE.value else "another rank"
            raise PlacementError(f"Rank {self._rank} waited {self._milliseconds / 1000:g} s for {late}.")
