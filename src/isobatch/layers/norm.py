"""Normalisation."""

from isobatch.kernels.interface import Array, Kernels, Tensor


class LayerNorm:
    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor, eps: float) -> None:
        self._kernels = kernels
        self._weights = kernels.vector(weight.floats()), kernels.vector(bias.floats())
        self._eps = eps

    def __call__(self, x: Array) -> Array:
        return self._kernels.layer_norm(x, *self._weights, self._eps)


class RmsNorm:
    def __init__(self, kernels: Kernels, weight: Tensor, eps: float) -> None:
        self._kernels = kernels
        self._weight = kernels.vector(weight.floats())
        self._eps = eps

    def __call__(self, x: Array) -> Array:
        return self._kernels.rms_norm(x, self._weight, self._eps)
