"""Branches and loops. Whatever steers one reaches all of its results."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto

from isobatch.audit.graph.labels import ROWS, UNKNOWN, check_size, core, join, mixed, stretch, total
from isobatch.audit.graph.node import Node, Undecided, rule
from isobatch.audit.graph.rules.movement import cut, joined, viewed
from isobatch.audit.graph.tensor import Tensor

MOST_TURNS = 4096


@rule("If", inputs=1)
def branch(node: Node) -> list[Tensor]:
    condition, branches = node.tensor(0), [node.get("else_branch"), node.get("then_branch")]
    if not condition.known:
        pairs = zip(*(node.run(graph, []) for graph in branches), strict=True)
        return [_either(a, b, total(condition.labels)) for a, b in pairs]
    taken = int(bool(condition.value.item()))
    results = node.run(branches[taken], [])
    try:  # Another batch size might take the other.
        others = node.run(branches[1 - taken], [])
    except ValueError:
        return results
    for i, (result, other) in enumerate(zip(results, others, strict=True)):
        if result.shape == other.shape and total(other.labels) & ROWS:
            results[i] = _either(result, other, np.uint64(0))
        elif mixed(core(other.labels)).any():
            raise Undecided("the branch that these shapes do not take mixes rows")
    return results


@rule("Loop")
def loop(node: Node) -> list[Tensor]:
    """It is unrolled for as long as its course is known."""
    body, state = node.get("body"), [node.tensor(i) for i in range(2, len(node.inputs))]
    going = node.tensor(1) if node.has(1) else Tensor.of(np.array(True))
    scanned: list[list[Tensor]] = []
    for turn in range(MOST_TURNS):
        if not going.known or (node.has(0) and not node.tensor(0).known):
            break
        if not going.value.item() or (node.has(0) and turn >= node.value(0).item()):
            return state + _stacked(scanned, len(body.output) - 1 - len(state))
        going, *results = node.run(body, [Tensor.of(np.array(turn, np.int64)), going, *state])
        if not node.has(1) and not (going.known and going.value.item()):
            raise Undecided("runtimes differ on whether a loop without a condition heeds its body's")
        state, extra = results[: len(state)], results[len(state) :]
        scanned.append(extra)
    if len(body.output) > 1 + len(state):
        raise Undecided("the length of a result follows from the graph's inputs")
    return _settled(node, body, going, state)


@rule("Scan")
def scan(node: Node) -> list[Tensor]:
    body, count = node.get("body"), node.get("num_scan_inputs")
    if node.opset < 9:
        raise Undecided("it has the batch axis of opset 8")
    given = [node.tensor(i) for i in range(len(node.inputs))]
    if not 0 < count <= len(given):
        raise ValueError(f"it cannot scan {count:,} of its {len(given)} inputs")
    state, sources, made = given[:-count], given[-count:], len(body.output) - len(given) + count
    axes, backwards = node.get("scan_input_axes", [0] * count), node.get("scan_input_directions", [0] * count)
    (length,) = {source.shape[axis] for source, axis in zip(sources, axes, strict=True)}
    check_size([length])
    scanned = []
    for turn in range(length):
        parts = zip(sources, axes, backwards, strict=True)
        results = node.run(
            body, [*state, *(cut(x, axis, ~turn if back else turn) for x, axis, back in parts)]
        )
        state, extra = results[: len(state)], results[len(state) :]
        scanned.append(extra)
    layouts = node.get("scan_output_axes", [0] * made), node.get("scan_output_directions", [0] * made)
    return state + [_laid(*each) for each in zip(_stacked(scanned, made), *layouts, strict=True)]


def _settled(node: Node, body: GraphProto, going: Tensor, state: list[Tensor]) -> list[Tensor]:
    """Labels only grow, so joining each turn's with those before reaches a fixed point."""
    steering = total(going.labels, node.optional(0)) | UNKNOWN
    state = [Tensor(join(each.labels, steering)) for each in state]
    while True:
        unknown = Tensor(stretch(steering, [])), Tensor(stretch(steering, going.shape))
        again, *results = node.run(body, [*unknown, *state])
        before, steering = steering, steering | total(again.labels)
        grown = [_either(old, new, steering) for old, new in zip(state, results, strict=True)]
        pairs = zip(state, grown, strict=True)
        if steering == before and all(np.array_equal(core(a.labels), core(b.labels)) for a, b in pairs):
            return grown
        state = grown


def _either(first: Tensor, second: Tensor, steering: np.uint64) -> Tensor:
    if first.shape != second.shape:
        raise Undecided("the shape of a result follows from the graph's inputs")
    return Tensor(join(first.labels, second.labels, steering))


def _stacked(turns: Sequence[Sequence[Tensor]], count: int) -> list[Tensor]:
    if count and not turns:
        raise Undecided("it takes no turn, so the shape of a result is not known")
    return [joined([viewed(turn[i], lambda x: x[None]) for turn in turns], 0) for i in range(count)]


def _laid(stack: Tensor, axis: int, backwards: int) -> Tensor:
    return viewed(stack, lambda x: np.moveaxis(x[:: -1 if backwards else 1], 0, axis))
