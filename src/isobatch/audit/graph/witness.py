"""Looking for two batches that have one row in common, and give that row different results."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from isobatch.audit.graph.binding import Binding
from isobatch.audit.graph.loading import Model, all_graphs
from isobatch.audit.graph.runtime import Batch, apart, random_batch, session
from isobatch.audit.graph.tensor import Value

SECONDS = 15
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
MOST_TRIGGERS, LONGEST_TRIGGER = 64, 64


@dataclass(frozen=True)
class Witness:
    row: int
    output: str
    difference: float | None
    """The largest in that row of the output, if it is finite."""
    first: Batch
    second: Batch


def find_witness(model: Model, binding: Binding, axes: Mapping[str, int | None]) -> Witness | None:
    """Raises CannotRun."""
    return apart(search, model.path, binding, axes, _triggers(model))


def search(
    path: Path, binding: Binding, axes: Mapping[str, int | None], triggers: list[Value]
) -> Witness | None:
    run, deadline = session(path), time.monotonic() + SECONDS
    failure: Exception | None = None
    ran = False
    for row, first, second in _pairs(binding, triggers):
        try:
            before, after = run(first), run(second)
        except Exception as error:  # An index may be out of range, say.
            failure = failure or error
            continue
        ran = True
        for name, axis in axes.items():
            a, b = (_row(each[name], axis, row, binding.batch) for each in (before, after))
            # A graph that draws random numbers differs even on one batch.
            if not _same(a, b) and _same(a, _row(run(first)[name], axis, row, binding.batch)):
                gap = np.abs(a.astype(float) - b.astype(float)).max() if a.shape == b.shape else np.nan
                return Witness(row, name, float(gap) if np.isfinite(gap) else None, first, second)
        if time.monotonic() > deadline:
            break
    if failure and not ran:
        raise failure
    return None


def _pairs(binding: Binding, triggers: list[Value]) -> Iterator[tuple[int, Batch, Batch]]:
    """Random neighbours first. Then each constant that the graph compares with is tried as a trigger."""
    draw, count = np.random.default_rng(0), binding.batch
    rows = list(dict.fromkeys([0, count - 1, 1, count // 2]))

    def other(first: Batch, row: int, integers: int, scale: int = 1) -> Batch:
        fresh = {
            n: v * v.dtype.type(scale) if v.dtype.kind == "f" else v
            for n, v in random_batch(binding, draw, integers).items()
        }
        return _edited(
            binding,
            fresh,
            [row],
            lambda name, own: _row(first[name], binding.inputs[name].batch_axis, row, count),
            first,
        )

    for integers, scale in ((1000, 1), (100, 100), (8, 1), (2, 100)):
        for row in rows:
            yield row, (first := random_batch(binding, draw, integers)), other(first, row, integers, scale)
    for trigger in triggers:
        for whole in (True, False):
            for row in rows:
                first, plant = random_batch(binding, draw, 8), _planter(trigger, whole)
                yield row, first, _edited(binding, first, [r for r in range(count) if r != row], plant, first)
                # The trigger stays, in this row or in all, and the rest of the others changes.
                for carriers in ([row], list(range(count))):
                    a, b = (
                        _edited(binding, x, carriers, plant, first) for x in (first, other(first, row, 8))
                    )
                    yield row, a, b


def _planter(trigger: Value, whole: bool) -> Callable[[str, Value], Value]:
    def plant(name: str, own: Value) -> Value:
        planted = own.copy()
        if "mask" not in name and "position" not in name and "type_ids" not in name:
            size = own.size if whole else min(trigger.size, own.size)
            planted.flat[:size] = np.resize(trigger, size).astype(own.dtype)
        return planted

    return plant


def _edited(
    binding: Binding, batch: Batch, rows: list[int], edit: Callable[[str, Value], Value], shared: Batch
) -> Batch:
    """Inputs without a batch axis come from `shared`."""
    edited = {}
    for name, each in binding.inputs.items():
        edited[name] = (shared if each.batch_axis is None else batch)[name].copy()
        for row in rows if each.batch_axis is not None else ():
            own = _row(edited[name], each.batch_axis, row, binding.batch)
            own[...] = edit(name, own)
    return edited


def _row(value: Value, axis: int | None, row: int, batch: int) -> Value:
    return value if axis is None else np.array_split(value, batch, axis)[row]


def _same(a: Value, b: Value) -> bool:
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == "f"))


def _triggers(model: Model) -> list[Value]:
    """Small constants, first those that are compared with, and the numbers on either side of those."""
    constants, compared = {}, set()
    for graph in all_graphs(model.proto.graph):
        stored = {each.name: each for each in graph.initializer}
        for node in graph.node:
            compared |= set(node.input) if node.op_type in COMPARISONS else set()
            if node.op_type == "Constant" and node.attribute:
                stored[node.output[0]] = helper.get_attribute_value(node.attribute[0])
        for name, each in stored.items():
            if not isinstance(each, TensorProto):
                constants[name] = np.ravel(each)
            elif np.prod(each.dims) <= LONGEST_TRIGGER and each.data_location != TensorProto.EXTERNAL:
                with contextlib.suppress(ValueError, TypeError):
                    constants[name] = numpy_helper.to_array(each).ravel()
    found = []
    for name in sorted(constants, key=lambda name: name not in compared):
        if (value := constants[name]).dtype.kind in "fiu" and value.size:
            for step in (0, 1, -1) if name in compared else (0,):
                found.append(tuple(number + step for number in value.tolist()))
    return [np.array(numbers) for numbers in list(dict.fromkeys(found))[:MOST_TRIGGERS]]
