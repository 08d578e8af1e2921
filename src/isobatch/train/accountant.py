"""Privacy for shuffled, disjoint batches, between data sets that differ in the value of one example.

An example is in one step of an epoch, and there moves each of L clipped layers by at most 2C, under noise
of 2C sigma. So E epochs are exactly a Gaussian mechanism with mu = sqrt(L E) / sigma. Nothing is claimed
for the shuffle, so the order need not be secret.
"""

import math
from collections.abc import Callable
from numbers import Real

import torch

from isobatch.errors import SetupError, excerpt

# Above this, the bound would let an example be recognised almost surely.
MEANINGLESS = 20


def epsilon_of(noise: float, epochs: int, layers: int = 1, delta: float = 1e-5) -> float:
    """`layers` is the number of tensors that are clipped apart."""
    return epsilon_at(mu_of(noise, epochs, layers), delta)


def noise_for(epsilon: float, epochs: int, layers: int = 1, delta: float = 1e-5) -> float:
    """The least sigma that keeps so many epochs within epsilon."""
    check_range("epsilon", epsilon, 1e-4, 1e9)
    check_range("delta", delta, 1e-30, 0.5)
    check_range("epochs", epochs, 1, 1e9)
    # A hair more, so that rounding cannot put the last epoch over.
    return (1 + 1e-9) * _least(lambda noise: _delta_at(mu_of(noise, epochs, layers), epsilon) <= delta)


def mu_of(noise: float, epochs: int, layers: int) -> float:
    check_range("noise", noise, 0, 1e12)
    check_range("epochs", epochs, 0, 1e9)
    check_range("layers", layers, 1, 1e9)
    return math.sqrt(layers * epochs) / noise if noise else math.inf if epochs else 0


def epsilon_at(mu: float, delta: float) -> float:
    check_range("delta", delta, 1e-30, 0.5)
    if mu > 1e9:
        return math.inf
    if not mu or _delta_at(mu, 0) <= delta:
        return 0
    return _least(lambda epsilon: _delta_at(mu, epsilon) <= delta)


def check_range(name: str, value: object, least: float, most: float) -> None:
    if not (isinstance(value, Real) and least <= float(value) <= most):
        raise SetupError(f"{name} is {excerpt(value)}, but must be from {least:g} to {most:g}.")


def _delta_at(mu: float, epsilon: float) -> float:
    """Dong, Roth and Su (2022), corollary 2.13, in logarithms since exp(epsilon) may overflow."""
    points = torch.tensor([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu], dtype=torch.float64, device="cpu")
    first, second = torch.special.log_ndtr(points).tolist()
    return -math.exp(first) * math.expm1(min(epsilon + second - first, 0))


def _least(enough: Callable[[float], bool]) -> float:
    """By bisection of the logarithm, from the safe side."""
    low, high = 1e-12, 1e19
    for _ in range(64):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
