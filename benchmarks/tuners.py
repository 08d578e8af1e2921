#!/usr/bin/env python3
"""Time a Batch file under every setting that `isobatch tune` may try, then replay the grid to three searches.

A GRID that exists is not timed again. It needs Optuna.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import optuna

from isobatch import machine
from isobatch.arguments import date_of, job_of
from isobatch.cluster.recipe import Recipe
from isobatch.jobs.tuned import Settings
from isobatch.loading.options import EngineOptions
from isobatch.planning.job.sample import sampled
from isobatch.planning.tuning import tuner
from isobatch.planning.tuning.trials import Defaults, Trials

Pull = Callable[[int], float]
MOST_TRIALS, SEEDS = 40, 100


def record(file: Path, precision: str) -> dict:
    source, task, model = job_of(file, None, None, {}).open()
    options = EngineOptions(precision=precision)
    trials = Trials(Recipe.of(model, None, options, date_of(None), machine.usable_cores()), task)
    with sampled(source, None) as sample:
        defaults, widest = trials.load(), trials.run(Settings(), sample.rows, math.inf).widest
        choices = sorted(
            tuner.choices_for(defaults, options, widest, True), key=lambda each: each.threads or 0
        )
        times = [[each.given(), trials.run(each, sample.rows, math.inf).seconds] for each in choices]
    return {"defaults": defaults, "widest": widest, "times": times}


def bbkb(grid: dict, pull: Pull, seed: int, start: int) -> Iterator[int]:
    """After each trial, a search gives the arm that it would recommend."""
    choices = [Settings(**given) for given, _ in grid["times"]]
    bandit, base = tuner.bandit_for(choices, Defaults(*grid["defaults"]), grid["widest"], seed), pull(start)
    arms, rewards = [start], [0.0]
    while True:
        bandit.tell(arms, rewards)
        yield from [bandit.best] * len(arms)
        arms = bandit.ask(1)
        rewards = tuner.rewards_of([math.exp(pull(arm) - base) for arm in arms])


def tpe(grid: dict, pull: Pull, seed: int, start: int) -> Iterator[int]:
    usual = dict(
        zip(
            Settings.__struct_fields__,
            (grid["defaults"][0], grid["widest"], grid["defaults"][2]),
            strict=True,
        )
    )
    points = [usual | given for given, _ in grid["times"]]
    axes = {name: sorted({point[name] for point in points}) for name in usual}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial({name: values.index(points[start][name]) for name, values in axes.items()})
    while True:
        trial = study.ask()
        arm = points.index(
            {name: axis[trial.suggest_int(name, 0, len(axis) - 1)] for name, axis in axes.items()}
        )
        trial.set_user_attr("arm", arm)
        study.tell(trial, pull(arm))
        yield study.best_trial.user_attrs["arm"]


def at_random(grid: dict, pull: Pull, seed: int, start: int) -> Iterator[int]:
    seen = {}
    for arm in dict.fromkeys([start, *np.random.default_rng(seed).permutation(len(grid["times"])).tolist()]):
        seen[arm] = pull(arm)
        yield max(seen, key=seen.get)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("grid", type=Path)
    parser.add_argument("--precision", default="int8")
    args = parser.parse_args()
    if not args.grid.exists():
        args.grid.write_text(json.dumps(record(args.file, args.precision)))
    grid = json.loads(args.grid.read_text())
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seconds = np.array([seconds for _, seconds in grid["times"]])
    good = seconds <= 1.05 * seconds.min()
    print(
        f"{good.sum()} of {len(good)} settings are within 5% of the best. "
        f"The defaults take {seconds[0] / seconds.min():.2f}x its time."
    )
    for start in (0, int(np.argsort(seconds)[len(seconds) // 2])):
        print("From the defaults:" if not start else "As if the defaults were the median setting:")
        for name, search in (("BBKB", bbkb), ("Optuna's TPE", tpe), ("random", at_random)):
            needed = []
            for seed in range(SEEDS):
                rng = np.random.default_rng(seed)
                picks = search(
                    grid, lambda arm, rng=rng: rng.normal(-math.log(seconds[arm]), tuner.NOISE), seed, start
                )
                needed.append(
                    next((n for n, arm in enumerate(islice(picks, MOST_TRIALS), 1) if good[arm]), math.inf)
                )
            low, median, high = np.quantile(needed, [0.25, 0.5, 0.75], method="lower")
            print(f"  {name}: a median of {median:.0f} trials, with quartiles of {low:.0f} and {high:.0f}")


if __name__ == "__main__":
    main()
