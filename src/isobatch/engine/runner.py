"""The loop over layers, and the memory of their state."""

from collections.abc import Iterator

from isobatch.kernels.interface import Array
from isobatch.layers.interface import Context
from isobatch.models.encoder import Encoder
from isobatch.models.registry import Model
from isobatch.step import Step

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


class Runner:
    def __init__(self, model: Model, pages: int) -> None:
        self._model = model
        if isinstance(model, Encoder):  # Nothing outlives a layer, so all use the same memory.
            self._states = [model.layers[0].mixer.state.allocate(pages)] * len(model.layers)
        else:
            self._states = [layer.mixer.state.allocate(pages) for layer in model.layers]

    def run(self, step: Step) -> Iterator[Array]:
        """Runs the layers now.

        The result gives the logits of `step.outputs`, some rows at a time, or an encoder's vectors.
        """
        model, kernels = self._model, self._model.kernels
        context = Context(step, kernels.batch(step))
        x = model.embed(step)
        for i, state in enumerate(self._states):
            layer = model.layers[i]
            x = layer.mix(x, context, state)
            if layer is model.layers[-1] and not isinstance(model, Encoder):
                x = kernels.take(x, step.outputs)  # From here on, no row affects another.
            x = layer.feed(x)
        if isinstance(model, Encoder):
            return iter([model.pool(x, step)])
        rows = max(1, LOGIT_BYTES // (4 * model.vocab))
        return (model.head(x[first : first + rows]) for first in range(0, len(x), rows))
