"""A tensor as the proof sees it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from isobatch.audit.graph.labels import UNKNOWN, Labels, check_size, constant, core, join, tidy, total

Value = NDArray[Any]


class Tensor:
    """An element's value is known exactly where its label is 0. It is computed only if a rule asks."""

    def __init__(self, labels: Labels, compute: Callable[[], Value] | None = None) -> None:
        self.labels = tidy(labels if compute else join(labels, UNKNOWN))
        self.shape = self.labels.shape
        self.known = compute is not None and not total(self.labels)
        self._compute = compute if self.known or not core(self.labels).all() else None
        self._value: Value | None = None
        self.stored_as: int | None = None
        """ONNX's element type, if the file holds the tensor."""

    @classmethod
    def of(cls, value: Value) -> "Tensor":
        return cls(constant(value.shape), lambda: value)

    @classmethod
    def stored(cls, proto: TensorProto) -> "Tensor":
        """Data in another file counts as not known. Only weights are that large."""
        inside = proto.data_location != TensorProto.EXTERNAL
        tensor = cls(constant(proto.dims), (lambda: numpy_helper.to_array(proto)) if inside else None)
        tensor.stored_as = proto.data_type
        return tensor

    @property
    def value(self) -> Value:
        if self._value is None:
            check_size(self.shape)
            # Booleans stand in for what is unknown, since they take the type of whatever they are put beside.
            value = np.asarray(self._compute()) if self._compute else np.zeros(self.shape, np.bool_)
            if value.shape != self.shape:
                raise ValueError(f"a constant of shape {list(self.shape)} came out as {list(value.shape)}")
            self._value, self._compute = value, None
        return self._value
