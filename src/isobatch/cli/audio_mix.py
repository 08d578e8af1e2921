"""`isobatch audio mix`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from isobatch.cli import options
from isobatch.cli.audio_options import Overwrite, start_audio
from isobatch.errors import SetupError, count_of, one_of


def mix(
    stems: Annotated[Path, Argument(metavar="STEMS_DIR", help="Each folder in it is a subgroup.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="For the graph, its picture and its mix.")
    ],
    target: Annotated[Path | None, Argument(metavar="[TARGET]", help="The mix to explain.")] = None,
    graph: Annotated[
        Path | None, options.value("FILE", "Render this saved graph, and search nothing.")
    ] = None,
    minutes: Annotated[float, options.value("M", "The longest that the search may take.")] = 10,
    steps: Annotated[int, options.value("N", "The most steps before pruning, and as many after.")] = 6000,
    tolerance: Annotated[float, options.value("T", "How much loss pruning may add.")] = 0.01,
    method: Annotated[
        str, options.value("hybrid|dry-wet|brute-force", "How to choose what to prune.")
    ] = "hybrid",
    rate: Annotated[int, options.value("HZ", "The sample rate of the graph and its mix.")] = 16000,
    seed: Annotated[int, options.value("N", "For the excerpts and the order of trials.")] = 0,
    overwrite: Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Find the few effects that turn stems into their mix."""
    if (target is None) == (graph is None):
        raise SetupError("Give either a TARGET to search for, or a --graph to render.")
    if not (0 < minutes <= 1e6 and 0 <= tolerance <= 1e6):
        raise SetupError("--minutes must be above 0, and --tolerance at least 0.")
    start_audio()
    from isobatch.audio.mix import commands, search
    from isobatch.audio.mix.graph import LEAST_RATE, MOST_RATE

    one_of("--method", method, search.METHODS)
    if graph:
        commands.render_mix(stems, graph, output, overwrite)
        print(
            json.dumps({"mix": str(output / commands.MIX)})
            if as_json
            else options.shown([str(output / commands.MIX)])
        )
        return
    assert target
    settings = search.Settings(
        60 * minutes, count_of("steps", steps), tolerance, method, count_of("seed", seed, 0)
    )
    report = commands.search_mix(
        stems, target, output, count_of("rate", rate, LEAST_RATE, MOST_RATE), settings, overwrite
    )
    lines = [f"{name}: {' > '.join(chain) or 'nothing'}" for name, chain in report.kept.items()]
    lines.append(
        f"{report.pruned_share:.0%} of {report.processors} processors were pruned. Results are in {output}"
    )
    lines.append(
        f"Held-out loss: {report.loss:.3f}, beside {report.full_loss:.3f} before pruning "
        f"and {report.gain_only_loss:.3f} with gain and pan alone"
    )
    options.show(report, as_json, lines)
