"""Options that several commands share."""

from typing import Annotated

from typer import Option

Model = Annotated[
    str | None,
    Option(metavar="NAME_OR_DIR", help="A Hub name or a folder. Overrides the model that the rows name."),
]
Revision = Annotated[str | None, Option(metavar="R", help="A branch, tag or commit on the Hub.")]
Precision = Annotated[
    str,
    Option(metavar="auto|f32|bf16|int8", help="auto is f32 for an f32 checkpoint and bf16 for any other."),
]
Device = Annotated[str, Option(metavar="auto|cpu", help="Where the model runs.")]
Threads = Annotated[int | None, Option(metavar="N", help="Default: one for each usable core.")]
StepTokens = Annotated[int | None, Option(metavar="N", help="The most tokens in one pass through the model.")]
MaxRunning = Annotated[int | None, Option(metavar="N", help="The most sequences in progress at once.")]
KvTokens = Annotated[
    int | None, Option(metavar="N", help="Tokens that the KV pool holds. Default: to suit free memory.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
