"""`isobatch plan`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from isobatch.cli import options
from isobatch.cli.job_options import with_job_options
from isobatch.cli.options import value
from isobatch.errors import SetupError, need_extra

PICTURES = (".png", ".svg", ".pdf")


@options.with_engine_options
@with_job_options
def plan(
    input: Annotated[
        str | None, Argument(metavar="INPUT", help="A Batch file or a table, as for `run`.")
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    rows: Annotated[float | None, value("N", "Plan for so many rows like these, such as 1e9.")] = None,
    workers: Annotated[int | None, value("N", "Plan for so many machines like this one.")] = None,
    answer_tokens: Annotated[
        int | None, value("N", "A job's usual answer, or a server's limit on answers.")
    ] = None,
    trace: Annotated[
        str | None, value("FILE", "Plan a server, for a table of ContextTokens and GeneratedTokens.")
    ] = None,
    rate: Annotated[float | None, value("R", "Requests a second. Default: the trace's own.")] = None,
    latency: Annotated[
        float | None, value("SECONDS", "Find the replicas with which 95% of requests end this soon.")
    ] = None,
    weight: Annotated[
        float | None, value("W", "Of whole answers against waiting, for the best limit. Default: 0.99.")
    ] = None,
    token_gap: Annotated[float | None, value("MS", "As for `serve`.")] = None,
    requests: Annotated[int | None, value("N", "To simulate our scheduler on. Default: 1,000.")] = None,
    plot: Annotated[Path | None, value("FILE", "Draw the server's plan: .png, .svg or .pdf.")] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Time this machine's steps again.")] = False,
    as_json: options.Json = False,
    *,
    job: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Predict a job's time and memory, or with --trace a server's delays."""
    if (input is None) == (trace is None):
        raise SetupError("Give either a job's INPUT, or --trace FILE for a server.")
    server = {
        "rate": rate,
        "latency": latency,
        "weight": weight,
        "token_gap": token_gap,
        "requests": requests,
    }
    server = {name: given for name, given in server.items() if given is not None}
    common = {"revision": revision, "answer_tokens": answer_tokens, "calibrate": calibrate, **engine}
    from isobatch.planning import commands, text

    if trace is None:
        _refuse(server | {"plot": plot}, "a server, and needs --trace")
        count: Any = int(rows) if rows is not None and rows.is_integer() else rows
        found = commands.plan(input or "", model=model, rows=count, workers=workers, **job, **common)
        options.show(found, as_json, text.job_lines(found))
        return
    seed = job.pop("seed", 0)
    _refuse(job | {"rows": rows, "workers": workers}, "a job, and cannot go with --trace")
    if not model:
        raise SetupError("A trace needs --model, a Hub name or a folder.")
    if plot:
        if plot.suffix.lower() not in PICTURES:
            raise SetupError(f"--plot is {plot}, but must end in one of {', '.join(PICTURES)}.")
        options.check_output(plot, [trace])
        need_extra("The plot", "plan", "matplotlib")
    served = commands.plan_server(trace, model=model, seed=seed, **server, **common)  # type: ignore[arg-type]
    options.show(served, as_json, text.server_lines(served))
    if plot:
        from isobatch.planning.capacity.plot import draw

        draw(served, plot)


def _refuse(given: dict[str, Any], purpose: str) -> None:
    if extra := [name for name, each in given.items() if each is not None]:
        raise SetupError(f"--{extra[0].replace('_', '-')} is for {purpose}.")
