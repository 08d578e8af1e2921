"""What a rule is given, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper

from isobatch.audit.graph.labels import Labels, constant, total
from isobatch.audit.graph.tensor import Tensor, Value

REQUIRED: Any = object()


class Undecided(Exception):
    """Nothing can be said of the node. The message completes "cannot decide, because"."""


@dataclass
class Node:
    proto: NodeProto
    opset: int
    inputs: list[Tensor | None]
    run: Callable[[GraphProto, Sequence[Tensor]], list[Tensor]]
    """Walks one of its subgraphs."""

    def __post_init__(self) -> None:
        self.op: str = self.proto.op_type
        self.unread: set[str] = {attribute.name for attribute in self.proto.attribute}

    def get(self, name: str, default: Any = REQUIRED) -> Any:
        self.unread.discard(name)
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode() if attribute.type == AttributeProto.STRING else value
        if default is REQUIRED:
            raise ValueError(f"it has no attribute {name}")
        return default

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def tensor(self, index: int) -> Tensor:
        if index >= len(self.inputs) or (tensor := self.inputs[index]) is None:
            raise ValueError(f"it has no input {index}")
        return tensor

    def __getitem__(self, index: int) -> Labels:
        return self.tensor(index).labels

    def optional(self, index: int) -> Labels:
        return self[index] if self.has(index) else constant([])

    def others(self, *indices: int) -> np.uint64:
        """The join of all of every input but these. It is never wrong for an output to take it."""
        return total(*(self.optional(i) for i in range(len(self.inputs)) if i not in indices))

    def value(self, index: int) -> Value:
        if not self.tensor(index).known:
            raise Undecided(
                f"its input {index} decides a shape or an axis, and follows from the graph's inputs"
            )
        return self.tensor(index).value

    def ints(self, index: int, name: str = "", default: Any = REQUIRED) -> list[int]:
        """From an input, or from the attribute that older opsets have in its place."""
        if self.has(index):
            return [int(number) for number in self.value(index).ravel()]
        found: list[int] = self.get(name or f"or input {index}", default)
        return found


Result = Labels | Tensor
Apply = Callable[[Node], Result | Sequence[Result]]


class Rule(NamedTuple):
    apply: Apply
    inputs: int
    ignores: frozenset[str]


RULES: dict[str, Rule] = {}


def rule(operators: str, inputs: int = 1 << 30, ignores: str = "") -> Callable[[Apply], Apply]:
    """Operators of onnxruntime's own are written `ms.Name`.

    A node with more `inputs`, or with an attribute that the rule neither reads nor `ignores`, is undecided.
    So an operator that grows in a later opset cannot pass unseen.
    """

    def register(apply: Apply) -> Apply:
        for name in operators.split():
            assert name not in RULES
            RULES[name] = Rule(apply, inputs, frozenset(ignores.split()))
        return apply

    return register


def name_of(proto: NodeProto) -> str:
    prefix = {"": "", "ai.onnx": "", "com.microsoft": "ms."}.get(proto.domain, f"{proto.domain}::")
    # Or an operator of the default domain could be named after one of onnxruntime's.
    return prefix + str(proto.op_type).replace(".", "_")
