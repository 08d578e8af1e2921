"""The loop over layers, and the memory of their state."""

from collections.abc import Iterator

from isobatch.kernels.interface import Array
from isobatch.layers.interface import Context
from isobatch.models.decoder import Decoder
from isobatch.step import Step

# Logits exist for only this many bytes' worth of rows at a time.
LOGIT_BYTES = 32 << 20
# What a step's intermediate arrays may take, which bounds its tokens.
WORKSPACE_BYTES = 160 << 20
ROWS_PER_EXPERT = 128


def page_bytes(model: Decoder) -> int:
    return sum(layer.mixer.state.page_bytes for layer in model.layers)


def best_step_tokens(model: Decoder) -> int:
    """Enough to give each expert the rows that hide fetching it. More pushes activations out of cache."""
    sparsity = max(layer.feed_forward.work.stored / layer.feed_forward.work.weights for layer in model.layers)
    return max(512, ROWS_PER_EXPERT * round(sparsity))


def most_step_tokens(model: Decoder) -> int:
    floats = max(max(layer.mixer.work.floats, layer.feed_forward.work.floats) for layer in model.layers)
    return max(256, WORKSPACE_BYTES // (4 * (floats + 4 * model.width)))


class Runner:
    def __init__(self, model: Decoder, pages: int) -> None:
        self._model = model
        self._states = [layer.mixer.state.allocate(pages) for layer in model.layers]

    def run(self, step: Step) -> Iterator[Array]:
        """Runs the layers now. The result gives the logits of `step.outputs`, some rows at a time."""
        model, kernels = self._model, self._model.kernels
        context = Context(step, kernels.batch(step))
        x = model.embed(step.tokens)
        for layer, state in zip(model.layers, self._states, strict=True):
            layer.mix(x, context, state)
            if layer is model.layers[-1]:  # From here on, no row affects another.
                x = kernels.take(x, step.outputs)
            layer.feed(x)
        rows = max(1, LOGIT_BYTES // (4 * model.vocab))
        return (model.head(x[first : first + rows]) for first in range(0, len(x), rows))
