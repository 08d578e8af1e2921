"""Llama as an associative recurrent memory transformer. The format is our own: see docs/papers/mixers.md."""

from typing import Annotated, Literal

import msgspec

from isobatch.layers.memory import MemoryLayers, MemoryWeights
from isobatch.models.common import Count, Length
from isobatch.models.heads import LmHead
from isobatch.models.model import Embedding, Model
from isobatch.models.parts import Decoder, Parts, embedding_and_head


class Armt(Decoder, kw_only=True):
    format_version: Literal[1]
    segment_size: Count
    num_memory_tokens: Count
    memory_key_size: Annotated[int, msgspec.Meta(ge=2, le=4096)]
    max_position_embeddings: Length = 1 << 20

    def assemble(self, parts: Parts) -> Model:
        width, key = self.hidden_size, self.memory_key_size

        def layer(name: str) -> MemoryWeights:
            written = ("k", key, False), ("v", width, False), ("rate", 1, True)
            return MemoryWeights(
                parts.tensors.linear(f"{name}.memory.q_proj", key, width),
                parts.norm_weight(f"{name}.input_layernorm", width),
                *parts.projections(f"{name}.self_attn"),
                parts.norm_weight(f"{name}.post_attention_layernorm", width),
                parts.gated(f"{name}.mlp", self.intermediate_size),
                [
                    parts.tensors.linear(f"{name}.memory.{part}_proj", size, width, bias)
                    for part, size, bias in written
                ],
            )

        embedding, head = embedding_and_head(self, parts.tensors, parts.kernels, "model.embed_tokens", width)
        stack = MemoryLayers(
            parts.kernels,
            [layer(f"model.layers.{i}") for i in range(self.num_hidden_layers)],
            parts.tensors.take("model.memory_tokens", self.num_memory_tokens, width).floats(),
            self.segment_size,
            self.head_size,
            parts.rotary,
            self.rms_norm_eps,
        )
        lm_head = LmHead(parts.kernels, parts.norm("model.norm"), head(), self.vocab_size)
        return Model(
            parts.kernels,
            Embedding(embedding),
            [],
            lm_head,
            width,
            self.vocab_size,
            self.context,
            stack=stack,
        )
