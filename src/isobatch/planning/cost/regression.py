"""Linear regression from batches of which most may be wrong.

After Das, Jain, Kong and Sen, "Efficient List-Decodable Regression using Batches" (ICML 2023). We had only
its abstract and opening, so this is a reconstruction, and the constants are ours.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from isobatch.planning.arrays import Reals, number_of, reals_of, require

# Residuals are clipped at this many times their usual size.
CLIP = 4.0
MOST_CUTS, MOST_CLUSTERS, MOST_REFITS = 256, 20_000, 50


class Candidate(NamedTuple):
    weights: Reals
    batches: Reals
    """How far each batch counts towards it, from 0 to 1."""


def list_regression(
    x: ArrayLike,
    y: ArrayLike,
    share: float,
    noise: float,
    design: ArrayLike | None = None,
    *,
    slack: float = 4.0,
) -> list[Candidate]:
    """At most 4 / share² fits, the heaviest first. One is close to the genuine batches' weights.

    `x` is [batches, samples, features] and `y` is [batches, samples]. At least `share` of the batches are
    genuine, with a standard deviation of at most `noise`. The list can be empty if either is untrue.
    `design` is [rows, features] of genuine covariates, for whitening, where `x` itself is suspect.
    The batches of one fit may vary `slack` times as much as genuine ones should. Short batches need less.
    """
    x, y = reals_of("x", x, 3), reals_of("y", y, 2)
    require(x.shape[:2] == y.shape, f"x is {list(x.shape)}, so y must be {list(x.shape[:2])}.")
    share, noise = number_of("share", share, 1e-3, 1), number_of("noise", noise, 1e-100)
    design = x.reshape(-1, x.shape[2]) if design is None else reals_of("design", design, 2)
    require(design.shape[1] == x.shape[2], f"design must have the {x.shape[2]} features of x.")
    whiten = _whitening(design)
    found = sorted(
        _search(x @ whiten, y, share, noise, number_of("slack", slack, 0.1)),
        key=lambda each: -each.batches.sum(),
    )
    kept: list[Candidate] = []
    for each in found:  # Overlapping clusters give near twins.
        if all(np.linalg.norm(each.weights - k.weights) > noise / np.sqrt(y.shape[1]) for k in kept):
            kept.append(each)
    return [Candidate(whiten @ each.weights, each.batches) for each in kept]


def multifilter(scores: Reals, cluster: Reals, share: float, allowed: float) -> list[Reals]:
    """One cluster or two, each without some batch. The squares of their sizes add up to no more than its."""
    live = cluster > 0
    low, high = _quantile(scores, cluster, share / 8), _quantile(scores, cluster, 1 - share / 8)
    distances = np.where(live, scores - scores.clip(low, high), 0) ** 2
    if distances.any() and _variance(scores, cluster * (distances == 0)) <= allowed / 2:
        return [cluster * (1 - distances / distances.max())]
    values, places = np.unique(scores[live], return_inverse=True)
    up_to = np.bincount(places, cluster[live]).cumsum() / cluster.sum()
    cuts = np.unique(np.linspace(0, len(values) - 2, MOST_CUTS).astype(int))
    # One child drops all up to a cut, and the other all after the same cut or a later one.
    first, last = cuts[:, None], cuts[None, :]
    p, q = up_to[first], 1 - up_to[last]
    admissible = (first <= last) & ((1 - p) ** 2 + (1 - q) ** 2 <= 1 + 1e-12)
    merit = np.where(admissible, np.minimum(p, q) * (values[last + 1] - values[first]) ** 2, -1)
    i, j = cuts[list(np.unravel_index(merit.argmax(), merit.shape))]
    return [cluster * (scores > values[i]), cluster * (scores <= values[j])]


def _search(x: Reals, y: Reals, share: float, noise: float, slack: float) -> Iterator[Candidate]:
    (batches, samples), work = y.shape, [np.ones(len(y))]
    for _ in range(MOST_CLUSTERS):
        if not work:
            return
        cluster = work.pop()
        weights, clip = _clipped_fit(x[cluster > 0], y[cluster > 0], cluster[cluster > 0], noise)
        residuals = x @ weights - y
        scores = np.abs(residuals).mean(axis=1)
        level = _quantile(scores, cluster, 1 - share * batches / 4 / cluster.sum())
        allowed = slack * (noise**2 + level**2) / samples
        if _variance(scores, cluster) <= allowed:
            allowed = slack * (noise**2 + np.average(scores, weights=cluster) ** 2) / samples
            gradients = np.einsum("bs,bsf->bf", residuals.clip(-clip, clip), x) / samples
            centred = gradients - np.average(gradients, axis=0, weights=cluster)
            scores = centred @ np.linalg.eigh(centred.T * cluster @ centred)[1][:, -1]
            if _variance(scores, cluster) <= allowed:
                yield Candidate(weights, cluster)
                continue
        work += [c for c in multifilter(scores, cluster, share, allowed) if c.sum() >= share * batches / 2]


def _clipped_fit(x: Reals, y: Reals, cluster: Reals, noise: float) -> tuple[Reals, float]:
    """Huber's fit by reweighted least squares, with the clip lowered for as long as it halves."""
    rows, targets, given = x.reshape(-1, x.shape[2]), y.ravel(), cluster.repeat(y.shape[1])
    clip, sizes = np.inf, np.zeros(len(targets))
    while True:
        for _ in range(MOST_REFITS):
            weighted = rows.T * (given / np.maximum(sizes / clip, 1))
            weights = np.linalg.lstsq(weighted @ rows, weighted @ targets)[0]
            before, sizes = sizes, np.abs(rows @ weights - targets)
            if sizes.max() <= clip == np.inf or np.abs(sizes - before).mean() < noise / 100:
                break
        inner = np.minimum(sizes, clip)
        lower = CLIP * max(np.sqrt(np.average(inner * (sizes - inner / 2), weights=given)), noise)
        if lower >= clip / 2:
            return np.asarray(weights, np.float64), clip
        clip = lower


def _whitening(design: Reals) -> Reals:
    """[features, rank]. Directions that the design does not span are left out."""
    scale = np.abs(design).max(axis=0)
    require(scale.any(), "The covariates are all zero.")
    scale[scale == 0] = 1
    _, sizes, axes = np.linalg.svd(design / scale / np.sqrt(len(design)), full_matrices=False)
    kept = sizes > 1e-10 * sizes[0]
    return np.asarray(axes[kept].T / sizes[kept] / scale[:, None])


def _quantile(values: Reals, weights: Reals, share: float) -> float:
    return float(np.quantile(values[weights > 0], share, weights=weights[weights > 0], method="inverted_cdf"))


def _variance(values: Reals, weights: Reals) -> float:
    return float(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights))
