"""An embedding model as the runner sees it: embeddings, layers, and pooling in place of a head."""

from dataclasses import dataclass

import numpy as np

from isobatch.kernels.interface import Array, Floats, Kernels, Matrix
from isobatch.layers.block import PostNormBlock
from isobatch.layers.interface import LayerState, LayerWork
from isobatch.layers.norm import LayerNorm
from isobatch.models.sentence import SentenceConfig
from isobatch.step import Step


@dataclass(frozen=True)
class Encoder:
    kernels: Kernels
    words: Matrix
    segments: Matrix
    positions: Matrix
    norm: LayerNorm
    layers: list[PostNormBlock]
    sentence: SentenceConfig
    width: int
    vocab: int
    context: int

    @property
    def states(self) -> list[LayerState]:
        return [layer.mixer.state for layer in self.layers]

    @property
    def works(self) -> list[LayerWork]:
        return [layer.work for layer in self.layers]

    def embed(self, step: Step) -> Array:
        kernels = self.kernels
        x = kernels.embed(self.words, step.tokens, 1.0)
        kernels.add_scaled(x, kernels.embed(self.segments, np.zeros_like(step.tokens), 1.0), 1.0)
        kernels.add_scaled(x, kernels.embed(self.positions, step.positions, 1.0), 1.0)
        return self.norm(x)

    def pool(self, x: Array, step: Step) -> Array:
        if self.sentence.pooling == "cls":
            pooled = self.kernels.take(x, step.starts[:-1])
        else:
            pooled = self.kernels.mean_rows(x, step.starts)
        return self.kernels.unit_length(pooled) if self.sentence.normalise else pooled

    def shorten(self, vector: Floats, dimensions: int) -> Floats:
        """The first dimensions, at unit length again if the whole was."""
        if dimensions == len(vector) or not self.sentence.normalise:
            return vector[:dimensions]
        shortened: Floats = self.kernels.floats(
            self.kernels.unit_length(self.kernels.vector(vector[None, :dimensions]))
        )[0]
        return shortened
