"""Checking the arguments of the functions that work on arrays."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isobatch.errors import SetupError, excerpt

Reals = NDArray[np.float64]


def require(condition: object, message: str) -> None:
    if not condition:
        raise SetupError(message)


def reals_of(name: str, values: ArrayLike, rank: int = 1, least: float = -math.inf) -> Reals:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise SetupError(f"{name} must be an array of numbers.") from error
    require(
        array.ndim == rank and array.size,
        f"{name} is {list(array.shape)}, but needs {rank} axes, none empty.",
    )
    require(np.isfinite(array).all(), f"{name} has values that are not finite.")
    require(array.min() >= least, f"{name} has values below {least:g}.")
    return array


def number_of(name: str, value: object, least: float = 0, most: float = 1e100) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not least <= value <= most:
        bounds = f"from {least:g} to {most:g}" if most < 1e100 else f"of {least:g} or more"
        raise SetupError(f"{name} is {excerpt(value)}, but must be a number {bounds}.")
    return float(value)


def each_of(name: str, values: ArrayLike, count: int) -> Reals:
    """One number for each of `count` requests, from one for all or from as many."""
    array = reals_of(name, [values] if np.isscalar(values) else values, least=0)  # type: ignore[arg-type]
    require(len(array) in (1, count), f"{name} must be one number, or {count:,}.")
    return np.broadcast_to(array, count)


def shares_of(weights: ArrayLike | None, count: int) -> Reals:
    array = each_of("weights", 1.0 if weights is None else weights, count)
    require(array.any(), "weights are all zero.")
    return array / float(array.sum())
