"""The report on a graph, for people."""

from collections.abc import Iterator

from isobatch.audit.graph.binding import Binding
from isobatch.audit.graph.proof import Proof
from isobatch.audit.graph.report import Report
from isobatch.errors import plural

MOST_LISTED = 4


def lines_of(report: Report) -> Iterator[str]:
    yield f"{report.model}: {plural(report.nodes, 'node')}, BLAKE3 {report.digest}"
    yield from _proof(report.proof)
    if witness := report.witness:
        size = "" if witness.difference is None else f" by up to {witness.difference:.3g}"
        yield f"  Witness: in onnxruntime, other rows change row {witness.row} of {witness.output}{size}"
    elif report.no_witness:
        yield f"  No witness: {report.no_witness}"
    yield f"Verdict: {report.proof.verdict}"
    if fix := report.fix:
        yield f"Gave {fix.rewritten} quantisations a scale for each row"
        yield from _proof(fix.proof)
        if fix.cosine is not None:
            yield f"  Cosine with the original on a random batch: {fix.cosine:.4f}"
        yield (
            f"Verdict on {fix.path}: isolated" if fix.path else f"Nothing was written, because {fix.problem}"
        )


def _proof(proof: Proof) -> Iterator[str]:
    for binding in proof.shapes:
        yield f"  {'Proved for' if proof.verdict == 'isolated' else 'At'} {_shapes(binding)}"
    for binding in proof.skipped:
        yield f"  Does not run on {_shapes(binding)}"
    inputs = proof.shapes[0].inputs if proof.shapes else {}
    axes = {name: each.batch_axis for name, each in inputs.items()} | proof.output_axes
    for axis in sorted({axis for axis in axes.values() if axis is not None}):
        yield f"  The batch is axis {axis} of {_some([name for name in axes if axes[name] == axis])}"
    if shared := [name for name, each in inputs.items() if each.batch_axis is None]:
        yield f"  Taken to hold no row's data, for lack of a batch axis: {', '.join(shared)}"
    place = f" {proof.node} ({proof.operator})" if proof.node else ""
    if proof.verdict == "cannot decide":
        yield f"  Cannot decide{place}: {proof.reason}"
    elif proof.verdict == "may leak":
        yield f"  First at fault{place or ' is the output'}: {proof.reason}"
        yield f"  Path: {' > '.join(_shortened(proof))}"


def _shapes(binding: Binding) -> str:
    shapes = [f"{name} {each.shape}" for name, each in binding.inputs.items()]
    return f"a batch of {binding.batch}: {_some(shapes)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_LISTED]) + f" and {len(names) - MOST_LISTED} more" * (
        len(names) > MOST_LISTED
    )


def _shortened(proof: Proof) -> Iterator[str]:
    path = proof.path
    near = [0, len(path) - 1, *([path.index(proof.node)] if proof.node in path else [])]
    shown = [len(path) <= 12 or any(abs(i - place) <= 1 for place in near) for i in range(len(path))]
    for i, name in enumerate(path):
        if shown[i] or shown[i - 1]:
            yield name if shown[i] else "..."
