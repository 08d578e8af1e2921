"""`isobatch stack`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from isobatch.cli.options import printable, value
from isobatch.errors import SetupError, count_of, excerpt, one_of


def stack(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder for the checkpoint.")],
    mixers: Annotated[
        str | None, value("A,B,C", "Default: full,sliding,differential,nsa,gated,hybrid,ssm.")
    ] = None,
    arrangement: Annotated[str | None, value("latin|periodic|banded|alike", "Default: latin.")] = None,
    layers: Annotated[int | None, value("N", "Default: the square of the number of mixers.")] = None,
    width: Annotated[int, value("N", "Of the residual stream.")] = 128,
    segment: Annotated[
        int | None, value("N", "Make a recurrent memory transformer instead, with segments of N tokens.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=NUMBER", help="A field of config.json. It can be repeated."),
    ] = None,
    seed: Annotated[int, value("N", "For the weights.")] = 0,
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
            one_of("A mixer", kind, KINDS)
        one_of("--arrangement", arrangement := arrangement or ARRANGEMENTS[0], ARRANGEMENTS)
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
        name, _, text = setting.partition("=")
        one_of("The field of --set", name, FAMILIES[str(fields["model_type"])].__struct_fields__)
        try:
            fields[name] = json.loads(text)
        except (ValueError, RecursionError):
            raise SetupError(f"--set {name} has the value {excerpt(text)}, which is not a number.") from None
    weights = write_random_model(folder, fields, seed)
    print(printable(f"Wrote {weights:,} random weights to {folder}."))
