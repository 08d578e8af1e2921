"""The loop over layers, and the memory of their state."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from isobatch.engine.diagonal import Grid
from isobatch.kernels.interface import Array
from isobatch.layers.interface import Context, Visit
from isobatch.models.armt import MemoryDecoder
from isobatch.models.encoder import Encoder
from isobatch.models.registry import Model
from isobatch.step import Capacity, Ints, Step

# Logits exist for only this many bytes' worth of rows at a time.
LOGIT_BYTES = 32 << 20


class Runner:
    def __init__(self, model: Model, capacity: Capacity) -> None:
        self._model = model
        self.attention_tokens: int | None = None
        """If set, each mixer takes a step in parts of at most this size. The experts take it whole."""
        self.replay: Callable[[Step], Array | None] | None = None
        """A quicker way to do what `through` does, for the steps that it gives a result for."""
        if isinstance(model, Encoder):  # Nothing outlives a layer, so all use the same memory.
            self._states = [model.states[0].allocate(capacity)] * len(model.states)
        else:
            self._states = [state.allocate(capacity) for state in model.states]
        self.grid = Grid(model.stack, self._states[0]) if isinstance(model, MemoryDecoder) else None

    def run(
        self, step: Step, routes: list[Ints] | None = None, visit: Visit | None = None
    ) -> Iterator[Array]:
        """Runs the layers now.

        The result gives the logits of `step.outputs`, some rows at a time, or an encoder's vectors.
        `routes` gets each MoE layer's choice of experts for those rows.
        """
        model = self._model
        x = self.replay(step) if self.replay and routes is None and not visit else None
        if x is None:
            x = self.through(step, routes, visit)
        if isinstance(model, Encoder):
            return iter([model.pool(x, step)])
        rows = max(1, LOGIT_BYTES // (4 * model.vocab))
        return (model.head(x[first : first + rows]) for first in range(0, len(x), rows))

    def through(self, step: Step, routes: list[Ints] | None = None, visit: Visit | None = None) -> Array:
        """The residual stream after the last layer. For a decoder it has the rows of `step.outputs`."""
        x = self._model.embed(step)
        if visit:
            visit(-1, x)
        return self.grid.run(step, x, visit) if self.grid else self._layers(step, x, routes, visit)

    def outputs_in(self, step: Step, layer: int, x: Array) -> Array:
        """A copy of the rows of `step.outputs`, from what a visitor is shown."""
        narrowed = layer == len(self._states) - 1 and not self.grid
        return self._model.kernels.take(x, np.arange(len(x), dtype=np.int32) if narrowed else step.outputs)

    def _layers(self, step: Step, x: Array, routes: list[Ints] | None, visit: Visit | None) -> Array:
        model, kernels = self._model, self._model.kernels
        parts = self._parts(step)
        for i, state in enumerate(self._states):
            layer = model.layers[i]
            if len(parts) == 1:
                x = layer.mix(x, parts[0][1], state)
            else:
                for rows, context in parts:
                    x[rows] = layer.mix(x[rows], context, state)
            if narrowed := layer is model.layers[-1] and not isinstance(model, Encoder):
                x = kernels.take(x, step.outputs)  # From here on, no row affects another.
            chosen: list[Array] = []
            x = layer.feed(x, chosen)
            if chosen and routes is not None:
                routes.append(kernels.ints(chosen[0] if narrowed else kernels.take(chosen[0], step.outputs)))
            if visit:
                visit(i, x)
        return x

    def _parts(self, step: Step) -> list[tuple[slice, Context]]:
        kernels, size = self._model.kernels, len(step.tokens)
        count = -(-size // (self.attention_tokens or size))
        return [
            (slice(first, end), Context.of(kernels, step.part(first, end) if count > 1 else step))
            for first, end in pairwise(size * i // count for i in range(count + 1))
        ]
