"""The kernels of the newer mixers against their float64 references, at sizes with every kind of tail."""

import numpy as np
import pytest

from isobatch.kernels.interface import Recurrence
from support.engines import bits, ints, step_of
from support.reference import ReferenceKernels

reference = ReferenceKernels()
# The second run starts from the first's result, and the fourth overwrites that afterwards.
RUNS = ints([(9, -1, 1), (1, 1, 0), (4, 0, 0), (6, 1, 1), (3, -1, 2)])


def close(got, expected, error):
    assert np.abs(got - expected).max() < error * np.abs(expected).max()


@pytest.mark.parametrize(
    ("heads", "size", "value", "window"), [(6, 24, 24, 1), (4, 16, 70, 17), (8, 576, 512, 64)]
)
def test_windows_sinks_and_other_widths_of_value(cpu, normal, heads, size, value, window):
    step, sinks = step_of((0, 150, range(10)), (0, 3, [10])), normal(heads)
    qkv = normal(153, (heads + 2) * size + 2 * value)
    got, expected = (
        k.attention(qkv, heads, k.pages(11, 2, size, value), k.batch(step), size**-0.5, window, sinks)
        for k in (cpu, reference)
    )
    close(got, expected, {"f32": 2e-6, "int8": 3e-2}.get(cpu.numerics.kv, 1e-2))


@pytest.mark.parametrize(
    "shape", [Recurrence(3, 1, 7, 5), Recurrence(20, 2, 16, 64), Recurrence(4, 2, 9, 40, True)]
)
def test_recurrence(cpu, normal, shape):
    x = normal(23, shape.heads * shape.value_dim + 2 * shape.key_heads * shape.key_dim) / 3
    steps, constants = 3 * normal(23, shape.heads * (1 + shape.corrects)), normal(3, shape.heads)
    got, expected = (
        k.recur(x, steps, constants, shape, k.slots(3, k.state_floats(shape)), k.runs(RUNS))
        for k in (cpu, reference)
    )
    close(got, expected, 2e-6)


@pytest.mark.parametrize(("width", "taps"), [(5, 2), (600, 4)])
def test_convolution(cpu, normal, width, taps):
    x, weights = normal(23, width), normal(taps + 1, width)
    got, expected = (
        k.convolve(k.vector(x), weights, k.slots(3, (taps - 1) * width), k.runs(RUNS))
        for k in (cpu, reference)
    )
    close(got, expected, 1e-6)


def test_a_recycled_slot_leaves_no_trace(cpu, normal):
    shape, x, steps, constants = Recurrence(2, 1, 4, 5, True), normal(23, 18), normal(23, 4), normal(3, 2)
    results = []
    for leftovers in (0, np.nan):
        (state := cpu.slots(3, cpu.state_floats(shape))).fill(leftovers)
        results.append(bits(cpu.recur(x, steps, constants, shape, state, cpu.runs(RUNS))))
    assert results[0] == results[1]
    with pytest.raises(ValueError, match="slot"):
        cpu.recur(x, steps, constants, shape, state[:2], cpu.runs(RUNS))
