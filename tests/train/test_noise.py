"""The noise of private training."""

import os
import random

import pytest
import torch
from scipy import stats

from isobatch.train.noise import with_noise


def test_it_is_normal():
    found = with_noise(torch.full((200_000,), 0.3), 5.0, random.Random(0).randbytes)
    spread = found + torch.rand(len(found), generator=torch.Generator().manual_seed(0)).sub(0.5) / 16
    assert stats.kstest(spread.numpy(), "norm", (0.3, 5)).pvalue > 0.01
    assert stats.kstest(spread.numpy(), "norm", (0.3, 4.9)).pvalue < 1e-4


@pytest.mark.parametrize(("byte", "expected"), [(b"\0", 13.1), (b"\xff", 0)])
def test_the_extreme_draws_are_finite(byte, expected):
    assert float(with_noise(torch.zeros(1), 1.0, lambda size: byte * size)) == pytest.approx(
        expected, abs=0.1
    )


def test_the_last_bits_do_not_tell_what_was_hidden():
    """A plain sum with 1 is a multiple of the spacing of floats near 1, and one with 0 is not."""

    def told_apart(add):
        fine = [
            bool((add(torch.full((1000,), secret).double()) * 2**53).frac().any()) for secret in (0.0, 1.0)
        ]
        return fine[0] != fine[1]

    assert not told_apart(lambda exact: with_noise(exact, 1.0))
    assert told_apart(lambda exact: exact + torch.randn(1000, dtype=torch.float64))


def test_it_comes_from_the_system():
    assert with_noise.__defaults__ == (os.urandom,)
