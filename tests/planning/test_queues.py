"""Known values of the queueing formulas, and their agreement with simulation."""

import math

import numpy as np
import pytest
from scipy.stats import lognorm

from isobatch import SetupError
from isobatch.planning import Batching, clipping, simulate

LENGTHS = np.arange(1, 30001)
# The paper's answers: the ceiling of a lognormal.
CHANCES = np.diff(lognorm(0.7, scale=math.e**7).cdf(np.arange(30001)))
MIXED = Batching([0, 2, 9, 15], 0.1, 0.2, 0.0025, 0.004, [0.3, 0.4, 0.25, 0.05])
CONSTANT = Batching([0], 0, 1, 0, 0)


def agrees(value, estimate):
    return abs(value - estimate.mean) < 4 * estimate.error < 0.25 * value


def test_the_papers_limits():
    found = clipping(LENGTHS, 1 / 40, 0.0225, limits=[800, 1000, 1600, 2400, 3000], weights=CHANCES)
    assert found.load == pytest.approx([0.4018, 0.4707, 0.6093, 0.6999, 0.7338], abs=1e-4)
    assert found.wait == pytest.approx([5.653, 9.013, 22.340, 42.308, 55.365], abs=1e-3)
    assert 1 - found.clipped[2] == pytest.approx(0.7053, abs=1e-4)


def test_the_best_limit_weighs_what_is_kept_against_the_wait():
    found = clipping(LENGTHS, 1 / 40, 0.0225, limits=np.arange(100, 3001, 100), weights=CHANCES)
    assert [found.best(weight) for weight in (0, 0.995, 1)] == [100, 1600, 3000]
    assert found.kept[15] == pytest.approx(CHANCES @ (np.minimum(LENGTHS, 1600) / LENGTHS), rel=1e-5)
    overloaded = clipping([10, 1000], 1, 0.01, 0.5)
    assert (overloaded.wait[1], overloaded.best(1), clipping([10], 1, 1).best(0.5)) == (math.inf, 10, None)


def test_rare_long_answers_dominate_the_wait():
    found = clipping([10, 1000], 2, 0.01, limits=[1000, 100], weights=[0.99, 0.01])
    assert found.wait == pytest.approx([1.6776, 0.02545], rel=2e-4)
    assert clipping([19.9], 2, 0.01).wait[0] < 0.07  # What the mean length alone would say.


def test_impatient_users():
    def left(limit):
        queue = Batching(np.minimum(LENGTHS, limit), 0, 0, 0.0225, 0, CHANCES)
        return simulate(queue, 1 / 25, 1, patience=60, runs=4).left.mean

    assert left(1300) == pytest.approx(0.12, abs=0.02) and 1 - left(1300) / left(3000) == pytest.approx(
        0.56, abs=0.06
    )


def test_a_batchs_time():
    queue = Batching([0, 2, 8], 0.1, 0.2, 0.025, 0.04)
    assert queue.exits([0, 1, 2]) == pytest.approx([1.42] * 3)
    assert queue.exits([2, 0, 1], elastic=True) == pytest.approx([1.07, 0.50, 0.68])


def test_dynamic_batching_and_its_bound():
    assert CONSTANT.dynamic(1).wait == pytest.approx(0.36553, abs=1e-5)
    linear = Batching([0], 0.1, 1, 0, 0)
    assert [linear.bound(rate) for rate in (0.5, 5)] == pytest.approx([0.3033, 1.0333], abs=1e-4)
    assert [linear.dynamic(rate).wait for rate in (0.5, 5)] == pytest.approx([0.275, 1.03], abs=0.005)
    assert linear.dynamic(10).wait == linear.bound(10) == math.inf


@pytest.mark.parametrize(("rate", "size", "wait"), [(0.5, 1, 0.5), (1, 2, 0.67674), (3, 4, 0.76696)])
def test_fixed_batches_of_constant_time(rate, size, wait):
    assert [CONSTANT.fixed(rate, size).wait, CONSTANT.fixed_at_mean(rate, size)] == pytest.approx(
        [wait] * 2, abs=1e-5
    )
    simulated = simulate(CONSTANT, rate, size, runs=8).wait
    # Equation 25 itself is no wait.
    assert agrees(wait, simulated) and not agrees(wait + 1 - (size - 1) / (2 * rate), simulated)


def test_a_mean_batch_time_understates_the_wait_by_its_variance():
    times = np.array([MIXED.exits([i])[0] for i in range(4)])
    mean = MIXED.shares @ times
    missing = 1.5 * (MIXED.shares @ (times - mean) ** 2) / (2 * (1 - 1.5 * mean))
    assert MIXED.fixed(1.5, 1).wait - MIXED.fixed_at_mean(1.5, 1) == pytest.approx(missing, rel=1e-3)
    assert MIXED.fixed(20, 4).wait == MIXED.fixed_at_mean(20, 4) == math.inf


def test_a_nearly_idle_server():
    queue = Batching(np.arange(30), 1e-3, 0, 1e-5, 2e-4)
    assert 0 <= queue.dynamic(1e-6, elastic=True).wait < 1e-6 and 0 <= queue.fixed(1e-3, 1).wait < 1e-6
    assert queue.dynamic(0.01).total == pytest.approx(queue.mean_time(1), rel=1e-3)


def test_most_queues_values():
    assert MIXED.dynamic(1.5) == pytest.approx((0.07981, 0.43555), abs=1e-5)
    assert MIXED.dynamic(1.5, elastic=True) == pytest.approx((0.07887, 0.42819), abs=1e-5)
    assert MIXED.fixed(1.5, 4) == pytest.approx((1.00438, 1.72221), abs=1e-5)


@pytest.mark.parametrize(("size", "elastic"), [(1, False), (None, False), (None, True), (4, False)])
def test_formulas_agree_with_simulation_for_uneven_prompts(size, elastic):
    rng = np.random.default_rng(0)
    decodes, prefill = rng.lognormal(4, 0.8, 300).astype(int), rng.exponential(0.6, 300)
    queue, rate = Batching(decodes, prefill, 0, 0.001, 0.013), 0.4 if size == 1 else 0.6
    delay = queue.fixed(rate, size) if size else queue.dynamic(rate, elastic)
    found = simulate(queue, rate, size, elastic, runs=8)
    assert agrees(delay.wait, found.wait) and agrees(delay.total, found.total)
    assert not agrees(1.3 * delay.wait, found.wait)
    if size == 1:
        single = clipping(decodes + 1, rate, 0.014, (prefill - 0.014).clip(0))
        assert single.wait[-1] == pytest.approx(delay.wait, rel=0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda: clipping([], 1, 1),
        lambda: clipping([0], 1, 1),
        lambda: clipping([1], -1, 1),
        lambda: clipping([1, 2, 3], 1, [1, 2]),
        lambda: Batching([1], 1, 1, 1, 1, [0]),
        lambda: MIXED.fixed(1, 0),
        lambda: simulate(MIXED, math.nan),
    ],
)
def test_refusals(call):
    with pytest.raises(SetupError):
        call()
