"""`isobatch stack`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from isobatch.cli.options import printable
from isobatch.errors import SetupError, count_of, excerpt


def stack(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder for the checkpoint.")],
    mixers: Annotated[
        str | None, Option(metavar="A,B,C", help="Default: full,sliding,differential,nsa,gated,hybrid,ssm.")
    ] = None,
    arrangement: Annotated[
        str | None, Option(metavar="latin|periodic|banded|alike", help="Default: latin.")
    ] = None,
    layers: Annotated[
        int | None, Option(metavar="N", help="Default: the square of the number of mixers.")
    ] = None,
    width: Annotated[int, Option(metavar="N", help="Of the residual stream.")] = 128,
    segment: Annotated[
        int | None,
        Option(metavar="N", help="Make a recurrent memory transformer instead, with segments of N tokens."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=NUMBER", help="A field of config.json. It can be repeated."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="For the weights.")] = 0,
) -> None:
    """Write a model with random weights and a mixer of choice in each layer, to run, time and audit."""
    from isobatch.bench.random_model import usual_fields, write_random_model
    from isobatch.models.registry import FAMILIES
    from isobatch.models.stack import ARRANGEMENTS, KINDS, arrange

    count_of("layers", 1 if layers is None else layers, most=4096)
    count_of("width", width, 8, 1 << 16)
    count_of("seed", seed, 0)
    if segment is None:
        kinds: list[Any] = list(KINDS) if mixers is None else [kind.strip() for kind in mixers.split(",")]
        for kind in kinds:
            _check("A mixer", kind, KINDS)
        _check("--arrangement", arrangement := arrangement or ARRANGEMENTS[0], ARRANGEMENTS)
        layers = count_of("layers", layers or len(kinds) ** 2, most=4096)
        fields = usual_fields("isobatch_stack", layers, width) | {
            "mixers": arrange(kinds, layers, arrangement)
        }
    elif mixers or arrangement:
        raise SetupError("With --segment all layers are alike, so it takes no --mixers or --arrangement.")
    else:
        fields = usual_fields("isobatch_armt", layers or 8, width) | {
            "segment_size": count_of("segment", segment, most=1 << 16)
        }
        fields |= {"num_memory_tokens": max(segment // 8, 1), "memory_key_size": max(width // 32, 4)}
    for setting in settings or ():
        name, _, value = setting.partition("=")
        _check("The field of --set", name, FAMILIES[str(fields["model_type"])].__struct_fields__)
        try:
            fields[name] = json.loads(value)
        except (ValueError, RecursionError):
            raise SetupError(f"--set {name} has the value {excerpt(value)}, which is not a number.") from None
    weights = write_random_model(folder, fields, seed)
    print(printable(f"Wrote {weights:,} random weights to {folder}."))


def _check(what: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise SetupError(f"{what} is {excerpt(value)}, but must be one of {', '.join(known)}.")
