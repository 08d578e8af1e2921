#!/usr/bin/env python3
"""BBKB beside exact GP-UCB on the abalone table: rows are arms, and the count of rings is the reward.

The table is abalone.csv of scikit-lego, or UCI's with a header.
"""

import argparse
import csv
import math
import time
from functools import partial
from pathlib import Path

import numpy as np

from isobatch.planning import Bandit

LENGTH, NOISE, REGULARISER, DELTA = 5.0, 0.1, 0.2, 0.5


def budgeted(
    arms: np.ndarray, rewards: np.ndarray, noise: np.ndarray, first: int, width: float = 1
) -> tuple[list, list]:
    """The picks, and the clock after each."""
    bandit = Bandit(
        arms, LENGTH, NOISE, regulariser=REGULARISER, exploration=width, oversampling=5, seed=first
    )
    picks, clock = [], []
    while len(picks) < len(noise):
        started = clock[-1] if clock else time.perf_counter()
        batch = bandit.ask(len(noise) - len(picks)) if picks else [first]
        bandit.tell(batch, rewards[batch] + noise[len(picks) :][: len(batch)])
        picks += batch
        clock += np.linspace(started, time.perf_counter(), len(batch) + 1)[1:].tolist()
    return picks, clock


def exact(arms: np.ndarray, rewards: np.ndarray, noise: np.ndarray, first: int) -> tuple[list, list]:
    """With rank-one updates, which are the cheapest exact form, and the width that the same theory gives."""
    factor, mean, variance = np.empty((len(noise), len(arms))), np.zeros(len(arms)), np.ones(len(arms))
    picks, clock, information = [], [], 0.0
    for t, error in enumerate(noise):
        width = math.sqrt(REGULARISER) + NOISE * math.sqrt(information - math.log(DELTA))
        picks.append(arm := int(np.argmax(mean + width * np.sqrt(variance / REGULARISER))) if t else first)
        information += math.log1p(variance[arm] / REGULARISER)
        covariance = (
            np.exp(-((arms - arms[arm]) ** 2).sum(axis=1) / (2 * LENGTH**2)) - factor[:t, arm] @ factor[:t]
        )
        size = math.sqrt(variance[arm] + REGULARISER)
        factor[t] = covariance / size
        mean += factor[t] * (rewards[arm] + error - mean[arm]) / size
        variance = (variance - factor[t] ** 2).clip(0)
        clock.append(time.perf_counter())
    return picks, clock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--pulls", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    with args.table.open(newline="") as file:
        table = np.array([["FIM".index(sex), *rest] for sex, *rest in list(csv.reader(file))[1:]], float)
    arms = (table[:, :-1] - table[:, :-1].mean(axis=0)) / table[:, :-1].std(axis=0)
    rewards = (table[:, -1] - table[:, -1].mean()) / np.ptp(table[:, -1])
    print(f"random search: regret {args.pulls * rewards.max():.0f}")
    # BBKB's theory doubles the information in its width, to allow for batches.
    narrow = partial(budgeted, width=math.sqrt(0.5))
    for name, play in (("BBKB", budgeted), ("BBKB at GP-UCB's width", narrow), ("exact GP-UCB", exact)):
        regrets, quarters = [], []
        for seed in range(args.seeds):
            rng, started = np.random.default_rng(seed), time.perf_counter()
            picks, clock = play(arms, rewards, rng.normal(0, NOISE, args.pulls), int(rng.integers(len(arms))))
            regrets.append((rewards.max() - rewards[picks]).sum())
            quarters.append(np.diff([started, *clock]).reshape(4, -1).mean(axis=1))
        each = np.mean(quarters, axis=0)
        print(
            f"{name}: regret {np.mean(regrets):.0f} +- {np.std(regrets) / math.sqrt(args.seeds):.0f} "
            f"in {each.mean() * args.pulls:.3f} s; us a pull by quarter: {(1e6 * each).round()}"
        )


if __name__ == "__main__":
    main()
