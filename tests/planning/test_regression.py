import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import HuberRegressor

from isobatch import SetupError
from isobatch.planning import list_regression
from isobatch.planning.cost.regression import multifilter

FEATURES, BATCHES, SHARE, NOISE = 8, 200, 0.25, 0.1
FOUR, DECOY, ALL = [0, 1, 2, 3], [0, 1, 1, 1], [0]


def data(pattern, seed, samples=32, noise=lambda rng, shape: rng.normal(0, NOISE, shape), gap=None):
    rng = np.random.default_rng(seed)
    truths = rng.standard_normal((4, FEATURES))
    if gap:
        truths[1] = truths[0] + gap * truths[1] / np.linalg.norm(truths[1])
    x, owners = rng.standard_normal((BATCHES, samples, FEATURES)), np.resize(pattern, BATCHES)
    return x, np.einsum("bsf,bf->bs", x, truths[owners]) + noise(rng, x.shape[:2]), truths, owners


def error(found, truth):
    return min((np.linalg.norm(each.weights - truth) for each in found), default=np.inf)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("pattern", [FOUR, DECOY])
def test_every_component_is_in_a_short_list_and_no_single_fit_finds_the_minority(pattern, seed):
    x, y, truths, _ = data(pattern, seed)
    found = list_regression(x, y, SHARE, NOISE)
    assert len(found) <= 8 and all(error(found, truths[i]) < 0.015 for i in pattern)
    rows = x.reshape(-1, FEATURES), y.ravel()
    for single in (np.linalg.lstsq(*rows)[0], HuberRegressor().fit(*rows).coef_):
        assert np.linalg.norm(single - truths[0]) > 1


def test_genuine_batches_give_least_squares():
    x, y, *_ = data(ALL, 0)
    (found,) = list_regression(x, y, SHARE, NOISE)
    assert found.weights == pytest.approx(np.linalg.lstsq(x.reshape(-1, FEATURES), y.ravel())[0], abs=1e-4)


def test_heavy_tails_huge_covariates_and_a_close_decoy():
    x, y, truths, _ = data(FOUR, 0, noise=lambda rng, shape: rng.standard_t(3, shape) * NOISE / 3**0.5)
    assert error(list_regression(x, y, SHARE, NOISE), truths[0]) < 0.015
    x, y, truths, owners = data(DECOY, 1)
    design = x[0].copy()
    x[owners > 0] *= 1000
    assert error(list_regression(x, y, SHARE, NOISE, design), truths[0]) < 0.015
    x, y, truths, _ = data(DECOY, 2, gap=0.2)
    assert error(list_regression(x, y, SHARE, NOISE), truths[0]) < 0.05


def test_the_error_falls_with_the_root_of_the_samples():
    def mean_error(samples):
        cases = [data(DECOY, seed, samples) for seed in range(6)]
        return np.mean([error(list_regression(x, y, SHARE, NOISE), truths[0]) for x, y, truths, _ in cases])

    assert 2.7 < mean_error(16) / mean_error(256) < 6


def test_control_shuffled_samples_cannot_be_told_apart():
    x, y, truths, _ = data(FOUR, 0)
    order = np.random.default_rng(0).permutation(y.size)
    x, y = x.reshape(-1, FEATURES)[order].reshape(x.shape), y.ravel()[order].reshape(y.shape)
    assert error(list_regression(x, y, SHARE, NOISE), truths[0]) > 1


def test_the_list_is_bounded_when_every_batch_differs():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((BATCHES, 32, 2))
    y = np.einsum("bsf,bf->bs", x, rng.standard_normal((BATCHES, 2)) * 10)
    assert len(list_regression(x, y, 0.5, NOISE)) <= 16


@given(
    st.lists(st.tuples(st.integers(-50, 50), st.sampled_from([0, 0.3, 1])), max_size=40), st.floats(0, 500)
)
def test_a_filter_step_drops_a_batch_and_never_grows_the_sum_of_squares(batches, allowed):
    scores, cluster = np.transpose([(-1.0, 1), (1, 1), *batches])
    children = multifilter(scores, cluster, SHARE, allowed)
    assert sum(child.sum() ** 2 for child in children) <= cluster.sum() ** 2 * (1 + 1e-9)
    assert all(np.count_nonzero(child) < np.count_nonzero(cluster) for child in children)


def test_collinear_features_of_any_scale():
    x, y, truths, _ = data(DECOY, 0)
    wide = np.concatenate([x * np.logspace(-4, 4, FEATURES), x[..., :1], 0 * x[..., :1]], axis=2)
    found = list_regression(wide, y, SHARE, NOISE)
    assert min(np.abs(wide[0] @ each.weights - x[0] @ truths[0]).max() for each in found) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1.0]], [[1.0]], 0.5, 1), "x is"),
        (([[[1.0]]], [[1.0, 2.0]], 0.5, 1), "y must be"),
        (([[[np.nan]]], [[1.0]], 0.5, 1), "not finite"),
        (([[[1.0]]], [[1.0]], 0, 1), "share is 0"),
        (([[[1.0]]], [[1.0]], 0.5, "1"), "noise is"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(SetupError, match=message):
        list_regression(*arguments)
