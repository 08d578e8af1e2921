"""`isobatch run`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from isobatch.cli import options
from isobatch.errors import IsobatchError

log = logging.getLogger(__name__)


def run(
    input: Annotated[Path, Argument(metavar="INPUT", help="An OpenAI Batch file (JSONL).")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUTPUT", help="Where the results go (JSONL).")],
    model: options.Model = None,
    revision: options.Revision = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    step_tokens: options.StepTokens = None,
    max_running: options.MaxRunning = None,
    kv_tokens: options.KvTokens = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the rows that name no seed of their own.")] = 0,
    summary: Annotated[Path | None, Option(metavar="FILE", help="Write the job's totals as JSON.")] = None,
    date: Annotated[
        str | None, Option(metavar="YYYY-MM-DD", help="The date that chat templates see.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Discard earlier results and start again.")
    ] = False,
) -> None:
    """Run a batch file. The same command again resumes it.

    Exit status: 0 all rows succeeded; 3 some rows failed; 2 refused before starting; 1 anything else.
    """
    try:
        from isobatch import api

        totals = api.run(
            input,
            output,
            model=model,
            revision=revision,
            date=date,
            seed=seed,
            summary=summary,
            overwrite=overwrite,
            precision=precision,
            device=device,
            threads=threads,
            step_tokens=step_tokens,
            max_running=max_running,
            kv_tokens=kv_tokens,
        )
    except KeyboardInterrupt:
        raise IsobatchError("Interrupted. Finished rows are saved. Run again to carry on.") from None
    counts = {
        "failed": totals.failed,
        "reached their token limit": totals.truncated,
        "resumed": totals.resumed,
    }
    notes = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    log.info(f"{totals.rows:,} rows in {totals.seconds:,.1f} s{notes}. Results are in {output}")
    raise Exit(3 if totals.failed else 0)
