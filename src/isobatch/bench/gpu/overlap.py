"""Tile signalling between ranks that share one GPU, and the proxy. No epoch is ever tried twice."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isobatch.bench.gpu.findings import Check, Figure, Finding, scaled, seconds_of
from isobatch.bench.transport import local_endpoints
from isobatch.checkpoint.random import RandomTensors
from isobatch.experts.gpu_return import Plan, Return, Window, symmetric_window, virtual_windows
from isobatch.kernels.gpu.kernels import GpuKernels
from isobatch.kernels.gpu.matrices import Matrices
from isobatch.kernels.gpu.operands import Operand
from isobatch.kernels.gpu.sorting import by_expert
from isobatch.kernels.interface import Weights
from isobatch.kernels.numerics import numerics_of
from isobatch.step import Ints
from isobatch.transport.gpu_proxy import GpuProxy

RANKS, EXPERTS, EPOCHS, SECONDS = 2, 4, 3000, 10.0
SENDERS = (2, 4, 8)


class Ranks:
    """All of them in this process. They have the same weights, and each has rows of its own."""

    def __init__(
        self, kernels: GpuKernels, down: Matrices, windows: list[Window], seconds: float = SECONDS
    ) -> None:
        self.kernels, self.down = kernels, down
        producers = max(kernels.gpu.processors // len(windows) - windows[0].signals.shape[1], 1)
        self.each = [
            Return(kernels.gpu, rank, window, producers, seconds) for rank, window in enumerate(windows)
        ]

    def prepare(self, counts: Ints) -> list[tuple[Plan, Operand]]:
        """Fresh rows, since a test that repeats them cannot see a stale signal."""
        kernels, down = self.kernels, self.down
        rows = [torch.randn(int(own.sum()), down.inputs, device=kernels.gpu.where) for own in counts]
        return [
            (rank.plan(counts, down.tile.rows), kernels.products.operands.of(x, kernels.dtype))
            for rank, x in zip(self.each, rows, strict=True)
        ]

    def run(self, work: list[tuple[Plan, Operand]], overlap: bool = True) -> list[tuple[Tensor, Tensor]]:
        """What each rank computed, and what it received."""
        own = [rank.start(*given, self.down, overlap) for rank, given in zip(self.each, work, strict=True)]
        for rank in self.each:
            rank.sent()
        return list(zip(own, [rank.result() for rank in self.each], strict=True))

    def is_exact(self, counts: Ints, overlap: bool = True) -> bool:
        """Whether every owner gets the bits of the ordinary grouped product."""
        gpu, work, totals = self.kernels.gpu, self.prepare(counts), counts.sum(2)
        results, expected = self.run(work, overlap), []
        found = [(own, got.to(gpu.where)) for own, got in results]
        for rank, own, (plan, hidden) in zip(self.each, counts, work, strict=True):
            rank.check()
            experts = np.tile(np.arange(own.shape[1], dtype=np.int32), len(own)).repeat(own.ravel())
            out = gpu.empty(plan.entries, self.down.outputs)
            self.kernels.products.multiply(
                hidden, self.down, out, by_expert(gpu, gpu.upload(experts), own.shape[1])
            )
            expected.append(out.split(own.sum(1).tolist()))
        for owner, (own, got) in enumerate(found):
            pieces = list(got[: totals[:, owner].sum()].split(totals[:, owner].tolist()))
            pieces[owner] = own.split(totals[owner].tolist())[owner]
            if not torch.cat(pieces).equal(torch.cat([each[owner] for each in expected])):
                return False
        return True


def down_of(kernels: GpuKernels, experts: int, width: int, inner: int) -> Matrices:
    weights = [Weights(RandomTensors(expert).take("down", width, inner)) for expert in range(experts)]
    return kernels.matrix_set([kernels.matrix(each) for each in weights])


def overlap(scale: float) -> Iterator[Finding]:
    kernels, rng, group = (
        GpuKernels(numerics_of("bf16", device="cuda")),
        np.random.default_rng(0),
        scaled(1024, scale),
    )
    width, epochs = scaled(2048, scale, 128), scaled(EPOCHS, scale, 3)
    down = down_of(kernels, EXPERTS, width, scaled(2048, scale, 64))
    windows = partial(virtual_windows, kernels.gpu, RANKS, RANKS * EXPERTS * group, width)
    ranks = Ranks(kernels, down, windows(SENDERS[1]))
    draws = (
        rng.integers(max(group // 4, 2), size=(RANKS, RANKS, EXPERTS), dtype=np.int32) for _ in range(epochs)
    )
    yield Check(
        f"signalling: {epochs:,} epochs have the plain product's bits", all(map(ranks.is_exact, draws))
    )
    if not kernels.gpu.is_real:  # It runs one kernel after another, and has no symmetric memory.
        return
    counts = np.full((RANKS, RANKS, EXPERTS), group, np.int32)
    for far, link in ((False, "device memory"), (True, "PCIe")):
        for senders in SENDERS:
            ranks = Ranks(kernels, down, windows(senders, far))
            work = ranks.prepare(counts)
            serial, together = (seconds_of(kernels.gpu, partial(ranks.run, work, on)) for on in (False, True))
            yield Figure(f"overlap beside serial, over {link}, {senders} senders a rank", serial / together)
    first, out = ranks.each[0], kernels.gpu.empty(work[0][0].entries, width)
    flags = kernels.gpu.zeros(len(work[0][0].bands) * width, dtype=torch.int32)
    plain, flagged = (
        seconds_of(kernels.gpu, partial(first.produce, *work[0], down, out, f)) for f in (None, flags)
    )
    yield Figure("the product's time with flags, beside without", flagged / plain)
    yield Figure(
        "planning a layer on the host: ms",
        1e3 * seconds_of(kernels.gpu, lambda: first.plan(counts, down.tile.rows)),
    )
    yield Check(
        "signalling in symmetric memory, with one rank", _in_symmetric_memory(kernels, down, counts[:1, :1])
    )


def _in_symmetric_memory(kernels: GpuKernels, down: Matrices, counts: Ints) -> bool:
    distributed = torch.distributed
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        try:
            window = symmetric_window(
                kernels.gpu, distributed.group.WORLD, int(counts.sum()), down.outputs, 2
            )
            return Ranks(kernels, down, [window]).is_exact(counts)
        finally:
            distributed.destroy_process_group()


def proxy(scale: float) -> Iterator[Finding]:
    gpu, count, words = GpuKernels(numerics_of("bf16", device="cuda")).gpu, scaled(1 << 14, scale, 2), 64
    rows, size = torch.randn(count, words, device=gpu.where), 4 * words
    puts = [(i % 2, i * words, 1, i * size, i * size, size, 0) for i in range(count)]
    with (
        local_endpoints(2, 2, None, count * size) as (own, peer),
        closing(GpuProxy(gpu, own, 2, 8)) as served,
    ):

        def send() -> None:
            served.put(rows, puts)
            served.flush()

        seconds = seconds_of(gpu, send, 1)
        yield Check("proxy: every row arrives", peer.memory.tobytes() == rows.cpu().numpy().tobytes())
        yield Figure("proxy: thousands of puts a second, through rings of 8", 1e-3 * count / seconds)
