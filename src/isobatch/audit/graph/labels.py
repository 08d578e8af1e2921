"""A label for each element of a tensor, which says what can have influenced it.

A row's label is its number beside that number's complement. Joining is then a bitwise OR, and an element that
two rows reached has some bit set in both halves. The label 0 marks a constant, whose value is at hand.

Labels are stored once along each axis on which they are all alike, as a broadcast view, so that weights and
wide activations take no memory.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.uint64]
Shape = Sequence[int]

ROW_BITS = 12
MOST_ROWS = 1 << ROW_BITS
HALF = np.uint64(MOST_ROWS - 1)
ROWS = np.uint64((1 << 2 * ROW_BITS) - 1)
UNKNOWN = np.uint64(1 << 2 * ROW_BITS)
"""It holds no row's data, but its value is not known."""
MARKS = [np.uint64(1 << bit) for bit in range(2 * ROW_BITS + 1, 64)]
"""Each is put on the elements at which one node first mixed rows."""
MOST_ELEMENTS = 1 << 25


class TooLarge(Exception):
    pass


def check_size(shape: Iterable[int]) -> None:
    if (size := math.prod(map(int, shape))) > MOST_ELEMENTS:
        raise TooLarge(f"it needs {size:,} elements at once, and the limit is {MOST_ELEMENTS:,}")


def of_rows(shape: Shape, axis: int, batch: int) -> Labels:
    """Each row has an equal run of `axis`."""
    check_size([shape[axis]])
    rows = np.arange(batch, dtype=np.uint64).repeat(shape[axis] // batch)
    return stretch(along(rows << np.uint64(ROW_BITS) | rows ^ HALF, axis, len(shape)), shape)


def constant(shape: Shape) -> Labels:
    return stretch(np.uint64(0), shape)


def stretch(labels: Labels | np.uint64, shape: Shape) -> Labels:
    return np.broadcast_to(labels, tuple(map(int, shape)))


def along(labels: Labels, axis: int, rank: int) -> Labels:
    """A vector, laid along one of `rank` axes."""
    axis = range(rank)[axis]
    return labels[(None,) * axis + (slice(None),) + (None,) * (rank - axis - 1)]


def core(labels: Labels, keep: Iterable[int] = ()) -> Labels:
    """With each repeated axis cut to one element, but for those to `keep`."""
    kept = {range(labels.ndim)[axis] for axis in keep}
    cuts = [slice(None if step or axis in kept else 1) for axis, step in enumerate(labels.strides)]
    return labels[(*cuts, ...)]


def tidy(labels: Labels) -> Labels:
    """The same labels, stored as few times as can be."""
    small = core(labels)
    for axis in reversed(range(small.ndim)):
        first = small[(slice(None),) * axis + (slice(1),)]
        if small.shape[axis] > 1 and (small == first).all():
            small = first
    return stretch(small.copy(), labels.shape)


def join(*parts: Labels | np.uint64) -> Labels:
    """Element by element, with broadcasting."""
    arrays = [np.asarray(part) for part in parts]
    cores = [core(array) for array in arrays]
    check_size(np.broadcast_shapes(*(small.shape for small in cores)))
    return stretch(functools.reduce(np.bitwise_or, cores), np.broadcast_shapes(*(a.shape for a in arrays)))


def over(labels: Labels, axes: Iterable[int]) -> Labels:
    """Joined along `axes`, which stay with one element."""
    gone = {range(labels.ndim)[axis] for axis in axes}
    joined = np.bitwise_or.reduce(core(labels), tuple(gone), keepdims=True)
    return stretch(joined, [1 if axis in gone else size for axis, size in enumerate(labels.shape)])


def spread(labels: Labels, axes: Iterable[int]) -> Labels:
    """Each element gets the join along `axes`."""
    return stretch(over(labels, axes), labels.shape)


def per(labels: Labels, axis: int) -> Labels:
    """The join of each slice along `axis`, as a vector."""
    axis = range(labels.ndim)[axis]
    return over(labels, set(range(labels.ndim)) - {axis}).reshape(labels.shape[axis])


def total(*parts: Labels) -> np.uint64:
    return functools.reduce(np.bitwise_or, (np.bitwise_or.reduce(core(p), None) for p in parts), np.uint64(0))


def reshape(labels: Labels, shape: Shape) -> Labels:
    """Axes are taken in runs that have the same size before and after. A run that repeats is not written."""
    if math.prod(shape) != labels.size or min(shape, default=0) < 0:
        raise ValueError(f"{list(labels.shape)} cannot be reshaped to {list(shape)}")
    small, keep, target = core(labels), list[int](), list[int]()
    if small.size <= 1:
        return stretch(total(small), shape)
    old = new = 0
    while old < labels.ndim and new < len(shape):
        end, stop = old + 1, new + 1
        while (before := math.prod(labels.shape[old:end])) != (after := math.prod(shape[new:stop])):
            end, stop = end + (before < after), stop + (after < before)
        varies = max(small.shape[old:end]) > 1
        keep += range(old, end) if varies else []
        target += shape[new:stop] if varies else [1] * (stop - new)
        old, new = end, stop
    check_size(target)
    return stretch(core(labels, keep).reshape([*target, *shape[new:]]), shape)


def concatenate(parts: Sequence[Labels], axis: int) -> Labels:
    axis = range(parts[0].ndim)[axis]
    shape = list(parts[0].shape)
    if any((*p.shape[:axis], shape[axis], *p.shape[axis + 1 :]) != parts[0].shape for p in parts):
        raise ValueError(f"{[list(part.shape) for part in parts]} differ off axis {axis}")
    shape[axis] = sum(part.shape[axis] for part in parts)
    if not total(*parts) or not math.prod(shape):
        return constant(shape)
    sizes = [max(each) for each in zip(*(core(part).shape for part in parts), strict=True)]
    check_size([*sizes[:axis], shape[axis], *sizes[axis + 1 :]])
    cuts = tuple(slice(None if i == axis else size) for i, size in enumerate(sizes))
    return stretch(np.concatenate([part[cuts] for part in parts], axis), shape)


def mixed(labels: Labels) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = labels >> np.uint64(ROW_BITS) & labels & HALF != 0
    return found
