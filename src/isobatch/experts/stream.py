"""Experts passing from disk through a bounded buffer, read ahead of their use."""

import math
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent import futures
from itertools import chain
from queue import SimpleQueue
from typing import NamedTuple

from isobatch import machine
from isobatch.checkpoint.expert_file import ExpertFile
from isobatch.errors import PlacementError
from isobatch.kernels.memory import Bytes

# Reads in flight, which a disk needs to reach its rate.
READERS = 4
# A layer that needs this share of its experts foretells that the next layers will need nearly all of theirs.
DENSE = 0.8


def dense_tokens(chance: float) -> int:
    """From this size a step reads nearly every expert, if each token takes each with this chance."""
    return math.ceil(math.log(1 - DENSE) / math.log(1 - chance)) if chance < 1 else 1


class _Read(NamedTuple):
    block: int
    future: futures.Future[None]


class Stream:
    """Experts go by their number in the file. All but the reading happens on the caller's thread."""

    def __init__(self, file: ExpertFile, blocks: Sequence[Bytes], layers: Sequence[range]) -> None:
        """`layers` has the experts that each may ask for."""
        self.bytes_read, self.waited_seconds = 0, 0.0
        self._file, self._blocks, self._seconds = file, blocks, machine.deadline()
        self._streamed = [list(layer) for layer in layers]
        self._free = list(range(len(blocks)))
        self._resident: dict[int, int] = {}
        self._reads: dict[int, _Read] = {}
        self._wanted: Iterator[int] = iter(())
        self._next_layer: int | None = 0
        self._ahead = False
        self._orders: SimpleQueue[tuple[int, _Read] | None] = SimpleQueue()
        for _ in range(READERS):  # Daemons, or a read that hangs would keep the process alive.
            threading.Thread(target=_serve, args=(self._orders, file, blocks), daemon=True).start()
            weakref.finalize(self, self._orders.put, None)

    def load(self, experts: Sequence[int], keep: bool) -> list[int]:
        """Reads them now, before any layer runs, and gives their blocks. Those to `keep` become resident."""
        reads = [self._start(expert) for expert in experts]
        for read in reads:
            self._await(read).result()
        self._reads.clear()
        if keep:
            self._resident |= {expert: read.block for expert, read in zip(experts, reads, strict=True)}
            self._streamed = [[e for e in layer if e not in self._resident] for layer in self._streamed]
        else:
            self._free += [read.block for read in reads]
        self.bytes_read = 0
        return [read.block for read in reads]

    def expect(self, layer: int, needed: Sequence[int]) -> None:
        """Starts reading what the layer needs. Each layer is announced in its turn, and then served."""
        wanted, count = set(needed), len(self._streamed)
        own = [expert for expert in self._streamed[layer] if expert in wanted]
        # Unless the last pass was cut short, other layers' reads lie behind all of this one's.
        for expert in self._streamed[layer] if layer == self._next_layer else list(self._reads):
            if expert in self._reads and (expert not in wanted or layer != self._next_layer):
                self._drop(expert)
        self._next_layer = None
        if layer < count - 1:  # The last layer sees only the rows that need logits.
            self._ahead = len(own) >= DENSE * len(self._streamed[layer])
        later = (self._streamed[(layer + step) % count] for step in range(1, count if self._ahead else 0))
        self._wanted = chain([expert for expert in own if expert not in self._reads], *later)
        self._refill()

    def serve(self, layer: int, needed: Sequence[int]) -> Iterator[dict[int, int]]:
        """Gives a few experts at a time, with their blocks, which are reused when more are asked for."""
        resident = {expert: self._resident[expert] for expert in needed if expert in self._resident}
        left = [expert for expert in needed if expert not in resident]
        # A part of the buffer at a time, so that the rest is being filled meanwhile.
        most = max((len(self._blocks) - len(self._resident)) // 4, 1)
        while left or resident:
            ready = [e for e in left if e in self._reads and self._reads[e].future.done()][:most]
            if ready:
                for expert in ready:
                    self._reads[expert].future.result()
                yield {expert: self._reads[expert].block for expert in ready}
                for expert in ready:
                    self._drop(expert)
                    left.remove(expert)
                self._refill()
            elif resident:
                yield dict(
                    resident.popitem() for _ in range(min(most, len(resident)) if left else len(resident))
                )
            else:
                self._await(self._reads[left[0]])
        self._next_layer = (layer + 1) % len(self._streamed)

    def _refill(self) -> None:
        while self._free and (expert := next(self._wanted, None)) is not None:
            if expert not in self._reads:
                self._start(expert)

    def _start(self, expert: int) -> _Read:
        read = self._reads[expert] = _Read(self._free.pop(), futures.Future())
        self.bytes_read += self._file.sizes[expert]
        self._orders.put((expert, read))
        return read

    def _drop(self, expert: int) -> None:
        if (read := self._reads[expert]).future.cancel():
            self.bytes_read -= self._file.sizes[expert]
        else:
            self._await(read)
        self._free.append(self._reads.pop(expert).block)

    def _await(self, read: _Read) -> futures.Future[None]:
        start = time.perf_counter()
        if not any(futures.wait([read.future], part).done for part in machine.slices(self._seconds)):
            raise PlacementError(f"A read of {self._file.path} has not ended after {self._seconds:g} s.")
        self.waited_seconds += time.perf_counter() - start
        return read.future


def _serve(orders: SimpleQueue[tuple[int, _Read] | None], file: ExpertFile, blocks: Sequence[Bytes]) -> None:
    while order := orders.get():
        expert, (block, future) = order
        if future.set_running_or_notify_cancel():
            try:
                file.read(expert, blocks[block])
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)
