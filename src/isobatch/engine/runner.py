"""The loop over layers, and the memory of their state."""

from collections.abc import Iterator

from isobatch.kernels.interface import Array
from isobatch.layers.interface import Context
from isobatch.models.encoder import Encoder
from isobatch.models.registry import Model
from isobatch.step import Ints, Step

# Logits exist for only this many bytes' worth of rows at a time.
LOGIT_BYTES = 32 << 20
# What a step's intermediate arrays may take, which bounds its tokens.
WORKSPACE_BYTES = 160 << 20
ROWS_PER_EXPERT = 128


def page_bytes(model: Model) -> int:
    return sum(layer.mixer.state.page_bytes for layer in model.layers)


def best_step_tokens(model: Model) -> int:
    """Enough to give each expert the rows that hide fetching it. More pushes activations out of cache."""
    sparsity = max(layer.feed_forward.work.stored / layer.feed_forward.work.weights for layer in model.layers)
    return max(512, ROWS_PER_EXPERT * round(sparsity))


def most_step_tokens(model: Model) -> int:
    floats = max(max(layer.mixer.work.floats, layer.feed_forward.work.floats) for layer in model.layers)
    return max(256, WORKSPACE_BYTES // (4 * (floats + 4 * model.width)))


def expert_shape(model: Model) -> tuple[int, int, int]:
    """The layers that have experts, the experts in each, and how many of them a token takes."""
    routed = [layer.feed_forward.work for layer in model.layers if layer.feed_forward.work.experts]
    return (len(routed), routed[0].experts, routed[0].slots) if routed else (0, 0, 0)


class Runner:
    def __init__(self, model: Model, pages: int) -> None:
        self._model = model
        if isinstance(model, Encoder):  # Nothing outlives a layer, so all use the same memory.
            self._states = [model.layers[0].mixer.state.allocate(pages)] * len(model.layers)
        else:
            self._states = [layer.mixer.state.allocate(pages) for layer in model.layers]

    def run(self, step: Step, routes: list[Ints] | None = None) -> Iterator[Array]:
        """Runs the layers now.

        The result gives the logits of `step.outputs`, some rows at a time, or an encoder's vectors.
        `routes` gets each MoE layer's choice of experts for those rows.
        """
        model, kernels = self._model, self._model.kernels
        context = Context(step, kernels.batch(step))
        x = model.embed(step)
        for i, state in enumerate(self._states):
            layer = model.layers[i]
            x = layer.mix(x, context, state)
            if narrowed := layer is model.layers[-1] and not isinstance(model, Encoder):
                x = kernels.take(x, step.outputs)  # From here on, no row affects another.
            chosen: list[Array] = []
            x = layer.feed(x, chosen)
            if chosen and routes is not None:
                routes.append(kernels.ints(chosen[0] if narrowed else kernels.take(chosen[0], step.outputs)))
        if isinstance(model, Encoder):
            return iter([model.pool(x, step)])
        rows = max(1, LOGIT_BYTES // (4 * model.vocab))
        return (model.head(x[first : first + rows]) for first in range(0, len(x), rows))
