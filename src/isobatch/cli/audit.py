"""`isobatch audit`."""

import json
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer
from typer import Exit, Option

from isobatch.cli import options
from isobatch.cli.audit_graph import graph
from isobatch.cli.audit_prompts import prompts
from isobatch.errors import SetupError, count_of, excerpt, need_extra

audit = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Test that nothing leaks. Exit status: 0 passed; 3 found something; 4 cannot decide.",
)
STATUS = {"passed": 0, "found": 3, "undecided": 4}
audit.command()(graph)
audit.command()(prompts)
PARTS = ["prefix", "architecture", "speculation"]
ENGINES = ["isobatch", "transformers"]


def _add_isolation_audit(kind: Literal["causal", "neighbours"], help: str) -> None:
    @audit.command(kind, help=help)
    @options.with_engine_options
    def command(
        model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A Hub name or a folder.")],
        revision: options.Revision = None,
        runner: Annotated[
            str, Option("--engine", metavar="|".join(ENGINES), help="What runs the model.")
        ] = ENGINES[0],
        tokens: Annotated[
            int | None,
            Option(metavar="N", help="A prompt's length. Default: past the model's windows and chunks."),
        ] = None,
        seed: Annotated[int, Option(metavar="N", help="For the random prompts.")] = 0,
        as_json: options.Json = False,
        *,
        engine: dict[str, Any],
    ) -> None:
        if runner not in ENGINES:
            raise SetupError(f"--engine is {excerpt(runner)}, but must be one of {', '.join(ENGINES)}.")
        count_of("tokens", 32 if tokens is None else tokens, 32, 1 << 14)
        count_of("seed", seed, 0)
        from isobatch.audit.isolation import report, text
        from isobatch.checkpoint.files import ModelFiles

        settings = options.in_one_process(engine)
        found = report.audit(kind, ModelFiles(model, revision), runner, settings, tokens, seed)
        print(json.dumps(asdict(found), indent=2) if as_json else options.shown(text.lines_of(found)))
        raise Exit(STATUS[found.verdict])


_add_isolation_audit("causal", "Find the first layer at which a later token changes an earlier position.")
_add_isolation_audit(
    "neighbours", "Find the first layer at which another request in the batch changes a row."
)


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
    need_extra("The timing audit", "audit", "fastapi", "scipy")
    from isobatch.audit.timing.report import audit_timing
    from isobatch.audit.timing.text import lines_of
    from isobatch.server.settings import Settings

    settings = Settings(
        model=model or "",
        revision=revision,
        engine=options.in_one_process(engine),
        pace=pace,
        pace_prompt=pace_prompt,
    )
    report = audit_timing(settings, only or PARTS, samples, trials)
    print(json.dumps(asdict(report), indent=2) if as_json else "\n".join(lines_of(report)))
    raise Exit(STATUS[report.verdict])
