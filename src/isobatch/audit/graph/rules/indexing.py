"""Gathering and scattering. An index that is not known may point anywhere along its axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from isobatch.audit.graph.labels import (
    Labels,
    Shape,
    along,
    check_size,
    core,
    join,
    over,
    per,
    spread,
    stretch,
    total,
)
from isobatch.audit.graph.node import Node, Result, Undecided, rule
from isobatch.audit.graph.tensor import Tensor

Index = NDArray[Any] | None
"""Positions along one of the leading axes, or None if they are not known. They broadcast together."""


@rule("Gather", inputs=2)
def gather(node: Node) -> Result:
    data, indices, axis = node.tensor(0), node.tensor(1), node.get("axis", 0)
    labels = _gather(data.labels, indices, axis)
    return Tensor(labels, lambda: data.value.take(indices.value, axis)) if indices.known else labels


@rule("ms.GatherBlockQuantized", inputs=4, ignores="block_size quantize_axis")
def gather_blocks(node: Node) -> Labels:
    bits, stored = node.get("bits", 4), node.tensor(0).stored_as
    if stored is None:
        raise Undecided("its table is not a stored constant")
    packed = 8 // bits if stored == TensorProto.UINT8 else 1
    data = stretch(node.others(1), [*node[0].shape[:-1], node[0].shape[-1] * packed])
    return _gather(data, node.tensor(1), node.get("gather_axis", 0))


@rule("GatherElements", inputs=2)
def gather_elements(node: Node) -> Labels:
    return join(_pick(node[0], _element_places(node), node[1].shape), node[1])


@rule("GatherND", inputs=2)
def gather_tuples(node: Node) -> Labels:
    picked = _pick(node[0], _tuple_places(node, node.get("batch_dims", 0)), node[1].shape[:-1])
    return join(picked, _widened(over(node[1], [-1])[..., 0], picked.ndim))


@rule("Scatter ScatterElements", inputs=3, ignores="reduction")
def scatter_elements(node: Node) -> Labels:
    return _place(node[0], _element_places(node), join(node[1], node[2]))


@rule("ScatterND", inputs=3, ignores="reduction")
def scatter_tuples(node: Node) -> Labels:
    places = _tuple_places(node, 0)
    if node[2].shape != node[1].shape[:-1] + node[0].shape[len(places) :]:
        raise ValueError(f"updates of shape {list(node[2].shape)} do not fit its indices")
    return _place(node[0], places, join(node[2], _widened(over(node[1], [-1])[..., 0], node[2].ndim)))


@rule("TensorScatter", inputs=3, ignores="mode")
def write_cache(node: Node) -> Labels:
    starts = along(node[2], 0, node[0].ndim) if node.has(2) else node.optional(2)
    return join(node[0], over(node[1], [node.get("axis", -2)]), starts)


@rule("OneHot", inputs=3)
def one_hot(node: Node) -> Labels:
    axis, (depth,) = node.get("axis", -1), node.ints(1)
    labels = np.expand_dims(join(node[0], node.others(0)), axis)
    shape = list(labels.shape)
    shape[axis] = depth
    return stretch(labels, shape)


@rule("ReverseSequence", inputs=2)
def reverse_sequences(node: Node) -> Labels:
    lengths = along(per(node[1], 0), node.get("batch_axis", 1), node[0].ndim)
    return join(spread(node[0], [node.get("time_axis", 0)]), lengths)


def _gather(data: Labels, indices: Tensor, axis: int) -> Labels:
    axis, count = range(data.ndim)[axis], len(indices.shape)
    picked = _pick(np.moveaxis(data, axis, 0), [indices.value if indices.known else None], indices.shape)
    picked = join(picked, _widened(indices.labels, picked.ndim))
    return np.moveaxis(picked, list(range(count)), list(range(axis, axis + count)))


def _element_places(node: Node) -> list[Index]:
    indices = node.tensor(1)
    if len(indices.shape) != node[0].ndim:
        raise ValueError("its indices and its data differ in rank")
    places = _own_places(indices.shape)
    places[node.get("axis", 0)] = indices.value if indices.known else None
    return places


def _tuple_places(node: Node, shared: int) -> list[Index]:
    """A part of the tuples may be known, such as the row's number, where another is not."""
    indices = node.tensor(1)
    if indices.shape[:shared] != node[0].shape[:shared] or shared + indices.shape[-1] > node[0].ndim:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(node[0].shape)}")
    parts = range(indices.shape[-1])
    given = [None if total(indices.labels[..., part]) else indices.value[..., part] for part in parts]
    return _own_places(indices.shape[:-1])[:shared] + given


def _own_places(shape: Shape) -> list[Index]:
    check_size([max(shape, default=0)])
    return list(np.indices(shape, sparse=True))


def _pick(data: Labels, places: Sequence[Index], shape: Shape) -> Labels:
    """`data[places]`, where `places` broadcast to `shape`."""
    full = [*shape, *data.shape[len(places) :]]
    if 0 in full:
        return stretch(np.uint64(0), full)
    _check_bounds(data, places)
    small = core(over(data, [axis for axis, place in enumerate(places) if place is None]))
    index = _index(places, small.shape, len(shape))
    check_size([*np.broadcast_shapes(*(part.shape for part in index)), *small.shape[len(places) :]])
    return stretch(small[index], full)


def _place(data: Labels, places: Sequence[Index], updates: Labels) -> Labels:
    """Each target keeps its own label, and takes that of every update that may land on it."""
    if not updates.size or not total(updates):
        return data
    _check_bounds(data, places)
    rank = updates.ndim - (data.ndim - len(places))
    small = core(updates, range(rank))
    sizes = [1 if place is None else size for place, size in zip(places, data.shape, strict=False)]
    check_size(small.shape)
    check_size([*sizes, *small.shape[rank:]])
    landed = np.zeros([*sizes, *small.shape[rank:]], np.uint64)
    index = tuple(np.broadcast_to(part, small.shape[:rank]) for part in _index(places, sizes, rank))
    np.bitwise_or.at(landed, index, small)
    return join(data, landed)


def _index(places: Sequence[Index], sizes: Shape, rank: int) -> tuple[NDArray[np.int64], ...]:
    if not places:
        raise ValueError("its indices are empty tuples")
    first = np.zeros([1] * rank, np.int64)
    pairs = zip(places, sizes, strict=False)
    return tuple(first if place is None or size == 1 else place.astype(np.int64) for place, size in pairs)


def _check_bounds(data: Labels, places: Sequence[Index]) -> None:
    for place, size in zip(places, data.shape, strict=False):
        if place is not None and not -size <= place.min() <= place.max() < size:
            raise ValueError(f"an index lies outside an axis of {size}")


def _widened(labels: Labels, rank: int) -> Labels:
    return labels[(..., *[None] * (rank - labels.ndim))]
