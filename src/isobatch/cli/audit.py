"""`isobatch audit`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Exit, Option

from isobatch.cli import options
from isobatch.errors import SetupError, count_of, excerpt, need_extra

audit = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Test that tenants are kept apart. Exit status: 0 passed; 3 found something; 4 cannot decide.",
)
STATUS = {"passed": 0, "found": 3, "undecided": 4}
PARTS = ["prefix", "architecture", "speculation"]


@audit.command()
@options.with_engine_options
def timing(
    model: Annotated[
        str | None,
        Option(metavar="NAME_OR_DIR", help="A Hub name or a folder. Default: small random models."),
    ] = None,
    revision: options.Revision = None,
    pace: options.Pace = None,
    pace_prompt: options.PacePrompt = 16,
    only: Annotated[list[str] | None, Option(metavar="|".join(PARTS), help="Run only this part.")] = None,
    samples: Annotated[int, Option(metavar="N", help="Timings in each arm of the prefix test.")] = 50,
    trials: Annotated[
        int | None, Option(metavar="N", help="Trials of the architecture. Default: 20, or 3 with --model.")
    ] = None,
    as_json: options.Json = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Start a server on loopback with two test tenants, and see what a clock tells one of them."""
    if unknown := set(only or ()) - set(PARTS):
        raise SetupError(f"--only is {excerpt(min(unknown))}, but must be one of {', '.join(PARTS)}.")
    count_of("samples", samples, 16, 2000)
    count_of("trials", 1 if trials is None else trials, most=100)
    need_extra("The timing audit", "audit", "fastapi", "safetensors", "scipy")
    from isobatch.audit.timing.report import audit_timing
    from isobatch.audit.timing.text import lines_of
    from isobatch.engine.options import EngineOptions
    from isobatch.server.settings import Settings

    settings = Settings(
        model=model or "",
        revision=revision,
        engine=EngineOptions(**engine),
        pace=pace,
        pace_prompt=pace_prompt,
    )
    report = audit_timing(settings, only or PARTS, samples, trials)
    print(json.dumps(asdict(report), indent=2) if as_json else "\n".join(lines_of(report)))
    raise Exit(STATUS[report.verdict])
