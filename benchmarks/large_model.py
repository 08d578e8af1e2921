#!/usr/bin/env python3
"""Write a GGUF file in the shape of Qwen3-30B-A3B, with random Q4_K_M weights and Granite's tokeniser.

The real model has 48 layers, of 0.38 GB each.
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from shapes import COMMON, SHAPES, TOKENISER
from to_gguf import write_tokenizer

SHAPE = COMMON | SHAPES["qwen3-30b-a3b"]
WIDTH, INNER, HEAD_DIM = SHAPE["hidden_size"], SHAPE["intermediate_size"], SHAPE["head_dim"]
EXPERTS, TOP_K = SHAPE["num_local_experts"], SHAPE["num_experts_per_tok"]
HEADS, KV_HEADS = SHAPE["num_attention_heads"], SHAPE["num_key_value_heads"]
Q4, Q6 = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
rng = np.random.default_rng(0)


def random_blocks(shape: tuple[int, ...], kind: gguf.GGMLQuantizationType, spread: float) -> np.ndarray:
    """Uniform codes, under scales that give the weights a mean of 0."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind == Q4:
        scale = spread / 63 / np.arange(16).std()
        blocks[:, :4] = np.float16([scale, 7.5 * scale]).view(np.uint8)
        blocks[:, 4:16] = 255
    else:
        blocks[:, -18:-2] = blocks[:, -18:-2] & 128 | 64  # 64 or -64.
        blocks[:, -2:] = np.float16([spread / 64 / np.arange(64).std()]).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_config(out: gguf.GGUFWriter, layers: int) -> None:
    out.add_context_length(40960)
    out.add_embedding_length(WIDTH)
    out.add_block_count(layers)
    out.add_feed_forward_length(TOP_K * INNER)
    out.add_expert_feed_forward_length(INNER)
    out.add_expert_count(EXPERTS)
    out.add_expert_used_count(TOP_K)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_key_length(HEAD_DIM)
    out.add_value_length(HEAD_DIM)
    out.add_rope_freq_base(1e6)
    out.add_layer_norm_rms_eps(1e-6)


def write_weights(out: gguf.GGUFWriter, layers: int) -> None:
    def linear(name: str, kind: gguf.GGMLQuantizationType, *shape: int, spread: float = 0) -> None:
        blocks = random_blocks(shape, kind, spread or shape[-1] ** -0.5)
        out.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)

    def norm(name: str, size: int) -> None:
        out.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    # Large, so that tokens stay unlike each other and reach all the experts.
    linear("token_embd", Q4, COMMON["vocab_size"], WIDTH, spread=2)
    linear("output", Q6, COMMON["vocab_size"], WIDTH)
    norm("output_norm", WIDTH)
    for layer in range(layers):
        block, wider = f"blk.{layer}", Q6 if layer % 2 else Q4  # As in half of Q4_K_M's layers.
        for name, size in {"attn": WIDTH, "ffn": WIDTH, "attn_q": HEAD_DIM, "attn_k": HEAD_DIM}.items():
            norm(f"{block}.{name}_norm", size)
        linear(f"{block}.attn_q", Q4, HEADS * HEAD_DIM, WIDTH)
        linear(f"{block}.attn_k", Q4, KV_HEADS * HEAD_DIM, WIDTH)
        linear(f"{block}.attn_v", wider, KV_HEADS * HEAD_DIM, WIDTH)
        linear(f"{block}.attn_output", Q4, WIDTH, HEADS * HEAD_DIM)
        router = rng.standard_normal((EXPERTS, WIDTH), np.float32) * WIDTH**-0.5
        out.add_tensor(f"{block}.ffn_gate_inp.weight", router)
        linear(f"{block}.ffn_gate_exps", Q4, EXPERTS, INNER, WIDTH)
        linear(f"{block}.ffn_up_exps", Q4, EXPERTS, INNER, WIDTH)
        linear(f"{block}.ffn_down_exps", wider, EXPERTS, WIDTH, INNER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    out = gguf.GGUFWriter(args.file, "qwen3moe", use_temp_file=True)
    write_config(out, args.layers)
    write_tokenizer(out, COMMON, json.loads(Path(hf_hub_download(TOKENISER, "tokenizer.json")).read_bytes()))
    write_weights(out, args.layers)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main()
