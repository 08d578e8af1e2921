"""`isobatch run`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from isobatch.cli import options
from isobatch.cli.job_options import with_job_options
from isobatch.cli.options import value
from isobatch.errors import IsobatchError, SetupError, plural

if TYPE_CHECKING:
    from isobatch.jobs.preview import Preview

log = logging.getLogger(__name__)


@options.with_engine_options
@with_job_options
def run(
    input: Annotated[
        str,
        Argument(
            metavar="INPUT", help="A Batch file or a table: a file, a folder, a quoted pattern or a URI."
        ),
    ],
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", metavar="OUTPUT", help="For a table, a .csv, .tsv, .jsonl or .parquet file."
        ),
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show a prompt and count tokens. Run nothing.")
    ] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the rows that failed again.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Discard earlier results and start again.")
    ] = False,
    summary: Annotated[Path | None, value("FILE", "Write the job's totals as JSON.")] = None,
    workers: Annotated[
        int | None, value("N", "Run N engines on Ray. Default with an address: one a node.")
    ] = None,
    ray_address: Annotated[
        str | None, value("ADDRESS", "A Ray cluster for the workers or ranks: auto or HOST:PORT.")
    ] = None,
    *,
    job: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Run a Batch file, or ask a question of each row of a table. The same command again resumes.

    Exit status: 0 all rows succeeded; 3 some rows failed; 2 refused before starting; 1 anything else.
    """
    keywords = dict(locals())  # The API's keywords are these parameters.
    for name in ("input", "output", "dry_run", "job", "engine"):
        del keywords[name]
    keywords |= job | engine
    try:
        from isobatch import api
        from isobatch.files.places import place_of

        if dry_run:
            _show(api.preview(input, **keywords))
            return
        if output is None:
            raise SetupError("Name the file for the results with --output or -o.")
        totals = api.run(input, output, **keywords)
    except KeyboardInterrupt:
        raise IsobatchError("Interrupted. Finished rows are saved. Run again to carry on.") from None
    counts = {
        "failed": totals.failed,
        "reached their token limit": totals.truncated,
        "cut to fit": totals.truncated_prompts,
        "with a low label_mass": totals.low_label_mass,
        "flagged and run alone": totals.flagged,
        "resumed": totals.resumed,
    }
    notes = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    rows = plural(totals.rows, "row")
    log.info(f"{rows} in {totals.seconds:,.1f} s{notes}. Results are in {place_of(output)}")
    raise Exit(3 if totals.failed else 0)


def _show(preview: "Preview") -> None:
    saved = 1 - preview.computed_prompt_tokens / preview.prompt_tokens if preview.prompt_tokens else 0
    lines = [
        "The first prompt:\n",
        preview.prompt,
        f"\nRows           {preview.rows:,}, of which {preview.failed:,} would fail",
        f"Prompt tokens  {preview.prompt_tokens:,}, and {preview.longest_prompt:,} in the longest",
        f"To compute     {preview.computed_prompt_tokens:,}, since shared prefixes save {saved:.0%}",
        *preview.errors,
    ]
    print(options.printable("\n".join(lines), keep="\n\t"))
