"""Architectures as timing sees them, grids of candidates, and random checkpoints to time."""

import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from isobatch.models.common import DecoderConfig

CONTEXT = 1024
# Each size's steps around the true one. The grid is a run of these, so the truth may lie anywhere in it.
DEPTH_STEPS, WIDTH_STEPS = 8, 5
DEPTH_RATIO, WIDTH_RATIO = 1.35, 1.25
INNER_FACTORS = (0.5, 1, 2)


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: int = 0
    slots: int = 1

    @property
    def attention_weights(self) -> int:
        return 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)

    @property
    def expert_weights(self) -> int:
        """Of one expert, or of a dense layer's whole feed-forward block."""
        return 3 * self.hidden * self.inner

    @property
    def layer_weights(self) -> int:
        return self.attention_weights + max(self.experts, 1) * self.expert_weights


# The middle of the grid when no model is given.
SMALL = Shape(layers=12, hidden=256, inner=768, heads=8, kv_heads=2, head_dim=32, vocab=512)


def shape_of(config: DecoderConfig) -> Shape:
    heads = config.num_attention_heads
    return Shape(
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        heads,
        config.num_key_value_heads or heads,
        config.head_dim or config.hidden_size // heads,
        config.vocab_size,
        getattr(config, "num_local_experts", 0),
        getattr(config, "num_experts_per_tok", 1),
    )


def grid_around(truth: Shape, depth_below: int, width_below: int) -> list[Shape]:
    """120 candidates, among them `truth`, with up to so many smaller depths and widths.

    The vocabulary, the heads' size and the number of experts are taken to be known.
    """
    grid = []
    group = truth.heads // truth.kv_heads
    for layers, heads, factor in itertools.product(
        _ladder(truth.layers, DEPTH_RATIO, depth_below, DEPTH_STEPS),
        _ladder(truth.heads, WIDTH_RATIO, width_below, WIDTH_STEPS),
        INNER_FACTORS,
    ):
        kv_heads = min(
            (k for k in range(1, heads + 1) if heads % k == 0), key=lambda k: abs(k * group - heads)
        )
        hidden, inner = (size * heads // truth.heads for size in (truth.hidden, truth.inner))
        grid.append(
            replace(
                truth, layers=layers, hidden=hidden, inner=int(inner * factor), heads=heads, kv_heads=kv_heads
            )
        )
    return grid


def _ladder(middle: int, ratio: float, below: int, steps: int) -> list[int]:
    rungs = [middle]
    while len(rungs) <= below and rungs[0] > 1:
        rungs.insert(0, min(round(rungs[0] / ratio), rungs[0] - 1))
    while len(rungs) < steps:
        rungs.append(max(round(rungs[-1] * ratio), rungs[-1] + 1))
    return rungs


def write_checkpoint(shape: Shape, folder: Path, random: np.random.Generator) -> None:
    """A Llama, or a Granite MoE if it has experts. Its tokeniser is a stand-in, for prompts given as ids."""
    width = shape.hidden
    inner = shape.inner
    queries = shape.heads * shape.head_dim
    keys = shape.kv_heads * shape.head_dim
    config = {
        "model_type": "granitemoe" if shape.experts else "llama",
        "vocab_size": shape.vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": True,
    }
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {
        f"self_attn.{name}_proj": (rows, width) for name, rows in (("q", queries), ("k", keys), ("v", keys))
    }
    layer["self_attn.o_proj"] = width, queries
    if experts := shape.experts:
        config |= {"num_local_experts": experts, "num_experts_per_tok": shape.slots}
        layer["block_sparse_moe.router.layer"] = experts, width
        layer["block_sparse_moe.input_linear"] = experts, 2 * inner, width
        layer["block_sparse_moe.output_linear"] = experts, width, inner
    else:
        layer |= {
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
    sizes = {f"model.layers.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}
    sizes |= {"model.embed_tokens": (shape.vocab, width), "model.norm": (width,)}
    # The values cannot change the time, as long as tokens spread over the experts.
    values = random.normal(0, 0.02, 100_003).astype(np.float32)
    tensors = {
        f"{name}.weight": np.ones(size, np.float32)
        if len(size) == 1
        else np.resize(np.roll(values, 977 * i), size)
        for i, (name, size) in enumerate(sizes.items())
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
