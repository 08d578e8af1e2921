"""Bounded int8 and int4: rows that are made to overflow their 16-bit sums do not."""

import numpy as np
import pytest

from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of, splitmix64
from isobatch.kernels.variants import usable_variants
from support.engines import bits, weights

SIGNS = np.array([1 - 2 * (splitmix64(i) >> 63) for i in range(256)])
HADAMARD = np.array([[1 - 2 * ((i & j).bit_count() % 2) for j in range(256)] for i in range(256)])


@pytest.fixture(scope="module")
def mixed():
    """Rows as they are after mixing: every count of large numbers in a group, at and near their limits."""
    rng, rows = np.random.default_rng(0), []
    places = np.argsort(np.arange(32) // 2 % 2, kind="stable")  # One half of the group comes first.
    for count in range(1, 33):
        for spread in (0, 0.02, 0.3):
            for order in (places, rng.permutation(32)):
                (row := np.zeros(256))[order[:count]] = 1 - spread * rng.random(count)
                rows += [row, -row, row * rng.choice([-1, 1], 256)]
    return np.array(rows)


def product(x, weight, isa, version=2, format=None):
    numerics = numerics_of("int8", version)
    kernels = CpuKernels(numerics._replace(weights=format or numerics.weights), 1, isa)
    return kernels.linear(x, kernels.matrix(weights(weight)))


@pytest.mark.parametrize("isa", usable_variants())
@pytest.mark.parametrize(("format", "error"), [("int8_bounded", 0.02), ("int4", 0.2)])
def test_no_sum_saturates_or_wraps(mixed, isa, format, error):
    rows = (mixed @ HADAMARD * SIGNS / 16).astype(np.float32)
    found, exact = product(rows, rows, isa, format=format), mixed @ mixed.T
    assert bits(found) == bits(product(rows, rows, "portable", format=format))
    assert np.abs(found - exact).max() < error * exact.max()


def test_control_plain_int8_would_overflow_on_those_rows(mixed):
    rows = (mixed[::8] @ HADAMARD * SIGNS / 16).astype(np.float32)
    sums = product(rows, rows, "portable", 1) * 127**2
    assert np.abs(sums).max() > 10 * 2**15


def test_the_bounds_cost_a_quarter_more_error_at_most(normal):
    x, weight = normal(64, 1024), normal(64, 1024)
    plain, bounded = (np.std(product(x, weight, usable_variants()[0], v) - x @ weight.T) for v in (1, 2))
    assert plain < bounded < 1.25 * plain
