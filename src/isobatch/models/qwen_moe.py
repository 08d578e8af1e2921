"""Qwen2-MoE, with a shared expert that has a gate of its own, and Qwen3-MoE, with none."""

from isobatch.checkpoint.files import Fields
from isobatch.kernels.interface import Routing
from isobatch.layers.attention import Attention
from isobatch.layers.interface import FeedForward
from isobatch.models.common import Count, Whole, check_experts
from isobatch.models.parts import Parts
from isobatch.models.qwen import Qwen2


class Qwen2Moe(Qwen2, kw_only=True):
    qkv_bias: bool = True
    num_experts: Whole = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    shared_expert_intermediate_size: Whole = 5632
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts:
            check_experts(self.num_experts, self.num_experts_per_tok)

    def slides(self, i: int) -> bool:
        return i % 2 == 0 and i < self.max_window_layers

    def attention(self, parts: Parts, name: str, window: int) -> Attention:
        return parts.attention(name, self.qkv_bias, window=window)

    def feed_forward(self, parts: Parts, i: int, name: str) -> FeedForward:
        if not self.num_experts or i in self.mlp_only_layers or (i + 1) % self.decoder_sparse_step:
            return parts.mlp(name)
        shared = None
        if inner := self.shared_expert_intermediate_size:
            share = parts.tensors.linear(f"{name}.shared_expert_gate", 1, self.hidden_size)
            shared = parts.dense(parts.gated(f"{name}.shared_expert", inner), share)
        experts = parts.experts(f"{name}.experts", self.num_experts, self.moe_intermediate_size)
        return parts.moe(
            f"{name}.gate", experts, Routing(self.num_experts_per_tok, normalise=self.norm_topk_prob), shared
        )


class Qwen3Moe(Qwen2Moe, kw_only=True):
    num_experts: Whole = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768

    @classmethod
    def adapt(cls, fields: Fields) -> Fields:
        renamed = {"num_experts": fields.get("num_local_experts")} | super().adapt(fields)
        return renamed | {"shared_expert_intermediate_size": 0, "layer_types": None}

    def slides(self, i: int) -> bool:
        return True

    def attention(self, parts: Parts, name: str, window: int) -> Attention:
        return parts.attention(name, window=window, norms=parts.head_norms(name))
