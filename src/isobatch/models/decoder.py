"""A language model as the runner sees it: an embedding, layers and a head."""

from dataclasses import dataclass

from isobatch.kernels.interface import Array, Kernels, Matrix
from isobatch.layers.block import Block
from isobatch.layers.interface import LayerState, LayerWork
from isobatch.layers.norm import Norm
from isobatch.step import Step


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Matrix
    layers: list[Block]
    norm: Norm
    output: Matrix
    width: int
    vocab: int
    context: int
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    positions: Matrix | None = None

    @property
    def states(self) -> list[LayerState]:
        return [layer.mixer.state for layer in self.layers]

    @property
    def works(self) -> list[LayerWork]:
        return [layer.work for layer in self.layers]

    def embed(self, step: Step) -> Array:
        x = self.kernels.embed(self.embedding, step.tokens, self.embedding_scale)
        if self.positions is not None:
            self.kernels.add_scaled(x, self.kernels.embed(self.positions, step.positions, 1.0), 1.0)
        return x

    def head(self, x: Array) -> Array:
        logits = self.kernels.linear(self.norm(x), self.output)
        if self.logit_divisor != 1:
            self.kernels.divide(logits, self.logit_divisor)
        return logits
