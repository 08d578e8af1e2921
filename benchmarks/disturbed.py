#!/usr/bin/env python3
"""Fit the step cost while other processes compete during 70% of the batches, and test it on quiet timings."""

import argparse
import random
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
from sklearn.linear_model import HuberRegressor, LinearRegression, RANSACRegressor

import isobatch
from isobatch.planning.cost import calibration
from isobatch.planning.cost.timings import Timer

# One spins, and the other streams through memory.
LOADS = ["while True: pass", "import numpy\nx = numpy.ones(1 << 25)\nwhile True: x += 1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--batches", type=int, default=40)
    args = parser.parse_args()
    service = isobatch.LLM(args.model, precision=args.precision)._service
    timer, draw, batches = Timer(service), random.Random(0), []
    disturbed = set(draw.sample(range(args.batches), round(0.7 * args.batches)))
    with ExitStack() as stack:
        rivals = [stack.enter_context(subprocess.Popen([sys.executable, "-c", code])) for code in LOADS]
        for rival in rivals:
            stack.callback(rival.kill)
        for number in range(args.batches):
            running = draw.choice([rivals[:1], rivals[1:], rivals]) if number in disturbed else []
            for rival in rivals:
                rival.send_signal(signal.SIGCONT if rival in running else signal.SIGSTOP)
            batches.append(timer.batch(calibration.BATCH_STEPS))
    fresh, held_out = ([t for _ in range(n) for t in timer.batch(8)] for n in (calibration.FRESH_BATCHES, 12))
    knots = calibration.knots_for(timer.largest)

    def fitted(model: object, batches: list) -> object:
        """All fit relative errors on the same features."""
        timings = [timing for batch in batches for timing in batch]
        seconds = np.array([timing.seconds for timing in timings])
        x = calibration.features(timings, knots)
        rough = np.array([service.engine.config.cost.seconds(*timing[:3]) for timing in timings])
        scale = np.abs(x / rough[:, None]).max(axis=0)
        model.fit(x / rough[:, None] / scale, seconds / rough)
        return calibration.cost_of(getattr(model, "estimator_", model).coef_ / scale, knots)

    plain = LinearRegression(fit_intercept=False)
    pooled = fitted(plain, batches)
    by_speed = sorted(batches, key=lambda batch: np.mean([t.seconds / pooled.seconds(*t[:3]) for t in batch]))
    listed = calibration.candidates(batches, knots, service.engine.config.cost)
    costs = {
        f"list-decodable, the best of {len(listed)}": min(
            listed, key=lambda c: calibration.error_of(c, fresh)
        ),
        "least squares": pooled,
        "Huber": fitted(HuberRegressor(fit_intercept=False, max_iter=1000), batches),
        "RANSAC": fitted(RANSACRegressor(plain, min_samples=20, max_trials=1000, random_state=0), batches),
        "the fastest fifth of the batches": fitted(plain, by_speed[: args.batches // 5]),
    }
    for name, cost in costs.items():
        errors = [abs(cost.seconds(*timing[:3]) / timing.seconds - 1) for timing in held_out]
        print(f"{name}: mean error {np.mean(errors):.1%}, median {np.median(errors):.1%}")


if __name__ == "__main__":
    main()
