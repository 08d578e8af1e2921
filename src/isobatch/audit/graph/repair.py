"""Rewriting dynamic quantisation, whose scale spans the batch, to give each row a scale of its own.

The new scale is symmetric, around a zero point of 128. Integer products then stay as they are, which matters
because onnxruntime takes only one zero point for a whole factor.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from isobatch.audit.graph.loading import Model, all_graphs, reads
from isobatch.audit.graph.node import name_of

MIDDLE = 128


class Rewriter:
    def __init__(self, model: Model, ranks: dict[str, int], constants: Collection[str]) -> None:
        """`ranks` and `constants` are what a proof found of the main graph's tensors."""
        self._model, self._ranks, self._constants = model, ranks, constants
        names = (
            name for graph in all_graphs(model.proto.graph) for node in graph.node for name in node.output
        )
        self._prefix = "per_row" + "_" * (1 + max((n.count("_") for n in names if "per_row" in n), default=0))
        self._numbers = itertools.count()
        self._made: list[NodeProto] = []
        self.rewritten = 0

    def rewrite(self) -> None:
        """Changes the model's own proto."""
        for graph in reversed(list(all_graphs(self._model.proto.graph))):  # A node's copy has its subgraphs.
            self._replace(graph, self._unfuse)
            users: dict[str, list[NodeProto]] = {}
            for node in graph.node:
                for name in dict.fromkeys(reads(node)):
                    users.setdefault(name, []).append(node)
            scales = set[str]()
            self._replace(graph, lambda node, users=users, scales=scales: self._per_row(node, users, scales))  # type: ignore[misc]
            # Shapes that the file records for scales, and for what is made of them, no longer hold.
            graph.ClearField("value_info")
            for output in graph.output:
                if output.name in scales:
                    output.type.tensor_type.ClearField("shape")

    def _replace(self, graph: GraphProto, rewrite: Callable[[NodeProto], bool]) -> None:
        self._made = []
        for node in graph.node:
            if not rewrite(node):
                self._made.append(node)
        graph.ClearField("node")
        graph.node.extend(self._made)

    def _unfuse(self, node: NodeProto) -> bool:
        """Writes out the operators that hide the quantisation, or that take only one scale."""
        given: Iterator[str] = itertools.chain(node.input, itertools.repeat(""))
        if name_of(node) == "ms.DynamicQuantizeMatMul":
            x, weights, weight_scale, weight_zero, bias = itertools.islice(given, 5)
            self._made.append(
                helper.make_node("DynamicQuantizeLinear", [x], [self._name() for _ in range(3)])
            )
            integers, scale, zero = self._made[-1].output
        elif name_of(node) == "ms.MatMulIntegerToFloat":
            integers, weights, scale, weight_scale, zero, weight_zero, bias = itertools.islice(given, 7)
        else:
            return False
        sums = self._float(self._add("MatMulInteger", integers, weights, zero, weight_zero))
        result = self._add("Mul", sums, self._add("Mul", scale, weight_scale))
        self._add("Identity", self._add("Add", result, bias) if bias else result, output=node.output[0])
        return True

    def _per_row(self, node: NodeProto, users: dict[str, list[NodeProto]], scales: set[str]) -> bool:
        if name_of(node) == "DequantizeLinear" and scales.intersection(node.input[1:2]):
            centred = self._add("Sub", self._float(node.input[0]), self._constant(MIDDLE))
            self._add("Mul", centred, node.input[1], output=node.output[0])
            return True
        # A malformed node stays, and the proof of the result then names it.
        if (name_of(node), len(node.input), len(node.output)) != ("DynamicQuantizeLinear", 1, 3):
            return False
        (x,), (integers, scale, zero) = node.input, node.output
        if x in self._constants or not (axes := self._axes(x, integers, users.get(integers, []))):
            return False
        size = self._add("Abs", x)
        if self._model.opset >= 18:
            most = self._add("ReduceMax", size, self._constant(axes, np.int64))
        else:
            most = self._add("ReduceMax", size, axes=axes)
        least = self._constant(np.finfo(np.float32).tiny)  # For a row of zeros.
        self._add("Max", self._add("Div", most, self._constant(MIDDLE - 1)), least, output=scale)
        rounded = self._add("Add", self._add("Round", self._add("Div", x, scale)), self._constant(MIDDLE))
        self._add("Cast", rounded, output=integers, to=TensorProto.UINT8)
        self._add("Identity", self._constant(MIDDLE, np.uint8), output=zero)
        scales.add(scale)
        self.rewritten += 1
        return True

    def _axes(self, x: str, integers: str, users: list[NodeProto]) -> list[int]:
        """Those along which the scale must be one number. None if it would not line up with the results."""
        axes = set[int]()
        for user in users:
            if name_of(user) == "MatMulInteger":
                axes |= {-1 - side for side, name in enumerate(user.input[:2]) if name == integers}
            elif name_of(user) == "ConvInteger" and integers not in user.input[1:2] and x in self._ranks:
                axes |= set(range(1 - self._ranks[x], 0))
            elif name_of(user) not in ("Cast", "DequantizeLinear", "Shape"):
                return []
        return sorted(axes) or [-1]

    def _add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = self._name()
        self._made.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def _float(self, name: str) -> str:
        return self._add("Cast", name, to=TensorProto.FLOAT)

    def _constant(self, value: Any, dtype: type = np.float32) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def _name(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"
