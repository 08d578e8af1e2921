"""Mistral, which is Llama with a window, and Mixtral, which adds experts."""

from typing import ClassVar

from isobatch.kernels.interface import Routing
from isobatch.layers.block import Block
from isobatch.layers.interface import FeedForward
from isobatch.layers.rotary import Base, Positive
from isobatch.models.common import Count, Length, Whole, check_experts
from isobatch.models.parts import Decoder, Parts


class Mistral(Decoder, kw_only=True):
    REFUSED: ClassVar = ("layer_types",)

    max_position_embeddings: Length = 131072
    sliding_window: Whole = 4096

    def block(self, parts: Parts, i: int, name: str) -> Block:
        attention = parts.attention(f"{name}.self_attn", window=self.sliding_window)
        return parts.block(name, attention, self.feed_forward(parts, name))

    def feed_forward(self, parts: Parts, layer: str) -> FeedForward:
        return parts.mlp(f"{layer}.mlp")


class Mixtral(Mistral, kw_only=True):
    sliding_window: Whole = 0
    rope_theta: Base = 1e6
    rms_norm_eps: Positive = 1e-5
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_experts(self.num_local_experts, self.num_experts_per_tok)

    def feed_forward(self, parts: Parts, layer: str) -> FeedForward:
        name = f"{layer}.mlp" if f"{layer}.mlp.gate.weight" in parts.tensors else f"{layer}.block_sparse_moe"
        experts = parts.experts(
            f"{name}.experts", self.num_local_experts, self.intermediate_size, ("w1", "w3", "w2")
        )
        return parts.moe(f"{name}.gate", experts, Routing(self.num_experts_per_tok))
