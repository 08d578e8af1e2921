"""The verdict on a graph, and for a leak the node at fault with a path through it."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from onnx import GraphProto, NodeProto

from isobatch.audit.graph.binding import Binder, Binding, Choices, NoBatch
from isobatch.audit.graph.labels import (
    MARKS,
    MOST_ROWS,
    ROWS,
    Labels,
    TooLarge,
    check_size,
    core,
    of_rows,
    per,
    total,
)
from isobatch.audit.graph.loading import Model, all_graphs, reads
from isobatch.audit.graph.walk import Misfit, Scope, Stuck, Walk
from isobatch.errors import excerpt

Verdict = Literal["isolated", "may leak", "cannot decide"]


@dataclass(kw_only=True)
class Proof:
    verdict: Verdict = "isolated"
    node: str | None = None
    """The first at fault, or the one that could not be decided."""
    operator: str | None = None
    reason: str | None = None
    path: list[str] = field(default_factory=list)
    """An input, nodes, and an output."""
    output_axes: dict[str, int | None] = field(default_factory=dict)
    shapes: list[Binding] = field(default_factory=list)
    """Those that were proved, or the one at which it leaks or stops."""
    skipped: list[Binding] = field(default_factory=list)
    """Those that the graph cannot run on."""


def prove(model: Model, choices: Choices, keep: Callable[[Scope], None] = lambda _: None) -> Proof:
    """`keep` is shown the tensors of each walk."""
    try:
        binder = Binder(model.proto.graph, choices)
        bindings = list(binder.bindings())
        if bindings[0].batch > MOST_ROWS:
            raise NoBatch(f"its batch has more than {MOST_ROWS:,} rows")
    except NoBatch as error:
        return Proof(verdict="cannot decide", reason=str(error))
    proof, undecided, misfits = Proof(), list[Proof](), list[Proof]()
    for binding in bindings:
        try:
            found = _prove_one(model, binder, binding, keep)
        except Stuck as stuck:
            hint = ". If the shapes are at fault, --dim and --batch set them" * isinstance(stuck, Misfit)
            found = _at(stuck.node, verdict="cannot decide", reason=f"{stuck}{hint}", shapes=[binding])
            (misfits if hint else undecided).append(found)
            continue
        if found.verdict != "isolated":
            if found.verdict == "may leak":
                return found
            undecided.append(found)
        proof.shapes.append(binding)
        proof.output_axes = found.output_axes
    proof.skipped = [binding for each in misfits for binding in each.shapes]
    proved = {part for binding in proof.shapes for part in _covered(binding)}
    undecided += [each for each in misfits if _covered(each.shapes[0]) - proved]
    return undecided[0] if undecided else proof


def _covered(binding: Binding) -> set[int | str]:
    """Its batch size, and the inputs that hold anything. Shapes may be skipped only if others cover these."""
    return {binding.batch, *(name for name, each in binding.inputs.items() if all(each.shape))}


def label_of(node: NodeProto) -> str:
    return str(node.name or f"{node.op_type} -> {next(filter(None, node.output))}")


def _at(node: NodeProto | None, **fields: object) -> Proof:
    place = {"node": label_of(node), "operator": node.op_type} if node else {}
    return Proof(**place, **fields)  # type: ignore[arg-type]


def _prove_one(model: Model, binder: Binder, binding: Binding, keep: Callable[[Scope], None]) -> Proof:
    graph, walk, batch = model.proto.graph, Walk(model.opset), binding.batch
    try:
        inputs = {name: each.tensor(batch) for name, each in binding.inputs.items()}
    except (TooLarge, ValueError):
        return Proof(verdict="cannot decide", reason="an input is too large", shapes=[binding])
    scope = walk.through(graph, inputs)
    keep(scope)
    axes = {each.name: binder.output_axis(each.name, scope[each.name].shape, batch) for each in graph.output}
    try:
        foreign = {name: _foreign(scope[name].labels, axis, batch) for name, axis in axes.items()}
    except TooLarge as error:
        return Proof(verdict="cannot decide", reason=f"an output is too large: {error}", shapes=[binding])
    if not any(foreign.values()):
        return Proof(output_axes=axes)
    bit = next((bit for bit, mark in enumerate(MARKS) if any(each & mark for each in foreign.values())), None)
    if bit is None:
        output = next(name for name, labels in foreign.items() if labels)
        fault = _first_to_move(graph, scope, output, batch)
        reason, trail = "it moves a row's data to another row's place", ROWS
    else:
        output = next(name for name, labels in foreign.items() if labels & MARKS[bit])
        fault, reason, trail = walk.mixers[bit], "it mixes rows", MARKS[bit]
    if axes[output] is None:
        reason += f", and the output {excerpt(output)} has no batch axis"
    path = _path(graph, scope, fault, output, trail)
    return _at(fault, verdict="may leak", reason=reason, path=path, output_axes=axes, shapes=[binding])


def _foreign(labels: Labels, axis: int | None, batch: int) -> np.uint64:
    """The join of the elements that another row than their own has reached."""
    if axis is None:
        return total(labels) if total(labels) & ROWS else np.uint64(0)
    # Joining first loses nothing: an element with a mark is mixed, and so is foreign wherever it lies.
    slices = per(labels, axis)
    check_size(slices.shape)
    return total(slices[slices & ROWS & ~of_rows(slices.shape, 0, batch) != 0])


def _first_to_move(graph: GraphProto, scope: Scope, output: str, batch: int) -> NodeProto | None:
    """No element is mixed. This goes back from the output until all rows lie in order along some axis."""

    def in_order(labels: Labels) -> bool:
        # Rows cannot lie along an axis whose labels are all alike, and it may be too long to write out.
        for axis in (axis for axis, size in enumerate(core(labels).shape) if size and size % batch == 0):
            found, rows = per(labels, axis) & ROWS, of_rows([batch], 0, batch)
            times = len(found) // batch
            if np.array_equal(found, rows.repeat(times)) or np.array_equal(found, np.tile(rows, times)):
                return True
        return not total(labels) & ROWS

    makers, node = _makers(graph), None
    while output in makers:
        node = makers[output]
        output = next((name for name in reads(node) if not in_order(scope[name].labels)), "")
    return node


def _path(
    graph: GraphProto, scope: Scope, fault: NodeProto | None, output: str, trail: np.uint64
) -> list[str]:
    """The shortest from an input to the fault, and on through tensors that bear `trail`."""
    makers = _makers(graph)

    def holds_fault(node: NodeProto) -> bool:
        inner = (g for each in node.attribute if each.HasField("g") for g in all_graphs(each.g))
        return node == fault or any(fault in g.node for g in inner)

    # A tensor, with whether the fault still lies before it.
    start = output, fault is not None
    later: dict[tuple[str, bool], tuple[str, bool] | None] = {start: None}
    queue = deque([start])
    while queue:
        name, before = place = queue.popleft()
        if name not in makers:
            if not before:
                break
            continue
        before = before and not holds_fault(makers[name])
        for source in reads(makers[name]):
            if (source, before) not in later and total(scope[source].labels) & (trail if before else ROWS):
                later[source, before] = place
                queue.append((source, before))
    path = [place[0]]
    while following := later[place]:
        path.append(label_of(makers[following[0]]))
        place = following
    return [*path, output]


def _makers(graph: GraphProto) -> Mapping[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}
