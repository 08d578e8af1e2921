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


@dataclass(frozen=True)
class Ranking:
    rank: int
    """Of the true shape, from 1."""
    within_noise: int
    """How many candidates fit."""
    error: float
    """The true shape's root mean square error in log time."""


class TimingModel:
    def __init__(self, lengths: Sequence[int], known: dict[Shape, Times]) -> None:
        self._lengths = lengths
        terms = [np.concatenate([_terms(shape, lengths)[kind] for shape in known]) for kind in range(2)]
        self._constants = [
            _fit(terms[kind], np.concatenate([t[kind] for t in known.values()])) for kind in range(2)
        ]
        self.noise = float(
            np.sqrt(np.mean([self.error(shape, times) ** 2 for shape, times in known.items()]))
        )

    def error(self, shape: Shape, times: Times) -> float:
        predicted = [
            terms @ c for terms, c in zip(_terms(shape, self._lengths), self._constants, strict=True)
        ]
        return float(np.sqrt(np.mean(np.log(np.array(predicted) / times) ** 2)))

    def rank(self, truth: Shape, times: Times, candidates: Sequence[Shape]) -> Ranking:
        errors, own = np.array([self.error(shape, times) for shape in candidates]), self.error(truth, times)
        return Ranking(int((errors <= own).sum()), int((errors <= TOLERANCE * self.noise).sum()), own)


def _terms(shape: Shape, lengths: Sequence[int]) -> tuple[Times, Times]:
    active = shape.attention_weights + shape.slots * shape.expert_weights
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    head, layers, first, later = shape.vocab * shape.hidden, shape.layers, [], []
    for n in lengths:
        # The last layer's feed-forward block runs on one token only.
        products = n * (layers * active - shape.slots * shape.expert_weights)
        touched = max(shape.experts * (1 - (1 - shape.slots / max(shape.experts, 1)) ** n), 1)
        fetched = layers * (shape.attention_weights + touched * shape.expert_weights)
        first.append(
            [1, n, head, layers, fetched, products, n * layers * shape.hidden, n * n * layers * queries]
        )
        later.append([1, head, layers, layers * active, n * layers * keys, n * layers * queries])
    return np.array(first, float), np.array(later, float)


def _fit(terms: Times, times: Times) -> Times:
    """Least squares on relative error, with no constant below zero."""
    relative = terms / times[:, None]
    scale = np.linalg.norm(relative, axis=0)
    constants: Times = nnls(relative / scale, np.ones(len(times)), maxiter=1000)[0] / scale
    return constants
