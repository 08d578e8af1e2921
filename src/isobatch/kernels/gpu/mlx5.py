"""Work requests, doorbells and completions in the form that an mlx5 network card takes, built on the GPU.

This is the direct path of Baydamirli et al. (2026). It has only met a queue in software, so it claims the
format and no more. Fields are big-endian. Nothing is summed but counts.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import Device, kernel
from isobatch.kernels.gpu.signals import acquire, publish_to_host

WRITE, FETCH_AND_ADD, WANTS_COMPLETION, INVALID = (
    constexpr(0x08),
    constexpr(0x12),
    constexpr(0x08),
    constexpr(15),
)
FIRST_ERROR = constexpr(13)
BLOCK_WORDS = constexpr(16)
# Up to so many bytes travel inside the request, which then has two blocks.
MOST_INLINE = constexpr(92)
AT_ONCE = 32
REQUEST = ("opcode", "remote address", "remote key", "address", "key", "bytes", "addend")
COMPLETION = ("opcode", "queue pair", "request", "bytes", "syndrome")


class QueuePair:
    """A send ring and its completions, in memory that a card would be given. Sizes are powers of two."""

    def __init__(self, device: Device, number: int, blocks: int, entries: int) -> None:
        self._device, self._number = device, number
        self.ring = device.zeros(blocks, BLOCK_WORDS.value, dtype=torch.int32)
        self.completions = device.zeros(entries, 64, dtype=torch.uint8)
        self.completions[:, -1] = INVALID.value << 4
        self.record, self.completion_record = (device.zeros(2, dtype=torch.int32) for _ in range(2))
        self.doorbell = device.zeros(1, dtype=torch.int64)
        self.counts = device.zeros(3, dtype=torch.int32)
        """Blocks posted, blocks retired and completions read."""

    def post(self, requests: list[tuple[int, ...]]) -> int:
        """Rows of `REQUEST`, under one doorbell. Gives how many found room. The last is signalled."""
        table = self._device.upload(np.array(requests[:AT_ONCE], np.uint64).view(np.int64))
        posted, memory = self._device.empty(1, dtype=torch.int32), (self.ring, self.record, self.doorbell)
        sizes = len(table), self._number, len(self.ring), AT_ONCE
        self._device.launch(_post, (1,), table, *memory, self.counts, posted, *sizes)
        return int(posted)

    def poll(self) -> list[list[int]]:
        """Rows of `COMPLETION`, for those that are ready. It never waits for more."""
        found = self._device.empty(len(self.completions), len(COMPLETION), dtype=torch.int32)
        count, entries = self._device.empty(1, dtype=torch.int32), self.completions.view(torch.int32)
        memory = entries, self.completion_record, self.ring, self.counts
        self._device.launch(_poll, (1,), *memory, found, count, len(entries), len(self.ring))
        return list[list[int]](found[: int(count)].tolist())


@triton.jit
def _swapped(x: tensor) -> tensor:
    """The low 32 bits, in the other order of bytes."""
    x = x.to(tl.int32)
    return x << 24 | (x & 0xFF00) << 8 | x >> 8 & 0xFF00 | x >> 24 & 0xFF


@kernel
def _post(
    requests: tensor, ring: tensor, record: tensor, doorbell: tensor, counts: tensor, posted: tensor,
    count: int, number: int, BLOCKS: constexpr, AT_ONCE: constexpr,
) -> None:  # fmt: skip
    each, word = tl.arange(0, AT_ONCE)[:, None], tl.arange(0, 2 * BLOCK_WORDS)[None, :]
    request, head = requests + 7 * tl.minimum(each, count - 1), tl.load(counts)
    opcode, remote, address, size = (
        tl.load(request),
        tl.load(request + 1),
        tl.load(request + 3),
        tl.load(request + 5),
    )
    adds, addend = opcode == FETCH_AND_ADD, tl.load(request + 6)
    inline = ~adds & (size <= MOST_INLINE)
    segments = tl.where(inline, 2 + (4 + size + 15) // 16, tl.where(adds, 4, 3)).to(tl.int32)
    blocks = (segments + 3) // 4
    ends = tl.cumsum(blocks, 0)
    live = (each < count) & (head - tl.load(counts + 1) + ends <= BLOCKS)
    fitting, index = tl.sum(live.to(tl.int32)), head + ends - blocks
    last = each == fitting - 1

    control = (index & 0xFFFF) << 8 | opcode
    fields = tl.where(word == 0, control, tl.where(word == 1, number << 8 | segments, 0))
    fields = tl.where((word == 2) & last, WANTS_COMPLETION, fields)
    fields = tl.where(word == 4, remote >> 32, tl.where(word == 5, remote, fields))
    fields = tl.where(word == 6, tl.load(request + 2), fields)
    fields = tl.where(adds & (word == 8), addend >> 32, tl.where(adds & (word == 9), addend, fields))
    data = word - tl.where(adds, 12, 8)
    fields = tl.where(data == 0, tl.where(inline, size | 1 << 31, size), fields)
    fields = tl.where(data == 1, tl.load(request + 4), fields)
    fields = tl.where(data == 2, address >> 32, tl.where(data == 3, address, fields))
    payload = tl.full((AT_ONCE, 2 * BLOCK_WORDS), 0, tl.int32)
    for byte in tl.static_range(4):
        at = 4 * (data - 1) + byte
        given = tl.load(
            address.to(tl.pointer_type(tl.uint8)) + at, live & inline & (at >= 0) & (at < size), 0
        )
        payload |= given.to(tl.int32) << 8 * byte
    target = ring + ((index * BLOCK_WORDS + word) & (BLOCKS * BLOCK_WORDS - 1))
    tl.store(target, tl.where(inline & (data > 0), payload, _swapped(fields)), live & (word < 4 * segments))

    tl.store(posted, fitting)
    if fitting > 0:
        head += tl.sum(tl.where(last, ends, 0))
        low = _swapped(tl.sum(tl.where(last, control, 0))).to(tl.int64) & 0xFFFFFFFF
        high = _swapped(number << 8 | tl.sum(tl.where(last, segments, 0))).to(tl.int64)
        publish_to_host(record + 1, _swapped(head & 0xFFFF))
        publish_to_host(doorbell, high << 32 | low)
        tl.store(counts, head)


@kernel
def _poll(
    entries: tensor, record: tensor, ring: tensor, counts: tensor, found: tensor, count: tensor,
    ENTRIES: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    retired, read, seen, going = tl.load(counts + 1), tl.load(counts + 2), 0, True
    while going & (seen < ENTRIES):
        entry = entries + BLOCK_WORDS * (read & (ENTRIES - 1))
        tail = _swapped(acquire(entry + 15, "sys"))
        opcode, request = tail >> 4 & 15, tail >> 16 & 0xFFFF
        going = (opcode != INVALID) & (((tail & 1) == 1) == ((read & ENTRIES) != 0))
        tl.debug_barrier()
        if going:
            row = found + 5 * seen
            tl.store(row, opcode)
            tl.store(row + 1, _swapped(tl.load(entry + 14)) & 0xFFFFFF)
            tl.store(row + 2, request)
            tl.store(row + 3, _swapped(tl.load(entry + 11)))
            tl.store(row + 4, tl.where(opcode >= FIRST_ERROR, _swapped(tl.load(entry + 13)) & 0xFF, 0))
            # A completion retires its request, and all before it.
            segments = _swapped(tl.load(ring + BLOCK_WORDS * (request & (BLOCKS - 1)) + 1)) & 0xFF
            retired += ((request - retired) & 0xFFFF) + (segments + 3) // 4
            read, seen = read + 1, seen + 1
    publish_to_host(record, _swapped(read & 0xFFFFFF))
    tl.store(counts + 1, retired)
    tl.store(counts + 2, read)
    tl.store(count, seen)
