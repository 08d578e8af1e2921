"""`isobatch run`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from isobatch.cli import options
from isobatch.errors import IsobatchError, SetupError

if TYPE_CHECKING:
    from isobatch.jobs.preview import Preview

log = logging.getLogger(__name__)


def _value(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


@options.with_engine_options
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
    prompt: Annotated[
        str | None, _value("TEMPLATE", "Asked of each row of a table. {column} is its cell.")
    ] = None,
    prompt_file: Annotated[str | None, _value("FILE", "The template, from a file.")] = None,
    system: Annotated[str | None, _value("TEXT", "A system message.")] = None,
    labels: Annotated[str | None, _value("A,B,C", "Choose among these, with a probability for each.")] = None,
    schema: Annotated[str | None, _value("FILE", "Answer in JSON that fits this JSON Schema.")] = None,
    expand: Annotated[
        bool, Option("--expand", help="Add a typed column for each field of the schema.")
    ] = False,
    embed: Annotated[bool, Option("--embed", help="Give the text's embedding.")] = False,
    max_tokens: Annotated[int | None, _value("N", "The longest answer. Default: 1,024.")] = None,
    temperature: Annotated[float | None, _value("T", "Default: 0, which is greedy.")] = None,
    stop: Annotated[list[str] | None, _value("TEXT", "End the answer before this. May be repeated.")] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut cells that are too long for the model.")
    ] = False,
    no_thinking: Annotated[
        bool, Option("--no-thinking", help="Have a reasoning model answer at once.")
    ] = False,
    pack: Annotated[
        int | None,
        _value("N", "With --labels, put N rows in a prompt. This is outside the same-bits promise."),
    ] = None,
    rounds: Annotated[
        int | None, _value("K", "Orders in which a pack is asked, for a vote. Default: 5.")
    ] = None,
    confidence: Annotated[
        float | None, _value("P", "A packed answer is confident above this probability. Default: 0.8.")
    ] = None,
    no_early_stop: Annotated[
        bool, Option("--no-early-stop", help="Keep asking rows that were confident twice.")
    ] = False,
    guard: Annotated[
        str | None,
        _value("PROBE", "Run the rows of a pack alone if this probe from `audit prompts` flags it."),
    ] = None,
    output_column: Annotated[str | None, _value("NAME", "The answer's column. Default: output.")] = None,
    encoding: Annotated[str | None, _value("NAME", "The input's encoding, such as shift_jis.")] = None,
    delimiter: Annotated[str | None, _value("C", "What separates the cells of a CSV file.")] = None,
    sheet: Annotated[str | None, _value("NAME", "The sheet of a workbook.")] = None,
    records: Annotated[
        str | None, _value("A.B", "The keys that lead to the rows of a JSON document.")
    ] = None,
    limit: Annotated[
        int | None, _value("N", "Run the first N rows. A full run carries on from them.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show a prompt and count tokens. Run nothing.")
    ] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the rows that failed again.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Discard earlier results and start again.")
    ] = False,
    seed: Annotated[int, _value("N", "Seeds the rows that name no seed of their own.")] = 0,
    summary: Annotated[Path | None, _value("FILE", "Write the job's totals as JSON.")] = None,
    date: Annotated[str | None, _value("YYYY-MM-DD", "The date that chat templates see.")] = None,
    workers: Annotated[
        int | None, _value("N", "Run N engines on Ray. Default with an address: one a node.")
    ] = None,
    ray_address: Annotated[
        str | None, _value("ADDRESS", "A Ray cluster for the workers or ranks: auto or HOST:PORT.")
    ] = None,
    *,
    engine: dict[str, Any],
) -> None:
    """Run a Batch file, or ask a question of each row of a table. The same command again resumes.

    Exit status: 0 all rows succeeded; 3 some rows failed; 2 refused before starting; 1 anything else.
    """
    keywords = dict(locals())  # The API's keywords are these parameters.
    for name in ("input", "output", "no_thinking", "no_early_stop", "dry_run", "engine"):
        del keywords[name]
    keywords |= engine | {"thinking": not no_thinking, "early_stop": not no_early_stop}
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
        "flagged and run alone": totals.flagged,
        "resumed": totals.resumed,
    }
    notes = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    log.info(f"{totals.rows:,} rows in {totals.seconds:,.1f} s{notes}. Results are in {place_of(output)}")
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
