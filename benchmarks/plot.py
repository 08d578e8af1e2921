#!/usr/bin/env python3
"""Draw what compare.py wrote to standard error.

plot.py TIMINGS OUT.svg        (needs matplotlib)
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt


def main(timings: str, picture: str) -> None:
    runs: dict[str, list[dict]] = defaultdict(list)
    for line in Path(timings).read_text().splitlines():
        if line.startswith('{"') and '"seconds"' in line:
            ((engine, run),) = json.loads(line).items()
            runs[engine].append(run)
    ours = next(iter(runs.values()))[0]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplots(1, len(ours), sharey=True, figsize=(9.5, 2.6), layout="constrained")
    colours = ["#1f6fb2" if engine.startswith("isobatch") else "#a0a0a0" for engine in runs]
    for panel, name in zip(panels, ours, strict=True):
        seconds = [statistics.median(run[name]["seconds"] for run in each) for each in runs.values()]
        rates = [3.6 * ours[name]["rows"] / time for time in seconds]
        bounds = ["< " if each[0][name].get("stopped") else "" for each in runs.values()]
        bars = panel.barh(list(runs), rates, color=colours)
        panel.bar_label(bars, [f"{b}{rate:.1f}" for b, rate in zip(bounds, rates, strict=True)], padding=2)
        panel.set(title=name, xlim=(0, 1.25 * max(rates)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Thousands of rows an hour", fontsize=9)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
