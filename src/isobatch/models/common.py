"""The config fields and weight names that most families took over from Llama."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec

from isobatch.checkpoint.tensors import Tensors
from isobatch.experts.interface import Placement
from isobatch.kernels.interface import Kernels
from isobatch.layers.attention import Attention
from isobatch.layers.block import Block
from isobatch.layers.interface import FeedForward
from isobatch.layers.norm import RmsNorm
from isobatch.layers.rotary import Base, Positive, Rotary, RotaryConfig
from isobatch.models.decoder import Decoder

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 23)]


class DecoderConfig(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Defaults are those of transformers. Like it, we pass over keys that the family does not define.

    The fingerprint hashes the fields that differ from their defaults. Renaming one, or changing a default,
    would stop stored jobs from resuming.
    """

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)] = 2048
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Base = 10000.0
    rope_parameters: RotaryConfig | None = None
    rope_scaling: RotaryConfig | None = None
    # Read only to refuse them: each would change the mathematics.
    rope_interleaved: bool = False
    partial_rotary_factor: float = 1.0
    quantization_config: object = None

    def __post_init__(self) -> None:
        for name, plain in (
            ("rope_interleaved", False),
            ("partial_rotary_factor", 1),
            ("quantization_config", None),
        ):
            if getattr(self, name) != plain:
                raise ValueError(f"it sets {name}")
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if not self.head_dim and self.hidden_size < self.num_attention_heads:
            raise ValueError("hidden_size is below num_attention_heads")

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    def build(self, tensors: Tensors, kernels: Kernels, place: Placement) -> Decoder:
        raise NotImplementedError


def build_decoder(
    config: DecoderConfig,
    tensors: Tensors,
    kernels: Kernels,
    feed_forward: Callable[[str], FeedForward],
    *,
    attention_scale: float | None = None,
    residual_scale: float = 1.0,
    embedding_scale: float = 1.0,
    logit_divisor: float = 1.0,
) -> Decoder:
    """`feed_forward` builds that part of the layer whose tensors' names start with its argument."""
    width, vocab = config.hidden_size, config.vocab_size
    head_dim = config.head_dim or width // config.num_attention_heads
    queries = config.num_attention_heads * head_dim
    keys = (config.num_key_value_heads or config.num_attention_heads) * head_dim
    scale = 1 / math.sqrt(head_dim) if attention_scale is None else attention_scale
    stretch = config.rope_scaling or config.rope_parameters or RotaryConfig()
    rotary = Rotary(kernels, stretch, config.rope_theta, head_dim)

    def norm(name: str) -> RmsNorm:
        return RmsNorm(kernels, tensors.take(f"{name}.weight", width), config.rms_norm_eps)

    def attention(name: str) -> Attention:
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        qkv = [
            tensors.linear(f"{name}.{part}", size, width, config.attention_bias)
            for part, size in sizes.items()
        ]
        output = tensors.linear(f"{name}.o_proj", width, queries, config.attention_bias)
        return Attention(kernels, qkv, output, head_dim, rotary, scale)

    def block(name: str) -> Block:
        return Block(
            kernels,
            norm(f"{name}.input_layernorm"),
            attention(f"{name}.self_attn"),
            norm(f"{name}.post_attention_layernorm"),
            feed_forward(name),
            residual_scale,
        )

    tied = config.tie_word_embeddings and "lm_head.weight" not in tensors
    embedding, output = kernels.table(tensors.linear("model.embed_tokens", vocab, width), tied)
    layers = [block(f"model.layers.{i}") for i in range(config.num_hidden_layers)]
    output = output or kernels.matrix(tensors.linear("lm_head", vocab, width))
    return Decoder(
        kernels,
        embedding,
        layers,
        norm("model.norm"),
        output,
        width,
        vocab,
        config.context,
        embedding_scale,
        logit_divisor,
    )
