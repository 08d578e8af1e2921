"""Convolution, pooling and resampling. A window counts as reaching its whole sample."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto, defs, helper, numpy_helper, shape_inference

from isobatch.audit.graph.labels import (
    Labels,
    Shape,
    along,
    join,
    over,
    per,
    reshape,
    stretch,
)
from isobatch.audit.graph.node import Node, Undecided, rule
from isobatch.audit.graph.tensor import Value

# With a scale of 1, these take each element from its own place.
ALIGNED = ("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
# From this opset on, ONNX drops a last window that would start in the padding, as runtimes always did.
POOLS = 22


@rule("Conv ConvTranspose", inputs=3)
@rule("ConvInteger", inputs=4)
@rule("QLinearConv", inputs=9)
@rule("ms.FusedConv", inputs=4, ignores="activation activation_params")
def convolve(node: Node) -> Labels:
    x, weights, groups = node[0], 3 if node.op == "QLinearConv" else 1, node.get("group", 1)
    like = "ConvTranspose" if node.op == "ConvTranspose" else "Conv"
    shape = _inferred(node, like, POOLS, [x.shape, node[weights].shape])
    samples = over(reshape(x, [len(x), groups, x.shape[1] // groups, *x.shape[2:]]), range(2, x.ndim + 1))
    grouped = stretch(samples, [len(x), groups, shape[1] // groups, *shape[2:]])
    added = 3 if node.op == "FusedConv" else 0
    return join(reshape(grouped, shape), node.optional(3) if added else np.uint64(0), node.others(0, added))


@rule("AveragePool LpPool MaxPool", inputs=1)
@rule("ms.QLinearAveragePool", inputs=5)
def pool(node: Node) -> list[Labels]:
    last = node.get("channels_last", 0)
    x = np.moveaxis(node[0], -1, 1) if last else node[0]
    shape = _inferred(node, node.op.removeprefix("QLinear"), POOLS, [x.shape])
    pooled = stretch(join(over(x, range(2, x.ndim)), node.others(0)), shape)
    return [np.moveaxis(pooled, 1, -1) if last else pooled] * 2


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool", inputs=1, ignores="p")
@rule("ms.QLinearGlobalAveragePool", inputs=5)
def pool_all(node: Node) -> Labels:
    last = node.get("channels_last", 0)
    return join(over(node[0], range(2 - last, node[0].ndim - last)), node.others(0))


@rule("Resize", inputs=4)
@rule("Upsample", inputs=2)
def resize(node: Node) -> Labels:
    x, old = node[0], node.opset < 11
    given = {i: node.value(i) for i in ([1] if old else [2, 3]) if node.has(i) and node[i].size}
    shapes = [node[i].shape if node.has(i) else None for i in range(len(node.inputs))]
    shape = _inferred(node, node.op, node.opset, shapes, given)
    axes = [range(x.ndim)[axis] for axis in node.get("axes", range(x.ndim))]
    factors = node.get("scales", None) or ([1] * len(axes) if 3 in given else given[min(given)])
    scaled = {axis for axis, factor in zip(axes, factors, strict=True) if factor != 1}
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        scaled = set(axes)
    kept = {axis for axis in range(x.ndim) if axis not in scaled and shape[axis] == x.shape[axis]}
    if node.get("coordinate_transformation_mode", ALIGNED[0]) not in ALIGNED:
        kept = set()
    if node.get("mode", "nearest") != "nearest":  # A neighbour's weight of zero still passes a NaN on.
        kept &= {0} if x.ndim > 3 else set()
    return stretch(join(over(x, set(range(x.ndim)) - kept), node.others(0)), shape)


@rule("GridSample", inputs=2, ignores="align_corners mode padding_mode")
def sample_grid(node: Node) -> Labels:
    x, grid = node[0], node[1]
    return stretch(
        join(over(x, range(2, x.ndim)), along(per(grid, 0), 0, x.ndim)), [*x.shape[:2], *grid.shape[1:-1]]
    )


def _inferred(
    node: Node, like: str, opset: int, shapes: Sequence[Shape | None], values: Mapping[int, Value] = {}
) -> list[int]:
    """The shape that ONNX gives the operator `like`, with those of the node's attributes that it has."""
    schema, names = defs.get_schema(like, opset), [f"in{i}" * (s is not None) for i, s in enumerate(shapes)]
    twin = helper.make_node(like, names, ["out"])
    twin.attribute.extend(each for each in node.proto.attribute if each.name in schema.attributes)
    node.unread -= set(schema.attributes)
    data = {names[i]: numpy_helper.from_array(value) for i, value in values.items()}
    types = {
        name: helper.make_tensor_type_proto(
            data[name].data_type if name in data else TensorProto.FLOAT, shape
        )
        for name, shape in zip(names, shapes, strict=True)
        if name
    }
    if min([1, *node.get("strides", []), *node.get("dilations", []), node.get("group", 1)]) < 1:
        raise ValueError("a stride, a dilation or its number of groups is not positive")
    found = shape_inference.infer_node_outputs(schema, twin, types, data)["out"].tensor_type.shape.dim
    if not found or not all(size.HasField("dim_value") for size in found):
        raise Undecided("the shape of its result is not known")
    return [size.dim_value for size in found]
