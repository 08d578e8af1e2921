"""Ranking architectures by how well they explain a stream's times. It follows the idea of LeakyLMs.

Each probe's time is a sum of terms that follow from the architecture, with constants fitted on other ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from isobatch.audit.timing.shapes import Shape

Times = NDArray[np.float64]
"""Seconds, [2, prompt lengths]: to the first token, and between later ones."""
# Candidates that fit within this many times the calibration's own error cannot be ruled out.
TOLERANCE = 2.0
LEAST_NOISE = 0.01
# Weights beyond the CPU's cache cost more to fetch. Its size, in weights, is fitted too.
CACHE_SIZES = [2 ** (power / 2) for power in range(38, 56)]


@dataclass(frozen=True)
class Ranking:
    rank: int
    """Of the true shape, from 1."""
    within_noise: int
    """How many candidates fit."""
    error: float
    """The true shape's root mean square error in log time, as a multiple of the calibration's own."""


class TimingModel:
    def __init__(self, lengths: Sequence[int], known: dict[Shape, Times]) -> None:
        self._lengths = lengths
        self._cache = min(
            CACHE_SIZES, key=lambda cache: float(np.square(self._calibrate(known, cache)).sum())
        )
        # Short probes are the noisier, and count for less.
        self._spread = np.sqrt(np.mean(np.square(self._calibrate(known, self._cache)), axis=0)) + LEAST_NOISE
        self.noise = float(self._spread.mean())

    def error(self, shape: Shape, times: Times) -> float:
        return float(np.sqrt(np.mean((self._residuals(shape, times) / self._spread) ** 2)))

    def rank(self, truth: Shape, times: Times, candidates: Sequence[Shape]) -> Ranking:
        errors, own = np.array([self.error(shape, times) for shape in candidates]), self.error(truth, times)
        return Ranking(int((errors <= own).sum()), int((errors <= TOLERANCE).sum()), own)

    def _calibrate(self, known: dict[Shape, Times], cache: float) -> list[Times]:
        """Returns each shape's residuals."""
        self._cache = cache
        terms = [_terms(shape, self._lengths, cache) for shape in known]
        self._constants = [
            _fit(np.concatenate([t[kind] for t in terms]), np.concatenate([t[kind] for t in known.values()]))
            for kind in range(2)
        ]
        return [self._residuals(shape, times) for shape, times in known.items()]

    def _residuals(self, shape: Shape, times: Times) -> Times:
        terms = _terms(shape, self._lengths, self._cache)
        residuals: Times = np.log(
            np.array([t @ c for t, c in zip(terms, self._constants, strict=True)]) / times
        )
        return residuals


def _terms(shape: Shape, lengths: Sequence[int], cache: float) -> tuple[Times, Times]:
    active = shape.attention_weights + shape.slots * shape.expert_weights
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    head, layers, first, later = shape.vocab * shape.hidden, shape.layers, [], []
    uncached = max(0.0, 1 - cache / (layers * shape.layer_weights + head))
    for n in lengths:
        # The last layer's feed-forward block runs on one token only.
        products = n * (layers * active - shape.slots * shape.expert_weights)
        touched = max(shape.experts * (1 - (1 - shape.slots / max(shape.experts, 1)) ** n), 1)
        fetched = layers * (shape.attention_weights + touched * shape.expert_weights)
        first.append(
            [
                1,
                n,
                head,
                layers,
                fetched,
                fetched * uncached,
                products,
                n * layers * shape.hidden,
                n * n * layers * queries,
            ]
        )
        later.append(
            [
                1,
                head,
                layers,
                layers * active,
                layers * active * uncached,
                n * layers * keys,
                n * layers * queries,
            ]
        )
    return np.array(first, float), np.array(later, float)


def _fit(terms: Times, times: Times) -> Times:
    """Least squares on relative error, with no constant below zero."""
    relative = terms / times[:, None]
    scale = np.maximum(np.linalg.norm(relative, axis=0), 1)  # A term may be zero throughout.
    constants: Times = nnls(relative / scale, np.ones(len(times)), maxiter=1000)[0] / scale
    return constants
