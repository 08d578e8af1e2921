"""Feed-forward blocks: plain, gated, or a mixture of experts."""

from collections.abc import Sequence

from isobatch.experts.interface import Placement
from isobatch.kernels.interface import ActivationKind, Array, GatedWeights, Kernels, Routing, Tensor, Weights
from isobatch.layers.interface import LayerWork


class Mlp:
    def __init__(
        self, kernels: Kernels, up: Weights, down: Weights, activation: ActivationKind = "gelu"
    ) -> None:
        self._kernels, self._activation = kernels, activation
        self._matrices = kernels.matrix(up), kernels.matrix(down)
        self.work = LayerWork.of(up, down, floats=2 * up.weight.height + up.weight.width)

    def __call__(self, x: Array, chosen: list[Array]) -> Array:
        return self._kernels.mlp(x, *self._matrices, self._activation)


class GatedMlp:
    """With `share`, the result is weighted by the sigmoid of that one output."""

    def __init__(
        self, kernels: Kernels, weights: GatedWeights, share: Weights | None = None, wide: bool = False
    ) -> None:
        self._kernels = kernels
        self._sets = kernels.gated_sets(weights, wide)
        self._share = kernels.matrix(share, exact=True) if share else None
        self.work = _work([weights], top_k=1)

    def __call__(self, x: Array, chosen: list[Array]) -> Array:
        result, *others = (self._kernels.experts(x, None, each) for each in self._sets)
        for other in others:
            self._kernels.add_scaled(result, other, 1.0)
        if self._share is not None:
            self._kernels.gate(result, self._kernels.linear(x, self._share), "sigmoid")
        return result


class Moe:
    """Each token takes its best experts and any `shared` one. None is dropped, so none can crowd another."""

    def __init__(
        self,
        kernels: Kernels,
        place: Placement,
        router: Weights,
        experts: Sequence[GatedWeights],
        routing: Routing,
        shared: GatedMlp | None = None,
        bias: Tensor | None = None,
    ) -> None:
        self._kernels, self._routing, self._shared = kernels, routing, shared
        # A rounding in the router can swap a whole expert, and its product is tiny.
        self._router = kernels.matrix(router, exact=True)
        self._bias = kernels.vector(bias.floats()) if bias else None
        self._experts = place(kernels, experts)
        work = _work(experts, routing.top_k, router.weight.height * router.weight.width)
        self.work = (work.then(shared.work) if shared else work)._replace(
            experts=len(experts), top_k=routing.top_k
        )

    def __call__(self, x: Array, chosen: list[Array]) -> Array:
        kernels = self._kernels
        choices, weights = kernels.route(kernels.linear(x, self._router), self._routing, self._bias)
        chosen.append(choices)
        self._experts.submit(x, choices)
        shared = self._shared(x, chosen) if self._shared else None
        result = kernels.combine(self._experts.result(), weights)
        if shared is not None:
            kernels.add_scaled(result, shared, 1.0)
        return result


def _work(experts: Sequence[GatedWeights], top_k: int, router: int = 0) -> LayerWork:
    inner, width = experts[0].gate.weight.height, experts[0].gate.weight.width
    each = 3 * inner * width
    return LayerWork(router + top_k * each, router + len(experts) * each, floats=top_k * (inner + width))
