"""Llama, and the dense models that share its layout, such as SmolLM2."""

from isobatch.checkpoint.tensors import Tensors
from isobatch.experts.interface import Placement
from isobatch.kernels.interface import GatedWeights, Kernels
from isobatch.layers.feed_forward import GatedMlp
from isobatch.models.common import DecoderConfig, build_decoder
from isobatch.models.decoder import Decoder


class Llama(DecoderConfig, kw_only=True):
    mlp_bias: bool = False

    def build(self, tensors: Tensors, kernels: Kernels, place: Placement) -> Decoder:
        width, inner = self.hidden_size, self.intermediate_size

        def mlp(layer: str) -> GatedMlp:
            weights = GatedWeights(
                tensors.linear(f"{layer}.mlp.gate_proj", inner, width, self.mlp_bias),
                tensors.linear(f"{layer}.mlp.up_proj", inner, width, self.mlp_bias),
                tensors.linear(f"{layer}.mlp.down_proj", width, inner, self.mlp_bias),
            )
            return GatedMlp(kernels, weights)

        return build_decoder(self, tensors, kernels, mlp)
