"""Operators that only move elements. Labels and known values move alike."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from isobatch.audit.graph.labels import (
    Labels,
    Shape,
    check_size,
    concatenate,
    core,
    join,
    reshape,
    spread,
    stretch,
)
from isobatch.audit.graph.node import Node, Undecided, rule
from isobatch.audit.graph.tensor import Tensor


def viewed(x: Tensor, view: Callable[[Any], Any]) -> Tensor:
    return Tensor(np.asarray(view(x.labels)), lambda: view(x.value))


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    return Tensor(reshape(x.labels, shape), lambda: x.value.reshape(shape))


def joined(parts: list[Tensor], axis: int) -> Tensor:
    labels = concatenate([part.labels for part in parts], axis)
    return Tensor(labels, lambda: np.concatenate([part.value for part in parts], axis))


def cut(x: Tensor, axis: int, part: slice | int) -> Tensor:
    index = (*[slice(None)] * range(len(x.shape))[axis], part, ...)
    return viewed(x, lambda array: array[index])


@rule("Identity", inputs=1)
def identity(node: Node) -> Tensor:
    return node.tensor(0)


@rule("Reshape", inputs=2)
def new_shape(node: Node) -> Tensor:
    x, copies = node.tensor(0), not node.get("allowzero", 0)
    shape = [x.shape[i] if size == 0 and copies else size for i, size in enumerate(node.ints(1))]
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(x.shape) // -math.prod(shape)
    return reshaped(x, shape)


@rule("Flatten", inputs=1)
def flatten(node: Node) -> Tensor:
    x, axis = node.tensor(0), node.get("axis", 1)
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule("Squeeze", inputs=2)
def squeeze(node: Node) -> Tensor:
    axes = tuple(node.ints(1, "axes", [])) or None
    return viewed(node.tensor(0), lambda array: np.squeeze(array, axes))


@rule("Unsqueeze", inputs=2)
def unsqueeze(node: Node) -> Tensor:
    axes = node.ints(1, "axes")
    return viewed(node.tensor(0), lambda array: np.expand_dims(array, axes))


@rule("Transpose", inputs=1)
def transpose(node: Node) -> Tensor:
    order = node.get("perm", None)
    return viewed(node.tensor(0), lambda array: array.transpose(order))


@rule("Expand", inputs=2)
def expand(node: Node) -> Tensor:
    shape = np.broadcast_shapes(node[0].shape, tuple(node.ints(1)))
    return viewed(node.tensor(0), lambda array: np.broadcast_to(array, shape))


@rule("Tile", inputs=2)
def tile(node: Node) -> Tensor:
    x, repeats = node.tensor(0), node.ints(1)
    shape = [size * times for size, times in zip(x.shape, repeats, strict=True)]
    small = core(x.labels)
    written = [times if size > 1 else 1 for size, times in zip(small.shape, repeats, strict=True)]
    check_size([small.size, *written])
    return Tensor(stretch(np.tile(small, written), shape), lambda: np.tile(x.value, repeats))


@rule("Concat")
def concat(node: Node) -> Tensor:
    return joined([node.tensor(i) for i in range(len(node.inputs))], node.get("axis"))


@rule("ms.QLinearConcat")
def scaled_concat(node: Node) -> Labels:
    parts = range(2, len(node.inputs), 3)
    return join(concatenate([node[i] for i in parts], node.get("axis")), node.others(*parts))


@rule("Split", inputs=2, ignores="num_outputs")
def split(node: Node) -> list[Tensor]:
    x, axis, count = node.tensor(0), node.get("axis", 0), len(node.proto.output)
    size, each = x.shape[axis], -(-x.shape[axis] // count)
    sizes = node.ints(1, "split", []) or [each] * (count - 1) + [size - each * (count - 1)]
    if sum(sizes) != size or min(sizes) < 0 or not len(sizes) == count == node.get("num_outputs", count):
        raise ValueError(f"an axis of {size} cannot be split into {count} parts of {sizes}")
    return [cut(x, axis, slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]


@rule("Slice", inputs=5)
def piece(node: Node) -> Tensor:
    x, starts, ends = node.tensor(0), node.ints(1, "starts"), node.ints(2, "ends")
    axes, steps = node.ints(3, "axes", range(len(starts))), node.ints(4, default=[1] * len(starts))
    if len({range(len(x.shape))[axis] for axis in axes}) < len(axes):
        raise ValueError("it names an axis twice")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise Undecided("runtimes differ on a backward slice that ends at the largest integer")
        # Going backwards, ONNX takes a start before the first element to mean that element.
        x = cut(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


@rule("Pad", inputs=4, ignores="value")
def pad(node: Node) -> Labels:
    x, pads, mode = node[0], node.ints(1, "pads"), node.get("mode", "constant")
    axes = node.ints(3, default=range(x.ndim))
    if len({range(x.ndim)[axis] for axis in axes}) < len(axes):
        raise ValueError("it names an axis twice")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = np.moveaxis(x, axis, 0)
        rest, size = x.shape[1:], len(x) + before + after
        if mode == "constant":
            ends = [stretch(node.others(0), [max(count, 0), *rest]) for count in (before, after)]
            x = concatenate([ends[0], x, ends[1]], 0)[max(-before, 0) :][: max(size, 0)]
        elif before or after:
            x = spread(x, [0])[:1]
        x = np.moveaxis(stretch(x, [size, *rest]), 0, axis)
    return x


@rule("DepthToSpace SpaceToDepth", inputs=1, ignores="mode")
def shuffle_pixels(node: Node) -> Labels:
    (batch, channels, height, width), block = node[0].shape, node.get("blocksize")
    if node.op == "DepthToSpace":
        shape = [batch, channels // block**2, height * block, width * block]
    else:
        shape = [batch, channels * block**2, height // block, width // block]
    return reshape(spread(node[0], [1, 2, 3]), shape)
