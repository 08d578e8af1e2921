"""Qwen2, with biases on queries, keys and values, and Qwen3, with norms on the heads instead."""

from isobatch.layers.attention import Attention
from isobatch.layers.block import Block
from isobatch.layers.interface import FeedForward
from isobatch.models.common import AttentionKind, Count, Length, Whole
from isobatch.models.parts import Decoder, Parts


class Qwen2(Decoder, kw_only=True):
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Whole = 4096
    max_window_layers: Whole = 28
    layer_types: list[AttentionKind] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_layers("layer_types", self.layer_types)

    def block(self, parts: Parts, i: int, name: str) -> Block:
        slides = self.layer_types[i] == "sliding_attention" if self.layer_types else self.slides(i)
        window = self.sliding_window if slides and self.use_sliding_window else 0
        return parts.block(
            name,
            self.attention(parts, f"{name}.self_attn", window),
            self.feed_forward(parts, i, f"{name}.mlp"),
        )

    def slides(self, i: int) -> bool:
        return i >= self.max_window_layers

    def attention(self, parts: Parts, name: str, window: int) -> Attention:
        return parts.attention(name, qkv_bias=True, window=window)

    def feed_forward(self, parts: Parts, i: int, name: str) -> FeedForward:
        return parts.mlp(name)


class Qwen3(Qwen2, kw_only=True):
    head_dim: Count = 128

    def attention(self, parts: Parts, name: str, window: int) -> Attention:
        return parts.attention(name, window=window, norms=parts.head_norms(name))
