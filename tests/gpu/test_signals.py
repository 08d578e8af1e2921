"""Tile signalling and the proxy. The interpreter runs one kernel at a time, so it checks no ordering."""

from contextlib import closing

import numpy as np
import pytest
import torch

from isobatch.bench.gpu.overlap import Ranks, down_of
from isobatch.bench.transport import LINKS, local_endpoints
from isobatch.errors import PlacementError
from isobatch.experts.gpu_return import Return, virtual_windows
from isobatch.kernels.gpu.kernels import GpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.transport.gpu_proxy import GpuProxy
from support.engines import ints

WIDTH = 140
# Empty groups, and groups of a tile's height and of one less and more.
COUNTS = ints([[[0, 3], [63, 0], [0, 0]], [[65, 1], [2, 0], [64, 0]], [[0, 0], [0, 0], [0, 1]]])


def ranks_of(kernels, seconds=10.0):
    return Ranks(
        kernels, down_of(kernels, 2, WIDTH, 24), virtual_windows(kernels.gpu, 3, 70, WIDTH, 2), seconds
    )


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_every_epoch_has_the_plain_products_bits(precision):
    ranks = ranks_of(GpuKernels(numerics_of(precision, device="cuda")))
    for epoch in range(2):
        assert ranks.is_exact(np.roll(COUNTS, epoch, 1), overlap=epoch == 0)


def test_an_epoch_may_wrap(gpu):
    ranks = ranks_of(gpu, 0.05 if not gpu.gpu.is_real else 5)
    for rank in ranks.each:
        rank.epoch.fill_(2**31 - 2)
        rank._window.signals.fill_(2**31 - 2)
    assert ranks.is_exact(COUNTS.clip(0, 1)) and ranks.is_exact(COUNTS.clip(0, 1))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_stale_flag_is_not_taken_for_a_tile(gpu, monkeypatch, frozen):
    ranks, counts = ranks_of(gpu, 0.02), COUNTS.clip(0, 1)
    assert ranks.is_exact(counts)
    monkeypatch.setattr(Return, "produce", lambda *_: None)
    for rank in ranks.each if frozen else ():
        rank.epoch -= 1
    ranks.run(ranks.prepare(counts))
    if frozen:  # The control: with the old epoch, rows that were never made are sent.
        ranks.each[0].check()
        return
    for rank, late in ((0, "its own experts"), (2, "another rank")):
        with pytest.raises(PlacementError, match=f"Rank {rank} waited 0.02 s for {late}"):
            ranks.each[rank].check()


def test_rows_past_a_window_are_refused(gpu):
    with pytest.raises(PlacementError, match="more rows than its window"):
        ranks_of(gpu).prepare(COUNTS * 2)


@pytest.mark.parametrize("host", LINKS.values(), ids=LINKS)
def test_puts_arrive_whole_through_many_laps_of_a_ring(gpu, host):
    sizes = np.random.default_rng(0).integers(0, 9, 40) * 4
    words, firsts = torch.arange(1, 400, dtype=torch.int32, device=gpu.gpu.where), sizes.cumsum() - sizes
    puts = [
        (i % 2, at // 4, 1, at, at + 8, size, i % 2)
        for i, (at, size) in enumerate(zip(firsts, sizes, strict=True))
    ]
    with local_endpoints(2, 2, host, 4096) as (own, peer), closing(GpuProxy(gpu.gpu, own, 2, 4)) as proxy:
        proxy.put(words, puts[:9])
        proxy.put(words, puts[9:])
        for signal in (0, 1):
            peer.wait(0, signal, 20)
        assert peer.memory.view(np.int32)[: 3 + sizes.sum() // 4].tolist() == [
            0,
            0,
            *range(1, 1 + sizes.sum() // 4),
            0,
        ]
        proxy.flush()


def test_bad_puts_and_a_proxy_that_stopped(gpu, monkeypatch):
    monkeypatch.setattr("isobatch.machine.deadline", lambda: 0.05)
    words = gpu.gpu.zeros(8, dtype=torch.int32)
    with local_endpoints(2, 1, None, 64) as (own, peer), closing(GpuProxy(gpu.gpu, own, 1, 4)) as proxy:
        for put in ((1, 0, 1, 0, 0, 4, -1), (0, 8, 1, 0, 0, 4, -1), (0, 0, 1, 64, 0, 4, -1)):
            with pytest.raises(ValueError, match="out of bounds"):
                proxy.put(words, [put])
        # The host checks what the GPU cannot. It then serves no more, and the full ring ends the kernel.
        proxy.put(words + 1, [(0, 0, 1, 0, 64, 4, -1)] * 6)
        with pytest.raises(ValueError, match="out of bounds"):
            proxy.flush()
        assert int(proxy._fault) and not peer.memory.any()
