"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from isobatch.engine.options import EngineOptions
from isobatch.errors import SetupError

Model = Annotated[
    str | None,
    Option(metavar="NAME_OR_DIR", help="A Hub name or a folder. Overrides the model that the rows name."),
]
Revision = Annotated[str | None, Option(metavar="R", help="A branch, tag or commit on the Hub.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Pace = Annotated[
    float | None,
    Option(metavar="MS", help="Release tokens on a fixed schedule, one in each MS milliseconds."),
]
PacePrompt = Annotated[
    int, Option(metavar="N", help="With --pace, the first token waits one slot for each N prompt tokens.")
]

ENGINE = {
    "precision": (str, "auto|f32|bf16|int8", "auto is f32 for an f32 checkpoint and bf16 for any other."),
    "device": (str, "auto|cpu", "Where the model runs."),
    "threads": (int, "N", "Default: one for each usable core."),
    "step_tokens": (int, "N", "The most tokens in one pass through the model."),
    "max_running": (int, "N", "The most sequences in progress at once."),
    "kv_tokens": (int, "N", "Tokens that the KV pool holds. Default: to suit free memory."),
    "expert_memory": (
        str,
        "SIZE",
        "Keep this much of the experts in memory, such as 2GB, and the rest on disk.",
    ),
    "expert_ranks": (int, "N", "Spread the experts over N processes."),
    "expert_overlap": (str, "auto|on|off", "Whether ranks send results while they compute the rest."),
}


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the engine options in place of the parameter `engine`, which gets those that were given."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        engine = {name: value for name in ENGINE if (value := given.pop(name)) is not None}
        command(engine=engine, **given)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "engine"]
    more = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, Option(metavar=metavar, help=help)],
        )
        for name, (kind, metavar, help) in ENGINE.items()
    ]
    gathered.__signature__ = inspect.Signature(own + more)  # type: ignore[attr-defined]
    gathered.__annotations__ = {p.name: p.annotation for p in own + more}
    return gathered


def in_one_process(engine: dict[str, Any]) -> EngineOptions:
    if (settings := EngineOptions(**engine)).ranks > 1:
        raise SetupError("This command runs its model in one process, so it cannot take --expert-ranks.")
    return settings


def printable(text: str, keep: str = "") -> str:
    """What we print quotes users' files, which must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
