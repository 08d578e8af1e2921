"""Fitting the cost of a step to timings, of which most may have been disturbed by other load."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from isobatch.engine.cost import FittedCost, StepCost
from isobatch.loading.saved import write_saved
from isobatch.loading.sizing import LEAST_KV_TOKENS
from isobatch.planning.arrays import Reals
from isobatch.planning.cost.regression import list_regression
from isobatch.planning.cost.timings import Timer, Timing
from isobatch.protocol.service import Service

log = logging.getLogger(__name__)

SECONDS = 35.0
BATCH_STEPS, LEAST_BATCHES, MOST_BATCHES, FRESH_BATCHES = 8, 8, 64, 3
# At least this share of the batches is taken to be quiet, with at most this relative noise.
QUIET_SHARE, NOISE, SLACK = 0.2, 0.08, 2


def calibrate(service: Service) -> FittedCost:
    """Fits the cost, and saves it."""
    log.info(
        "Timing steps of %s on this machine. This is done once, and takes up to a minute.", service.model
    )
    deadline, timer, batches = time.monotonic() + SECONDS, Timer(service), list[list[Timing]]()
    while len(batches) < LEAST_BATCHES or (len(batches) < MOST_BATCHES and time.monotonic() < deadline):
        batches.append(timer.batch(BATCH_STEPS))
    costs = candidates(batches, knots_for(timer.largest), service.engine.config.cost)
    fresh = [timing for _ in range(FRESH_BATCHES) for timing in timer.batch(BATCH_STEPS)]
    cost = min(costs, key=lambda cost: error_of(cost, fresh))
    log.info("On fresh timings, the median error of the step cost is %.0f%%.", 100 * error_of(cost, fresh))
    if error_of(cost, fresh) > 2 * NOISE:
        log.warning("The machine's speed is unsteady. Use --calibrate to time it again when it is quiet.")
    if service.engine.kv_tokens >= LEAST_KV_TOKENS:  # A smaller pool has no room for usual steps.
        write_saved(service.loaded.cost_path, cost)
    return cost


def knots_for(largest: int) -> list[int]:
    return sorted({1} | {size for shift in range(0, 32, 2) if (size := largest >> shift) > 2})


def features(timings: Sequence[Timing], knots: Sequence[int]) -> Reals:
    """A row for each timing, whose product with `FittedCost`'s numbers is its estimate."""
    tokens, keys, outputs, _ = np.transpose(timings)
    hats = [np.interp(tokens, knots, corner) for corner in np.eye(len(knots))]
    return np.stack([*hats, keys, np.minimum(outputs, 1), outputs], axis=1)


def cost_of(weights: Reals, knots: Sequence[int]) -> FittedCost:
    """More work never costs less, whatever the noise says."""
    *curve, per_key, head, per_output = weights.clip(0).tolist()
    times = np.maximum.accumulate(np.maximum(curve, 1e-9)).tolist()
    return FittedCost(list(knots), times, per_key, head, per_output)


def candidates(
    batches: Sequence[Sequence[Timing]], knots: Sequence[int], guess: StepCost
) -> list[FittedCost]:
    """One for each state that the machine was in. Noise grows with the time, so errors are relative."""
    timings = [timing for batch in batches for timing in batch]
    x, seconds = features(timings, knots), np.array([timing.seconds for timing in timings])
    design = x / np.array([guess.seconds(*timing[:3]) for timing in timings])[:, None]
    relative, noise = (x / seconds[:, None]).reshape(len(batches), -1, x.shape[1]), NOISE
    ones = np.ones(relative.shape[:2])
    while not (found := list_regression(relative, ones, QUIET_SHARE, noise, design, slack=SLACK)):
        noise *= 2
    costs = []
    for weights, cluster in found:
        # Relative errors make light of a stall, and a job's time is a sum that has them all.
        counted = cluster.repeat(relative.shape[1])
        estimates = [cost_of(weights, knots).seconds(*timing[:3]) for timing in timings]
        costs.append(cost_of(weights * (counted @ seconds) / (counted @ estimates), knots))
    return costs


def error_of(cost: StepCost, timings: Sequence[Timing]) -> float:
    """The median relative error."""
    return float(np.median([abs(cost.seconds(*timing[:3]) / timing.seconds - 1) for timing in timings]))
