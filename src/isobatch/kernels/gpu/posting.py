"""The GPU's half of the proxy: copying rows to a window, and posting a descriptor for each run of them.

Each program has a ring to itself, so it needs no atomic counter, and looks at the host's progress only when
the ring seems full. csrc/transport/ring.h has the descriptor. Nothing is summed.
"""

import triton.language as tl
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import kernel
from isobatch.kernels.gpu.signals import acquire, await_count, publish_to_host

# After a ring's slots comes a cache line, whose first word counts the descriptors that the host has served.
TAIL_WORDS = constexpr(16)


@kernel
def post(
    words: tensor, window: tensor, puts: tensor, count: int, rings: tensor, heads: tensor, fault: tensor,
    milliseconds: int, SLOTS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """`puts` has rows of (ring, first word of `words`, peer, source, target, bytes, signal).

    Without `rings` it only copies, and has no code to post.
    """
    program, whole = tl.program_id(0), tl.full((), 1, tl.int1)
    if rings is not None:
        ring, head = rings + program * (4 * SLOTS + TAIL_WORDS), tl.load(heads + program)
        served = acquire(ring + 4 * SLOTS, "sys")
    for number in range(count):
        put = puts + 7 * number
        if whole & (tl.load(put) == program):
            first, source, size = tl.load(put + 1), tl.load(put + 3) // 4, tl.load(put + 5).to(tl.int32)
            for start in range(0, size // 4, BLOCK):
                at = start + tl.arange(0, BLOCK)
                tl.store(window + source + at, tl.load(words + first + at, at < size // 4), at < size // 4)
            if rings is not None:
                if head - served >= SLOTS:
                    whole = await_count(ring + 4 * SLOTS, head - SLOTS + 1, milliseconds, "sys")
                    served = acquire(ring + 4 * SLOTS, "sys")
                if whole:
                    slot, lap = ring + 4 * (head & (SLOTS - 1)), head.to(tl.uint32) // SLOTS
                    tl.store(slot, source.to(tl.int32))
                    tl.store(slot + 1, (tl.load(put + 4) // 4).to(tl.int32))
                    tl.store(slot + 2, size)
                    last = tl.load(put + 2) | (tl.load(put + 6) + 1) << 16 | (lap + 1).to(tl.int64) << 24
                    publish_to_host(slot + 3, last.to(tl.int32))
                    head += 1
    if rings is not None:
        tl.debug_barrier()
        tl.store(heads + program, head)
        tl.store(fault, 1, ~whole)
