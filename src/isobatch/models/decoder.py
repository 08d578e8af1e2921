"""A language model as the runner sees it: an embedding, layers and a head."""

from dataclasses import dataclass

from isobatch.kernels.interface import Array, Kernels, Matrix
from isobatch.layers.block import Block
from isobatch.layers.norm import RmsNorm
from isobatch.step import Step


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Matrix
    layers: list[Block]
    norm: RmsNorm
    output: Matrix
    width: int
    vocab: int
    context: int
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0

    def embed(self, step: Step) -> Array:
        return self.kernels.embed(self.embedding, step.tokens, self.embedding_scale)

    def head(self, x: Array) -> Array:
        logits = self.kernels.linear(self.norm(x), self.output)
        if self.logit_divisor != 1:
            self.kernels.divide(logits, self.logit_divisor)
        return logits
