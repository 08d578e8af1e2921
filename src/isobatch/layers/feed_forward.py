"""Feed-forward blocks: plain, gated, or a mixture of experts."""

from collections.abc import Sequence

from isobatch.experts.interface import Placement
from isobatch.kernels.interface import Array, GatedWeights, Kernels, Weights
from isobatch.layers.interface import Work


class Mlp:
    def __init__(self, kernels: Kernels, up: Weights, down: Weights) -> None:
        self._kernels = kernels
        self._matrices = kernels.matrix(up), kernels.matrix(down)
        inner, width = up.weight.height, up.weight.width
        self.work = Work(2 * inner * width, 2 * inner * width, floats=2 * inner + width)

    def __call__(self, x: Array, chosen: list[Array]) -> Array:
        return self._kernels.mlp(x, *self._matrices)


class GatedMlp:
    def __init__(self, kernels: Kernels, weights: GatedWeights) -> None:
        self._kernels = kernels
        self._weights = kernels.expert_set([weights])
        self.work = _work([weights], slots=1)

    def __call__(self, x: Array, chosen: list[Array]) -> Array:
        return self._kernels.experts(x, None, self._weights)


class Moe:
    """Each token takes its `slots` best experts. None is dropped, so tokens cannot crowd each other."""

    def __init__(
        self, kernels: Kernels, place: Placement, router: Weights, experts: Sequence[GatedWeights], slots: int
    ) -> None:
        self._kernels = kernels
        # A rounding in the router can swap a whole expert, and its product is tiny.
        self._router = kernels.matrix(router, exact=True)
        self._experts = place(kernels, experts)
        self._slots = slots
        work = _work(experts, slots, router.weight.height * router.weight.width)
        self.work = work._replace(experts=len(experts), slots=slots)

    def __call__(self, x: Array, chosen: list[Array]) -> Array:
        choices, weights = self._kernels.route(self._kernels.linear(x, self._router), self._slots)
        chosen.append(choices)
        self._experts.submit(x, choices)
        return self._kernels.combine(self._experts.result(), weights)


def _work(experts: Sequence[GatedWeights], slots: int, router: int = 0) -> Work:
    inner, width = experts[0].gate.weight.height, experts[0].gate.weight.width
    each = 3 * inner * width
    return Work(router + slots * each, router + len(experts) * each, floats=slots * (inner + width))
