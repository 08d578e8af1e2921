"""Faults to plant in a layer's output, which an audit must find before its "clean" counts."""

from collections.abc import Callable
from typing import Any

import numpy as np

Fault = Callable[[Any], Any]
BLOCK = 4


def _block_means(x: Any, ahead: int) -> Any:
    blocks = np.arange(len(x)) // BLOCK
    return np.stack([x[blocks == min(block + ahead, blocks[-1])].mean(axis=0) for block in blocks])


def _stale_slot(x: Any) -> Any:
    x = x.copy()
    x[len(x) // 2] += x[-1] / 2
    return x


def _quantised(x: Any) -> Any:
    scale = np.abs(x).mean() or 1
    return np.round(x / scale) * scale


FAULTS: dict[str, Fault] = {
    "a mask that is off by one": lambda x: x + np.vstack([x[1:], x[-1:]]) / 2,
    "a block's mean, seen before the block ends": lambda x: x + _block_means(x, 0) / 2,
    "a scan over the wrong chunk": lambda x: x + _block_means(x, 1) / 2,
    "a selection pooled over all rows": lambda x: x + x[:, np.argsort(x.sum(axis=0))] / 2,
    "normalisation over all rows": lambda x: x - x.mean(axis=0) / 2,
    "experts with a capacity": lambda x: np.where(x < np.median(x, axis=0), x / 2, x),
    "one quantisation scale for all rows": _quantised,
    "a stale cache slot": _stale_slot,
}
