"""What the audio commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from isobatch.cli import options
from isobatch.errors import count_of

if TYPE_CHECKING:
    from isobatch.audio.training import Budget

Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results.")]
ModelFolder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the checkpoints.")]
Minutes = Annotated[float, options.value("M", "The time for training, counting earlier runs in DIR.")]
Steps = Annotated[
    int | None, options.value("N", "Train for N steps and not for a time, which repeats exactly.")
]
Seed = Annotated[int, options.value("N", "For the first weights and the batches.")]
Afresh = Annotated[bool, Option("--overwrite", help="Start again, and not from the checkpoints in DIR.")]


def start_audio() -> None:
    options.start_torch("This command", "audio", "torch", "av")


def budget_of(minutes: float, steps: int | None, seed: int) -> "Budget":
    from isobatch.audio.training import Budget

    seconds = 60 * options.within("minutes", minutes, 0.001, 1e6)
    return Budget(seconds, None if steps is None else count_of("steps", steps), count_of("seed", seed, 0))
