"""`isobatch audio stream`, and the training of its model."""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from isobatch.cli import audio_options, options
from isobatch.cli.audio_options import budget_of, start_audio
from isobatch.cli.options import within
from isobatch.errors import SetupError, count_of


def stream(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A folder from `audio train stream`, or an ACE-Step pipeline.")
    ],
    source: Annotated[
        Path | None, options.value("FILE", "The sound to vary. Without it, all is new.")
    ] = None,
    target: Annotated[
        Path | None, options.value("FILE", "What pull draws towards. Default: the source.")
    ] = None,
    script: Annotated[Path | None, options.value("FILE", "Changes of settings in time, as JSON.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.wav", help="Render to this, and serve no page.")
    ] = None,
    loop: Annotated[float, options.value("S", "The seconds that are looped.")] = 10,
    start: Annotated[float, options.value("S", "Where in the source and target the loop starts.")] = 0,
    depth: Annotated[int, options.value("N", "The slots in the ring.")] = 8,
    steps: Annotated[int, options.value("N", "The steps from noise to a result.")] = 8,
    tick: Annotated[float, options.value("S", "The seconds of sound that a tick plays.")] = 0.12,
    port: Annotated[int, options.value("N", "For the page. 0 takes any that is free.")] = 8765,
    overwrite: audio_options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Play a diffusion model live from a page with sliders, or render a control script."""
    if not output and (script or as_json):
        raise SetupError("--script and --json are for rendering, so they need -o FILE.wav.")
    if output and output.suffix.lower() != ".wav":
        raise SetupError(f"{output} will be a WAV file, so its name must end in .wav.")
    loop, start = within("loop", loop, 0.2, 600), within("start", start, 0, 3600)
    tick, port = within("tick", tick, 0.01, 10), count_of("port", port, 0, 65535)
    start_audio()
    from isobatch.audio.stream.loading import load_model
    from isobatch.audio.stream.page import Page
    from isobatch.audio.stream.player import Player
    from isobatch.audio.stream.rendering import render
    from isobatch.audio.stream.script import Script, read_script
    from isobatch.audio.stream.sources import read_loop
    from isobatch.outputs import check_outputs

    events = read_script(script) if script else Script([])
    if output:
        check_outputs([output], [each for each in (source, target, script) if each], overwrite)
    codec = (loaded := load_model(model)).codec
    stride = max(round(tick * codec.rate / codec.hop), 1)
    player = Player(loaded, read_loop(codec, loop, start, source, target), depth, steps, stride)
    if output:
        report = render(player, events, output)
        line = f"{output}: {report['seconds']:.1f} s, made at {report['times_real_time']:.1f}x real time"
        options.show(report, as_json, [line])
        return
    with Page(player, port) as page, contextlib.suppress(KeyboardInterrupt):
        print(f"Open {page.url} and press Play. Ctrl-C ends it.", flush=True)
        page.serve_forever()


def train_stream(
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A sound file, or a folder of them.")],
    output: audio_options.ModelFolder,
    minutes: audio_options.Minutes = 10,
    steps: audio_options.Steps = None,
    seed: audio_options.Seed = 0,
    overwrite: audio_options.Afresh = False,
    as_json: options.Json = False,
) -> None:
    """Train a small autoencoder and flow model for `audio stream`. Run it again to resume."""
    start_audio()
    from isobatch.audio.stream.learning import learn

    report = learn(audio, output, budget_of(minutes, steps, seed), overwrite)
    lines = [f"{name.replace('_', ' ').capitalize()}: {value}" for name, value in report.items()]
    lines.append(f"Play it with: isobatch audio stream {output}")
    options.show(report, as_json, lines)
