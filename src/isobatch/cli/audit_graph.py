"""`isobatch audit graph`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from isobatch.cli import options
from isobatch.cli.options import value
from isobatch.errors import SetupError, count_of, excerpt, need_extra

STATUS = {"isolated": 0, "may leak": 3, "cannot decide": 4}


def graph(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An ONNX file, a Hub name, or OWNER/NAME/FILE.onnx on the Hub.")
    ],
    revision: options.Revision = None,
    batch: Annotated[
        list[int] | None, value("N", "A batch size to prove. May be repeated. Default: two.")
    ] = None,
    dim: Annotated[
        list[str] | None, value("NAME=N", "The size of an open dimension. May be repeated.")
    ] = None,
    batch_axis: Annotated[
        list[str] | None,
        value("[NAME=]AXIS", "Of all inputs and outputs, or of one, for which `none` is allowed."),
    ] = None,
    fix: Annotated[
        Path | None, value("OUT.onnx", "Write the graph with a quantisation scale for each row.")
    ] = None,
    witness: Annotated[Path | None, value("FILE.npz", "Save the two batches that show a leak.")] = None,
    no_run: Annotated[
        bool, Option("--no-run", help="Only prove. Never give the graph to onnxruntime.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Prove that no row of an ONNX graph's batch can reach another, whatever the inputs."""
    need_extra("The audit of a graph", "audit", "onnx", "onnxruntime")
    from isobatch.audit.graph.binding import Choices
    from isobatch.audit.graph.labels import MOST_ROWS
    from isobatch.audit.graph.report import audit_graph
    from isobatch.audit.graph.text import lines_of

    if witness and no_run:
        raise SetupError("--witness needs to run the graph, which --no-run forbids.")
    axes = dict(text.rpartition("=")[::2] for text in batch_axis or ())
    sizes = dict(text.rpartition("=")[::2] for text in dim or ())
    if "" in sizes:
        raise SetupError(f"--dim is {excerpt(sizes[''])}, but must be NAME=N, such as sequence_length=128.")
    choices = Choices(
        [count_of("batch", size, 2, MOST_ROWS) for size in batch or ()],
        {name: _number("dim", size, 1 << 31) for name, size in sizes.items()},
        {
            name: None if name and axis == "none" else _number("batch-axis", axis, 31)
            for name, axis in axes.items()
        },
    )
    report = audit_graph(model, revision, choices, not no_run, witness, fix)
    options.show(report.as_json(), as_json, lines_of(report))
    raise Exit(STATUS[report.verdict] or (4 if report.fix and not report.fix.path else 0))


def _number(name: str, text: str, most: int) -> int:
    return count_of(
        name, int(text) if text.isascii() and text.isdigit() and len(text) < 20 else text, 0, most
    )
