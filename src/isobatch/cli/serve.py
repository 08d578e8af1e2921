"""`isobatch serve`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from isobatch.cli import options


@options.with_engine_options
def serve(
    model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A Hub name or a folder.")],
    revision: options.Revision = None,
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", help="0 takes any free port.")] = 8000,
    data: Annotated[Path, Option(metavar="DIR", help="For files, batches and usage.")] = Path(
        "isobatch-data"
    ),
    tenants: Annotated[
        Path | None, Option(metavar="FILE", help="Keys and limits, as `isobatch tenants` writes them.")
    ] = None,
    allow_no_keys: Annotated[
        bool, Option("--allow-no-keys", help="Serve beyond loopback without --tenants.")
    ] = False,
    alias: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name that requests may give the model.")
    ] = None,
    token_gap: Annotated[
        float | None,
        Option(metavar="MS", help="The target time between tokens. Default: --pace, or to suit the model."),
    ] = None,
    pace: options.Pace = None,
    pace_prompt: options.PacePrompt = 16,
    drain: Annotated[
        float, Option(metavar="SECONDS", help="How long requests may go on after SIGTERM.")
    ] = 30,
    batch_hours: Annotated[float, Option(metavar="H", help="When an unfinished batch expires.")] = 24,
    privacy_epsilon: Annotated[float, Option(metavar="E", help="The budget of /v1/statistics.")] = 4,
    privacy_horizon: Annotated[int, Option(metavar="N", help="Requests in one of its epochs.")] = 65536,
    date: Annotated[
        str | None, Option(metavar="YYYY-MM-DD", help="The date that chat templates see.")
    ] = None,
    *,
    engine: dict[str, Any],
) -> None:
    """Serve a model over OpenAI's API, with files and batches, to one user or to several tenants."""
    given = {name: value for name, value in locals().items() if name != "engine"}
    from isobatch import api

    api.serve(**given, **engine)
