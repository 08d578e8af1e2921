"""Threads on NUMA nodes, which here are made up, and traces of a larger pool."""

import os

import numpy as np
import pytest

from isobatch import machine
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import GatedWeights
from isobatch.kernels.numerics import numerics_of
from support.engines import bits, ints, weights

F32, CPUS = numerics_of("f32"), sorted(os.sched_getaffinity(0))
# Every machine has a node 0.
NODES = [(0, CPUS[:1]), (0, CPUS[-1:])]


@pytest.fixture
def results(normal):
    """The matrix and the experts each cover several stripes."""
    x, part = normal(64, 512), weights(normal(8000, 512))
    experts = [GatedWeights(*(weights(w) for w in normal(3, 512, 512))) for _ in range(4)] * 8

    def compute(kernels):
        matrix, chosen = kernels.matrix(part), kernels.expert_set(experts)
        for mapping in kernels.packer.arena.mappings:
            kernels.place(mapping)
        choices = ints(np.arange(128).reshape(64, 2) % 32)
        return bits(kernels.linear(x, matrix)), bits(kernels.experts(x, choices, chosen))

    return compute


def test_nodes_change_no_bit_and_keep_their_threads(results):
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    kernels = CpuKernels(F32, 5, nodes=NODES)
    workers = set(os.listdir("/proc/self/task")) - before  # noqa: PTH208
    assert results(kernels) == results(CpuKernels(F32, 1))
    assert sorted(sorted(os.sched_getaffinity(int(id))) for id in workers) == [CPUS[:1]] * 2 + [CPUS[-1:]] * 2
    assert sorted(os.sched_getaffinity(0)) == CPUS


def test_weights_that_cannot_be_moved_are_reported_and_stay(normal):
    memory = normal(1 << 21).view(np.uint8)
    kept = memory.copy()
    assert not CpuKernels(F32, 2, nodes=[(0, CPUS), (1000, CPUS)]).place(memory)
    assert np.array_equal(memory, kept)


def test_a_trace_cuts_the_work_for_more_threads(results):
    kernels = CpuKernels(F32, 1)
    expected = results(kernels)
    kernels.start_trace(16)
    assert results(kernels) == expected
    calls, work, longest, span = kernels.end_trace()
    assert calls >= 3 and max(longest, work / 16) <= span < work


@pytest.mark.parametrize(
    ("allowed", "threads", "expected"),
    [
        (range(8), 8, [(0, [0, 1, 2, 3]), (2, [4, 5, 6, 7])]),
        (range(2, 6), 3, [(0, [2, 3]), (2, [4, 5])]),
        (range(8), 4, []),
        (range(4), 4, []),
        (range(5), 5, []),
    ],
)
def test_threads_spread_only_over_equal_nodes_that_they_need(
    tmp_path, monkeypatch, allowed, threads, expected
):
    for cpu in range(8):
        (tmp_path / f"sys/devices/system/node/node{cpu // 4 * 2}/cpu{cpu}").mkdir(parents=True)
    (tmp_path / "sys/devices/system/node/node3/cpulist").mkdir(parents=True)  # It has only memory.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert machine.numa_nodes(threads, tmp_path) == expected
