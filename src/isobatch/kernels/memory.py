"""Long-lived host memory for weights and caches."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 256 << 20
ALIGNMENT = 64


def zeroed(size: int) -> NDArray[np.uint8]:
    """Zeros that take no memory until touched, on huge pages where there are any: weights are streamed."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Arena:
    """Cuts matrices from large mappings, because most are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = zeroed(max(size, CHUNK_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
        return taken
