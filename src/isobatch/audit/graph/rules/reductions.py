"""Operators that combine the elements along some axes."""

import numpy as np

from isobatch.audit.graph.labels import Labels, core, join, over, spread, stretch, total
from isobatch.audit.graph.node import Node, rule


@rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare",
    inputs=2,
)
def reduce(node: Node) -> Labels:
    default = [] if node.get("noop_with_empty_axes", 0) else list(range(node[0].ndim))
    return _reduced(node, node.ints(1, "axes", []) or default)


@rule("ArgMax ArgMin", inputs=1, ignores="select_last_index")
def position(node: Node) -> Labels:
    return _reduced(node, [node.get("axis", 0)])


@rule("TopK", inputs=2, ignores="largest sorted")
def top(node: Node) -> list[Labels]:
    axis, shape = node.get("axis", -1), list(node[0].shape)
    (shape[axis],) = np.ravel(node.ints(1, "k"))
    return [stretch(over(node[0], [axis]), shape)] * 2


@rule("CumProd CumSum", inputs=2, ignores="exclusive")
def running(node: Node) -> Labels:
    (axis,) = node.ints(1)
    turned = (axis,) if node.get("reverse", 0) else ()
    passed = np.bitwise_or.accumulate(np.flip(core(node[0]), turned), axis)
    return stretch(np.flip(passed, turned), node[0].shape)


@rule("Hardmax LogSoftmax Softmax", inputs=1)
@rule("ms.QLinearSoftmax", inputs=5)
def softmax(node: Node) -> Labels:
    x = node[0]
    if (node.get("opset") if node.op == "QLinearSoftmax" else node.opset) >= 13:
        return join(spread(x, [node.get("axis", -1)]), node.others(0))
    # Older opsets flatten all the axes from this one on.
    return join(
        spread(x, _from(node.get("axis", -1 if node.op == "QLinearSoftmax" else 1), x)), node.others(0)
    )


@rule("LpNormalization", inputs=1, ignores="p")
def unit_length(node: Node) -> Labels:
    return spread(node[0], [node.get("axis", -1)])


@rule("MeanVarianceNormalization", inputs=1)
def standardise(node: Node) -> Labels:
    axes = node.get("axes", [0, 2, 3]) or range(node[0].ndim)
    return spread(node[0], axes)


@rule("LayerNormalization", inputs=3, ignores="epsilon stash_type")
@rule("RMSNormalization SimplifiedLayerNormalization", inputs=2, ignores="epsilon stash_type")
def layer_norm(node: Node) -> list[Labels]:
    statistics = over(node[0], _from(node.get("axis", -1), node[0]))
    return [join(node[0], statistics, node.others(0)), statistics, statistics]


@rule("ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization", inputs=5, ignores="epsilon")
def skip_norm(node: Node) -> list[Labels]:
    added = stretch(join(node[0], node[1], node.others(0, 1)), node[0].shape)
    statistics = over(added, [-1])
    return [spread(added, [-1]), statistics, statistics, added]


@rule("GroupNormalization InstanceNormalization", inputs=3, ignores="epsilon num_groups stash_type")
@rule("LRN", inputs=1, ignores="alpha beta bias size")
def sample_norm(node: Node) -> Labels:
    first = 2 if node.op == "InstanceNormalization" else 1
    return join(spread(node[0], range(first, node[0].ndim)), node.others(0))


@rule("BatchNormalization", inputs=5, ignores="epsilon momentum spatial")
def batch_norm(node: Node) -> list[Labels]:
    x = join(node[0], node.others(0))
    if not node.get("training_mode", 0) and len(node.proto.output) == 1:
        return [x]
    return [stretch(total(x), x.shape), *[stretch(total(x), node[3].shape)] * 4]


@rule("DynamicQuantizeLinear", inputs=1)
def whole_range(node: Node) -> list[Labels]:
    return [stretch(total(node[0]), shape) for shape in (node[0].shape, (), ())]


@rule("Multinomial", inputs=1, ignores="dtype seed")
def draw(node: Node) -> Labels:
    return stretch(over(node[0], [1]), [len(node[0]), node.get("sample_size", 1)])


def _reduced(node: Node, axes: list[int]) -> Labels:
    joined = over(node[0], axes)
    return joined if node.get("keepdims", 1) else joined.squeeze(tuple({a % joined.ndim for a in axes}))


def _from(axis: int, x: Labels) -> range:
    return range(range(x.ndim)[axis], x.ndim)
