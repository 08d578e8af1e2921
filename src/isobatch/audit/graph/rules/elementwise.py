"""Operators whose every element follows from the same place in their inputs."""

import numpy as np

from isobatch.audit.graph.labels import Labels, along, check_size, core, join, over, stretch
from isobatch.audit.graph.node import Node, rule


@rule(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin "
    "Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu ms.Gelu ms.QuickGelu",
    inputs=1,
    ignores="alpha approximate beta bias detect_negative detect_positive gamma lambd",
)
@rule(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max "
    "Mean Min Mod Mul Or Pow PRelu Sub Sum Xor ms.BiasGelu ms.FastGelu ms.QLinearAdd ms.QLinearMul "
    "ms.QLinearLeakyRelu ms.QLinearSigmoid",
    ignores="alpha direction fmod",
)
def broadcast(node: Node) -> Labels:
    return join(node[0], *map(node.optional, range(1, len(node.inputs))))


@rule("Clip", inputs=3, ignores="max min")
@rule("Trilu", inputs=2, ignores="upper")
def with_scalars(node: Node) -> Labels:
    return join(node[0], node.others(0))


@rule("Cast", inputs=1, ignores="round_mode saturate to")
@rule("CastLike", inputs=2, ignores="round_mode saturate")
@rule("Bernoulli", inputs=1, ignores="dtype seed")
def first(node: Node) -> Labels:
    return node[0]


@rule("Where", inputs=3)
def where(node: Node) -> Labels:
    both = join(node[0], node[1], node[2])
    if not node.tensor(0).known or core(both).size == 1:
        return both
    check_size(np.broadcast_shapes(node[0].shape, core(both).shape))
    return stretch(np.where(node.value(0), core(node[1]), core(node[2])), both.shape)


@rule("Dropout", inputs=3, ignores="ratio seed")
def dropout(node: Node) -> list[Labels]:
    return [join(node[0], node.others(0))] * 2


@rule(
    "DequantizeLinear QuantizeLinear ms.DequantizeLinear ms.QuantizeLinear",
    inputs=3,
    ignores="block_size output_dtype precision saturate",
)
def scale(node: Node) -> Labels:
    x, axis = node[0], node.get("axis", 1)

    def laid(labels: Labels) -> Labels | np.uint64:
        if labels.size == 1 or core(labels).size == 1:
            return np.uint64(core(labels).item())
        if labels.ndim == 1 and not node.get("block_size", 0):
            return along(labels, axis, x.ndim)
        return over(labels, [axis])

    return stretch(join(x, laid(node[1]), laid(node.optional(2))), x.shape)
