"""`isobatch audio`."""

import typer

from isobatch.cli.audio_mix import mix
from isobatch.cli.audio_stream import stream, train_stream
from isobatch.cli.audio_voices import separate, train_voices

audio = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Batched tools for sound.")
train = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train models on your own recordings.")
for command in (stream, mix, separate):
    audio.command()(command)
train.command("stream")(train_stream)
train.command("voices")(train_voices)
audio.add_typer(train, name="train")
