"""BERT (Devlin et al., 2019) as a sentence encoder, such as all-MiniLM-L6-v2."""

import math
from typing import ClassVar, Literal, Self

import msgspec

from isobatch.checkpoint.files import ModelFiles
from isobatch.checkpoint.tensors import Tensors
from isobatch.errors import SetupError
from isobatch.experts.interface import Placement
from isobatch.kernels.interface import Kernels, Matrix
from isobatch.layers.attention import Attention
from isobatch.layers.block import PostNormBlock
from isobatch.layers.feed_forward import Mlp
from isobatch.layers.norm import LayerNorm
from isobatch.layers.rotary import Positive
from isobatch.models.common import Count, ModelConfig
from isobatch.models.heads import PoolingHead
from isobatch.models.model import Embedding, Model
from isobatch.models.sentence import SentenceConfig, read_sentence_config


class Bert(ModelConfig, kw_only=True):
    ARCHITECTURE: ClassVar = "BertModel"
    TASK: ClassVar = "embed"

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    sentence: SentenceConfig = msgspec.field(default_factory=SentenceConfig)
    """Comes from other files than config.json."""

    def __post_init__(self) -> None:
        if self.is_decoder:
            raise ValueError("it sets is_decoder")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        if files.json("config.json").get("is_causal"):
            raise SetupError(f"config.json of {files.name} is not supported: it sets is_causal.")
        return msgspec.structs.replace(files.parse("config.json", cls), sentence=read_sentence_config(files))

    @property
    def lower_case(self) -> bool:
        return self.sentence.lower_case

    @property
    def context(self) -> int:
        return min(self.max_position_embeddings, self.sentence.max_tokens or self.max_position_embeddings)

    def build(self, tensors: Tensors, kernels: Kernels, place: Placement) -> Model:
        width, inner = self.hidden_size, self.intermediate_size
        head_dim = width // self.num_attention_heads

        def table(name: str, rows: int) -> Matrix:
            return kernels.table(tensors.linear(f"embeddings.{name}_embeddings", rows, width), False)[0]

        def norm(name: str) -> LayerNorm:
            weight, bias = (tensors.take(f"{name}.LayerNorm.{part}", width) for part in ("weight", "bias"))
            return LayerNorm(kernels, weight, bias, self.layer_norm_eps)

        def block(name: str) -> PostNormBlock:
            parts = ("self.query", "self.key", "self.value", "output.dense")
            *qkv, output = (tensors.linear(f"{name}.attention.{part}", width, width, True) for part in parts)
            up = tensors.linear(f"{name}.intermediate.dense", inner, width, True)
            down = tensors.linear(f"{name}.output.dense", width, inner, True)
            return PostNormBlock(
                kernels,
                Attention(kernels, qkv, output, head_dim, None, 1 / math.sqrt(head_dim)),
                norm(f"{name}.attention.output"),
                Mlp(kernels, up, down),
                norm(f"{name}.output"),
            )

        tensors.pass_over("pooler.")  # It served BERT's pre-training, and is no part of an embedding.
        embedding = Embedding(
            table("word", self.vocab_size),
            segments=table("token_type", self.type_vocab_size),
            positions=table("position", self.max_position_embeddings),
            norm=norm("embeddings"),
        )
        layers = [block(f"encoder.layer.{i}") for i in range(self.num_hidden_layers)]
        head = PoolingHead(kernels, self.sentence)
        return Model(kernels, embedding, layers, head, width, self.vocab_size, self.context, causal=False)
