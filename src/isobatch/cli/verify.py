"""`isobatch verify`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Exit, Option

from isobatch.cli import options
from isobatch.errors import plural


@options.with_engine_options
def verify(
    input: Annotated[str, Argument(metavar="INPUT", help="The job's input.")],
    output: Annotated[str, Argument(metavar="OUTPUT", help="Its output, with the manifest beside it.")],
    sample: Annotated[
        int, Option(metavar="N", help="How many rows to compute again, chosen at random.")
    ] = 20,
    model: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="Where the model is now. Default: where it was.")
    ] = None,
    revision: options.Revision = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="The input's encoding. Default: the one that the job was given."),
    ] = None,
    as_json: options.Json = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Check a job's output, and compute a sample of its rows again, each alone. Any CPU will do.

    Exit status: 0 all is the same; 3 something differs; 2 refused before starting; 1 anything else.
    """
    from isobatch import api

    verdict = api.verify(
        input, output, sample=sample, model=model, revision=revision, encoding=encoding, **engine
    )
    if as_json:
        print(json.dumps(asdict(verdict), indent=2))
    else:
        for problem in verdict.problems:
            print(options.printable(problem))
        outcome = f"Failed, with {plural(verdict.wrong, 'problem')}" if verdict.wrong else "Passed"
        counts = f"{plural(verdict.rows, 'row')} checked, {verdict.recomputed:,} computed again"
        print(f"{outcome}: {counts} on {verdict.isa}.")
    raise Exit(3 if verdict.wrong else 0)
