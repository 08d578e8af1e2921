"""Operators that read no element of their inputs, or only constant ones."""

import math

import numpy as np

from isobatch.audit.graph.labels import Labels, constant
from isobatch.audit.graph.node import Node, rule
from isobatch.audit.graph.tensor import Tensor


@rule("Constant", inputs=0)
def literal(node: Node) -> Tensor:
    if (tensor := node.get("value", None)) is not None:
        return Tensor.stored(tensor)
    for name in ("value_int", "value_ints", "value_float", "value_floats"):
        if (value := node.get(name, None)) is not None:
            return Tensor.of(np.array(value, np.int64 if "int" in name else np.float32))
    return Tensor.of(np.zeros(0))  # Its attribute is still unread, so the node is undecided.


@rule("Shape", inputs=1)
def shape(node: Node) -> Tensor:
    return Tensor.of(np.array(node[0].shape[node.get("start", 0) : node.get("end", None)], np.int64))


@rule("Size", inputs=1)
def size(node: Node) -> Tensor:
    return Tensor.of(np.array(node[0].size, np.int64))


@rule("ConstantOfShape", inputs=1, ignores="value")
def filled(node: Node) -> Labels:
    return constant(node.ints(0))


@rule("Range", inputs=3, ignores="stash_type")
def steps(node: Node) -> Labels:
    start, limit, step = (node.value(i).item() for i in range(3))
    count = -((start - limit) // step) if isinstance(step, int) else math.ceil((limit - start) / step)
    return constant([max(count, 0)])


@rule("RandomNormal RandomUniform", inputs=0, ignores="dtype high low mean scale seed")
@rule("RandomNormalLike RandomUniformLike", inputs=1, ignores="dtype high low mean scale seed")
@rule("EyeLike", inputs=1, ignores="dtype k")
def unknown(node: Node) -> Labels:
    return constant(node[0].shape if node.inputs else node.get("shape"))
