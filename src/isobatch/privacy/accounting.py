"""Budgets in zero-concentrated differential privacy (zCDP), where costs add. Rounding favours privacy."""

from fractions import Fraction
from math import ceil, isqrt, log, sqrt

# Far more than the floating-point error of `rho_for`.
MARGIN = 1 - 1e-12
# Short fractions keep the sampler fast.
VARIANCE_STEP = Fraction(1, 1024)


def epsilon_for(rho: float, delta: float) -> float:
    return rho + 2 * sqrt(rho * -log(delta))


def rho_for(epsilon: float, delta: float) -> float:
    # (sqrt(epsilon + tail) - sqrt(tail))^2, without the subtraction that loses a small epsilon's digits.
    tail = -log(delta)
    return MARGIN * (epsilon / (sqrt(epsilon + tail) + sqrt(tail))) ** 2


def gaussian_variance(sensitivity_squared: int, rho: Fraction) -> Fraction:
    """The noise that makes a query of this L2 sensitivity cost at most `rho`."""
    return ceil(sensitivity_squared / (2 * rho) / VARIANCE_STEP) * VARIANCE_STEP


def pure_epsilon(rho: Fraction) -> Fraction:
    """sqrt(2 rho), rounded down: a mechanism with this pure epsilon costs at most `rho`."""
    top, bottom = (2 * rho).as_integer_ratio()
    return Fraction(isqrt(top * bottom << 64), bottom << 32)
