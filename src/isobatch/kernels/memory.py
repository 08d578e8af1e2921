"""Long-lived host memory for weights and caches."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 256 << 20
HUGE_PAGE_BYTES = 2 << 20
# Linux joins neighbouring mappings, and refuses a fork if one that it accounts for exceeds the memory.
# Python names the flag only from 3.13 on.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
Bytes = NDArray[np.uint8]


def zeroed(size: int) -> Bytes:
    """Zeros that take no memory until touched, on huge pages where there are any: weights are streamed."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def staggered(size: int, number: int) -> Bytes:
    """Zeros that start elsewhere in a huge page for each `number`.

    All layers' caches grow in step. Their page faults would otherwise come together, and double a step.
    """
    if size < HUGE_PAGE_BYTES:
        return zeroed(size)
    offset = number * 79 * (HUGE_PAGE_BYTES // 128) % HUGE_PAGE_BYTES
    return zeroed(offset + size + -(offset + size) % HUGE_PAGE_BYTES)[offset : offset + size]


class Arena:
    """Cuts matrices from large mappings, because most are smaller than a huge page."""

    def __init__(self, packed: Bytes | None = None) -> None:
        """`packed` is the blocks of an earlier arena end to end, to be taken again in the same order."""
        self.filled = packed is not None
        self.blocks: list[Bytes] = []
        self.mappings: list[Bytes] = [] if packed is None else [packed]
        self._rest: Bytes = np.empty(0, np.uint8) if packed is None else packed

    @property
    def taken_bytes(self) -> int:
        return sum(map(len, self.blocks))

    def take(self, size: int) -> Bytes:
        if size > len(self._rest) and not self.filled:
            self._rest = zeroed(max(size, CHUNK_BYTES))
            self.mappings.append(self._rest)
        block, self._rest = self._rest[:size], self._rest[size:]
        self.blocks.append(block)
        return block


class EmptyArena(Arena):
    """Its matrices are never filled and take no memory, for finding out how much they would."""

    def __init__(self) -> None:
        super().__init__(np.empty(0, np.uint8))

    def take(self, size: int) -> Bytes:
        self.blocks.append(zeroed(size))
        return self.blocks[-1]
