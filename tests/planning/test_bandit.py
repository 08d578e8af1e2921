import copy

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from isobatch import SetupError
from isobatch.planning import Bandit

ARMS = np.random.default_rng(0).uniform(-2, 2, (300, 2))


def reward(arms):
    return np.sin(2 * arms[:, 0]) * np.cos(arms[:, 1])


def played(arms, pulls, seed=0, **options):
    """The bandit, each batch, and the dictionary's size after it."""
    bandit, rng, batches, sizes = (
        Bandit(arms, noise=0.5, seed=seed, **options),
        np.random.default_rng(seed),
        [],
        [],
    )
    while (left := pulls - bandit.pulls.sum()) > 0:
        batches.append(picks := bandit.ask(int(left)))
        bandit.tell(picks, reward(arms[picks]) + rng.normal(0, 0.5, len(picks)))
        sizes.append(len(bandit.dictionary))
    return bandit, batches, sizes


def plain_batch(bandit, count):
    """The paper's steps with no short cut. Gives the picks, and the scaled variances before each."""
    kernel = RBF(1.0)(ARMS, ARMS[bandit.dictionary])
    sizes, axes = np.linalg.eigh(kernel[bandit.dictionary])
    z = kernel @ (axes / np.sqrt(sizes))
    v, picks, variances = 0.25 * np.eye(len(sizes)) + z.T * bandit.pulls @ z, [], []
    for _ in range(count):
        variances.append((1 - (z * z).sum(axis=1)) / 0.25 + (z @ np.linalg.inv(v) * z).sum(axis=1))
        picks.append(int(np.argmax(bandit.mean + bandit.width * np.sqrt(variances[-1]))))
        v += np.outer(z[picks[-1]], z[picks[-1]])
    return picks, np.array(variances)


def test_with_every_pulled_arm_in_the_dictionary_it_is_the_exact_process():
    bandit, picks = Bandit(ARMS, 0.7, regulariser=0.3), [*range(15), 3, 3]
    rewards = reward(ARMS[picks]) + np.linspace(0, 1, len(picks))
    bandit.tell(picks, rewards)
    exact = GaussianProcessRegressor(RBF(0.7), alpha=0.3, optimizer=None).fit(ARMS[picks], rewards)
    mean, deviation = exact.predict(ARMS, return_std=True)
    assert np.abs(bandit.mean - mean).max() < 1e-8 and np.abs(bandit.variance - deviation**2).max() < 1e-8


def test_an_arm_far_from_the_dictionary_is_still_uncertain():
    bandit = Bandit([[0.0], [50.0]], regulariser=0.5)
    bandit.tell([0] * 10, [0.3] * 10)
    assert bandit.variance[1] == pytest.approx(1) and bandit.ask(1) == [1]


def test_one_arms_batches_double():
    bandit, sizes = Bandit([[0.0]], regulariser=0.5), []
    bandit.tell([0], [0.0])
    for _ in range(4):
        sizes.append(len(picks := bandit.ask(1000)))
        bandit.tell(picks, [0.0] * len(picks))
    assert sizes == [2, 4, 8, 16] and len(bandit.ask(5)) == 5


def test_a_threshold_of_one_is_sequential_unless_workers_wait():
    bandit, batches, _ = played(ARMS, 40, threshold=1)
    assert {len(batch) for batch in batches} == {1} and len(bandit.ask(9, least=3)) == 3


@pytest.mark.parametrize("seed", range(3))
def test_lazy_scoring_picks_the_same_arms_and_variances_fall_slowly(seed):
    bandit, *_ = played(ARMS, 150, seed, threshold=4)
    picks = bandit.ask(1000)
    expected, variances = plain_batch(bandit, len(picks))
    assert picks == expected and len(set(picks)) > 1
    spent = 1 + np.cumsum([0, *variances[0][picks]])
    assert spent[-2] <= 4 < spent[-1]
    assert ((variances[0] / variances).max(axis=1) <= spent[:-1] + 1e-9).all()


def test_a_local_batch_is_never_shorter():
    longer = []
    for pulls in (30, 60, 120, 240):
        bandit, *_ = played(ARMS, pulls)
        local = copy.deepcopy(bandit)
        local._local = True
        short, long = bandit.ask(1000), local.ask(1000)
        assert long[: len(short)] == short
        longer.append(len(long) > len(short))
    assert any(longer)


def test_regret_falls_in_few_batches_with_a_small_dictionary():
    arms = np.random.default_rng(1).uniform(-2, 2, (2000, 2))
    gaps, regrets = reward(arms).max() - reward(arms), []
    for seed in range(10):
        bandit, batches, sizes = played(arms, 2000, seed, exploration=0.25)
        regrets.append(gaps[np.concatenate(batches)])
        halfway = np.searchsorted(np.cumsum([len(batch) for batch in batches]), 1000)
        assert len(batches) < 200 and sizes[-1] < 1.5 * max(sizes[: halfway + 1]) and gaps[bandit.best] < 0.1
    early, late = np.mean(regrets, axis=0).reshape(4, -1).mean(axis=1)[[0, -1]]
    assert late < early / 2 and late < gaps.mean() / 10


def test_the_best_arm_is_not_the_luckiest():
    bandit = Bandit([[0.0], [50.0]])
    bandit.tell([0] * 20 + [1], [1.0] * 20 + [1.5])
    assert bandit.best == 0


@pytest.mark.parametrize(
    ("arms", "rewards"), [([0], [1, 2]), ([300], [1]), ([-1], [1]), ([0.5], [1]), ([0], [np.nan])]
)
def test_refusals(arms, rewards):
    with pytest.raises(SetupError):
        Bandit(ARMS).tell(arms, rewards)
