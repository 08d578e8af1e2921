"""Granite MoE: Llama's attention, a mixture of experts in every layer, and four constant multipliers."""

from isobatch.checkpoint.tensors import Tensors
from isobatch.experts.interface import Placement
from isobatch.kernels.interface import GatedWeights, Kernels, Weights
from isobatch.layers.feed_forward import Moe
from isobatch.layers.rotary import Positive
from isobatch.models.common import Count, DecoderConfig, build_decoder
from isobatch.models.decoder import Decoder


class GraniteMoe(DecoderConfig, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok is above num_local_experts")

    def build(self, tensors: Tensors, kernels: Kernels, place: Placement) -> Decoder:
        width, inner, count = self.hidden_size, self.intermediate_size, self.num_local_experts

        def moe(layer: str) -> Moe:
            name = f"{layer}.block_sparse_moe"
            gate_up = tensors.take(f"{name}.input_linear.weight", count, 2 * inner, width).split(2 * count)
            down = tensors.take(f"{name}.output_linear.weight", count, width, inner).split(count)
            experts = [
                GatedWeights(Weights(gate_up[2 * i]), Weights(gate_up[2 * i + 1]), Weights(down[i]))
                for i in range(count)
            ]
            router = tensors.linear(f"{name}.router.layer", count, width)
            return Moe(kernels, place, router, experts, self.num_experts_per_tok)

        return build_decoder(
            self,
            tensors,
            kernels,
            moe,
            attention_scale=self.attention_multiplier,
            residual_scale=self.residual_multiplier,
            embedding_scale=self.embedding_multiplier,
            logit_divisor=self.logits_scaling,
        )
