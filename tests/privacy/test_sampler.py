"""The samplers against their exact distributions, and the accounting against known figures."""

import os
from collections import Counter
from fractions import Fraction
from math import exp, sqrt
from random import Random

import numpy as np
import pytest

from isobatch.privacy.accounting import epsilon_for, gaussian_variance, pure_epsilon, rho_for
from isobatch.privacy.sampler import Sampler

DRAWS = 20_000


@pytest.fixture
def sampler():
    return Sampler(Random(0).randbytes)


def fits(samples, weights):
    """Pearson's test, at five deviations. Rare outcomes are pooled."""
    seen, scale = Counter(samples), len(samples) / sum(weights.values())
    cells = [(seen[x], weight * scale) for x, weight in weights.items() if weight * scale >= 10]
    rest = len(samples) - sum(n for n, _ in cells), max(1, len(samples) - sum(e for _, e in cells))
    return sum((n - e) ** 2 / e for n, e in [*cells, rest]) < len(cells) + 5 * sqrt(2 * len(cells))


def bell(variance):
    return {x: exp(-x * x / (2 * variance)) for x in range(-100, 101)}


@pytest.mark.parametrize("variance", [Fraction(1, 3), Fraction(7, 2), Fraction(11), Fraction(100)])
def test_gaussian_has_the_exact_distribution(sampler, variance):
    samples = sampler.gaussian(variance, DRAWS)
    assert fits(samples, bell(variance))
    assert not fits(samples, bell(0.85 * variance))
    assert not fits(samples, bell(1.15 * variance))


def test_rounding_a_continuous_gaussian_is_told_apart():
    assert not fits(np.random.default_rng(0).normal(0, sqrt(1 / 3), DRAWS).round().tolist(), bell(1 / 3))


def test_wide_gaussian_has_random_low_bits(sampler):
    samples = sampler.gaussian(Fraction(10**40 + 1, 3), 5000)
    assert np.std(np.array(samples, float)) == pytest.approx(sqrt(1e40 / 3), rel=0.04)
    even = dict.fromkeys(range(16), 1)
    assert fits([x % 16 for x in samples], even)
    assert not fits([int(float(x)) % 16 for x in samples], even)


@pytest.mark.parametrize(("top", "bottom"), [(0, 1), (1, 3), (255, 256), (1, 1), (12_345, 65_537)])
def test_bernoulli_is_exact_over_every_pair_of_bytes(top, bottom):
    def outcome(pair):
        return Sampler(lambda _: pair.to_bytes(2) + b"\xff").bernoulli(top, bottom)

    # The outcome falls as the random number rises, so where it flips is its probability.
    flip = 65_536 * top // bottom
    assert flip == 0 or outcome(flip - 1)
    assert flip == 65_536 or not outcome(flip)


@pytest.mark.parametrize(("top", "bottom"), [(1, 3), (1, 1), (5, 2)])
def test_bernoulli_exp(sampler, top, bottom):
    samples = [sampler.bernoulli_exp(top, bottom) for _ in range(DRAWS)]
    for factor, right in [(1, True), (1.15, False)]:
        chance = exp(-factor * top / bottom)
        assert fits(samples, {True: chance, False: 1 - chance}) == right


@pytest.mark.parametrize("limit", [1, 3, 256, 300])
def test_below_is_uniform(sampler, limit):
    samples = [sampler.below(limit) for _ in range(DRAWS)]
    assert set(samples) == set(range(limit))
    assert fits(samples, dict.fromkeys(range(limit), 1))


def test_choose_has_the_exact_distribution(sampler):
    scores = [10**12 + gap for gap in (0, 3, 9, 9, -(10**9))]
    samples = [sampler.choose(scores, Fraction(1, 4)) for _ in range(DRAWS)]
    for rate, right in [(0.25, True), (0.28, False)]:
        assert fits(samples, {i: exp(rate * (s - max(scores))) for i, s in enumerate(scores)}) == right


def test_randomness_is_the_operating_systems_by_default():
    assert Sampler.__init__.__defaults__ == (os.urandom,)


def test_known_budgets():
    assert epsilon_for(0.5, 1e-6) == pytest.approx(5.76, abs=0.005)
    assert rho_for(1, 1e-6) == pytest.approx(0.0175, abs=0.00005)


@pytest.mark.parametrize("epsilon", [0.001, 0.3, 4, 1000])
def test_rounding_favours_privacy(epsilon):
    rho = Fraction(rho_for(epsilon, 1e-6))
    assert epsilon * 0.999999 < epsilon_for(float(rho), 1e-6) <= epsilon
    assert rho * 0.999 < 10_000 / (2 * gaussian_variance(10_000, rho)) <= rho
    assert rho * 0.999 < pure_epsilon(rho) ** 2 / 2 <= rho
