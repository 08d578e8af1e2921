"""ONNX files, through loading, every rule, the report and the repair. Nothing is run in onnxruntime."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from isobatch.audit.graph import labels
from isobatch.audit.graph.binding import Choices
from isobatch.audit.graph.node import RULES
from isobatch.audit.graph.report import audit_graph
from isobatch.audit.graph.text import lines_of
from isobatch.errors import IsobatchError
from support.operators import CASES, Drawn

# So that work within the limit is quick, and slow work is work that escaped it.
MOST_ELEMENTS = 1 << 16
NUMBERS = [*range(-3, 9), *range(4), 64, 1000, 10**6, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
ATTRIBUTES = sorted({name.rstrip("_") for case in CASES for name in case.attributes})
OPERATORS = sorted([*RULES, "NonZero", "Compress"])


def seeds(folder: Path) -> Iterator[bytes]:
    for case in CASES:
        model = helper.make_model(helper.make_graph([], "g", [], []), ir_version=10)
        model.opset_import[0].version = case.opset
        model.opset_import.add(domain="com.microsoft", version=1)
        graph, names = model.graph, [f"in{i}" * (each is not None) for i, each in enumerate(case.inputs)]
        graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 4]))
        for name, given in zip(names, case.inputs, strict=True):
            if isinstance(given, Drawn):
                dims = ["batch" if size == 3 else size for size in given.shape]
                kind = helper.np_dtype_to_tensor_dtype(np.dtype(given.dtype))
                graph.input.append(helper.make_tensor_value_info(name, kind, dims))
            elif name:
                graph.initializer.append(numpy_helper.from_array(np.asarray(given), name))
        outputs = [f"out{i}" for i in range(case.outputs if isinstance(case.outputs, int) else 1)]
        attributes = {name.rstrip("_"): value for name, value in case.attributes.items()}
        graph.node.append(
            helper.make_node("", names[:1] if case.name == "If" else names, outputs, **attributes)
        )
        _name(graph.node[0], case.name)
        graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        yield model.SerializeToString()


def check(data: bytes, folder: Path) -> None:
    (path := folder / "model.onnx").write_bytes(data)
    fixed = folder / "fixed.onnx" if b"DynamicQuantize" in data else None
    with suppress(IsobatchError), patch.object(labels, "MOST_ELEMENTS", MOST_ELEMENTS):
        report = audit_graph(str(path), None, Choices(), False, None, fixed)
        json.dumps(report.as_json())
        "".join(lines_of(report)).encode()
        assert report.proof.verdict != "isolated" or report.proof.shapes, "Isolated, but at no shape."


def mutate(data: bytes, draw: Random) -> bytes | None:
    try:
        model = ModelProto.FromString(data)
        graph, choice = model.graph, draw.randrange(10)
        node = draw.choice(graph.node)
        names = [each.name for each in (*graph.input, *graph.initializer)] + [*graph.node[0].output, ""]
        if choice == 0:  # Another operator's example takes its place, or follows it.
            case = draw.choice(CASES)
            if draw.random() < 0.6:
                inputs = [graph.output[0].name, *draw.choices(names, k=max(len(case.inputs) - 1, 0))]
                node = graph.node.add(input=inputs, output=[f"n{len(graph.node)}"])
                graph.output[0].name = node.output[0]
            _name(node, draw.choice(OPERATORS) if draw.random() < 0.3 else case.name)
        elif choice == 1:
            value = draw.choice([draw.choice(NUMBERS), draw.choices(NUMBERS, k=draw.randint(1, 4)), 0.5, "a"])
            node.attribute.append(helper.make_attribute(draw.choice(ATTRIBUTES), value))
        elif choice < 4:  # An input becomes a constant.
            shape = draw.choice([(), (0,), (1,), (1,), (2,), (3,), (4,), (2, 2), (3, 1), (3, 4)])
            values = np.array(draw.choices(NUMBERS, k=int(np.prod(shape))), np.int64).reshape(shape)
            values = values.astype(draw.choice([np.int64] * 4 + [np.float32, np.uint8, np.bool_]))
            graph.initializer.append(numpy_helper.from_array(values, name := f"c{len(graph.initializer)}"))
            at = draw.randint(0, len(node.input))
            node.input[at : at + 1] = [name]
        else:
            fields = list(_fields(model))  # To drop a whole message seldom leaves anything to check.
            weights = [1 if field.message_type else 5 for _, field in fields]
            _change(*draw.choices(fields, weights)[0], names, draw)
        return bytes(model.SerializeToString())
    except (DecodeError, ValueError, IndexError, TypeError):
        return None


def _name(node: Any, operator: str) -> None:
    node.op_type, node.domain = operator.removeprefix("ms."), "com.microsoft" * operator.startswith("ms.")


def _fields(message: Any) -> Iterator[tuple[Any, Any]]:
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _change(message: Any, field: Any, names: list[str], draw: Random) -> None:
    old = getattr(message, field.name)
    like = draw.choice(old) if field.is_repeated else old
    new = draw.choice(names if isinstance(like, str) else NUMBERS)
    if draw.random() < 0.2 or (field.message_type and not field.is_repeated):
        old.pop(draw.randrange(len(old))) if field.is_repeated else message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, new)
    elif field.message_type or draw.random() < 0.3:
        old.append(like if field.message_type else new)
    else:
        old[draw.randrange(len(old))] = new
