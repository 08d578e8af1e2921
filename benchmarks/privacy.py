#!/usr/bin/env python3
"""Draw the error of a private MaxSum against the horizon, for the tree and for recomputation.

privacy.py [OUT.svg]        (needs matplotlib; the default is docs/papers/privacy.svg)
"""

import sys
from pathlib import Path
from random import Random

import matplotlib.pyplot as plt
import numpy as np

from isobatch.privacy.choice import best_recomputation
from isobatch.privacy.mechanism import Mechanism, Query
from isobatch.privacy.records import Records
from isobatch.privacy.sampler import Sampler
from isobatch.privacy.tree import Tree

RHO = 0.5
SIZES = (2, 64)
BOUNDED = [2**power for power in range(6, 25)]
MEASURED = [2**power for power in range(6, 17, 2)]
MECHANISMS = {
    "Tree": (lambda query, sampler: Tree(query, 1, sampler), "#1f6fb2"),
    "Recomputation": (best_recomputation, "#c8641e"),
}


def worst_error(mechanism: Mechanism) -> int:
    """Coordinates take turns, each longer than the last, so that the leader keeps changing."""
    size, horizon = mechanism.query.records.size, mechanism.query.horizon
    records, sums, worst = np.eye(size, dtype=int), np.zeros(size, int), 0
    for turn in np.sqrt(np.arange(horizon)).astype(int):
        sums += records[turn % size]
        mechanism.add(records[turn % size])
        worst = max(worst, abs(mechanism.read()[0] - int(sums.max())))
    return worst


def main(picture: str | Path = Path(__file__).parents[1] / "docs/papers/privacy.svg") -> None:
    sampler = Sampler(Random(0).randbytes)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "privacy", "font.size": 9})
    figure, panels = plt.subplots(1, len(SIZES), sharey=True, figsize=(8, 3.2), layout="constrained")
    for panel, size in zip(panels, SIZES, strict=True):
        queries = {horizon: Query("max", Records(size, 1, size), horizon, RHO) for horizon in BOUNDED}
        for name, (make, colour) in MECHANISMS.items():
            bounds = [make(query, sampler).error_bound for query in queries.values()]
            errors = [worst_error(make(queries[horizon], sampler)) for horizon in MEASURED]
            panel.loglog(BOUNDED, bounds, color=colour, label=f"{name}, 95% bound")
            panel.loglog(MEASURED, errors, "o", color=colour, markersize=4, label=f"{name}, measured")
        panel.set(title=f"{size} sums", xlabel="Horizon, in records")
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.set_xticks([100, 10_000, 1_000_000])
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Worst error of the largest sum")
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
