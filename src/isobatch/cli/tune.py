"""`isobatch tune`."""

from typing import Annotated, Any

from typer import Argument

from isobatch.cli import options
from isobatch.cli.job_options import with_job_options
from isobatch.cli.options import value


@options.with_engine_options
@with_job_options
def tune(
    input: Annotated[str, Argument(metavar="INPUT", help="A Batch file or a table, as for `run`.")],
    minutes: Annotated[float, value("M", "About how long to search, without loading.")] = 5,
    model: options.Model = None,
    revision: options.Revision = None,
    workers: Annotated[int | None, value("N", "Run trials side by side, on N engines on Ray.")] = None,
    ray_address: Annotated[str | None, value("ADDRESS", "A Ray cluster: auto or HOST:PORT.")] = None,
    as_json: options.Json = False,
    *,
    job: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Find the fastest settings on a sample of a job, and save them for `run`. No result changes."""
    from isobatch.planning import commands, text

    found = commands.tune(
        input,
        minutes=minutes,
        model=model,
        revision=revision,
        workers=workers,
        ray_address=ray_address,
        **job,
        **engine,
    )
    options.show(found, as_json, text.tuning_lines(found))
