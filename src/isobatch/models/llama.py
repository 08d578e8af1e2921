"""Llama, and the dense models that share its layout, such as SmolLM2."""

from isobatch.layers.block import Block
from isobatch.models.parts import Decoder, Parts


class Llama(Decoder, kw_only=True):
    mlp_bias: bool = False

    def block(self, parts: Parts, i: int, name: str) -> Block:
        return parts.block(
            name, parts.attention(f"{name}.self_attn"), parts.mlp(f"{name}.mlp", self.mlp_bias)
        )
