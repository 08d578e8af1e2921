"""Llama, and the dense models that share its layout, such as SmolLM2."""

from isobatch.checkpoint.tensors import Tensors
from isobatch.experts.interface import Placement
from isobatch.kernels.interface import Kernels
from isobatch.models.common import DecoderConfig
from isobatch.models.model import Model
from isobatch.models.parts import Parts


class Llama(DecoderConfig, kw_only=True):
    mlp_bias: bool = False

    def build(self, tensors: Tensors, kernels: Kernels, place: Placement) -> Model:
        parts = Parts(self, tensors, kernels, place)
        return parts.decoder(
            lambda _, name: parts.block(
                name, parts.attention(f"{name}.self_attn"), parts.mlp(f"{name}.mlp", self.mlp_bias)
            )
        )
