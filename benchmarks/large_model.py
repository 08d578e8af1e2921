#!/usr/bin/env python3
"""Write random bf16 weights in the shape of Qwen3-30B-A3B, whose 48 layers take 1.2 GB each.

large_model.py FOLDER [--layers 8]        (needs torch)
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from isobatch.bench.random_model import write_all_but_weights

WIDTH, INNER, EXPERTS, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 2048, 768, 128, 32, 4, 128, 151936
FIELDS = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 6144,
    "moe_intermediate_size": INNER,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
OUTER = {"model.embed_tokens": (VOCAB, WIDTH), "lm_head": (VOCAB, WIDTH), "model.norm": (WIDTH,)}
LAYER = {
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.q_norm": (HEAD_DIM,),
    "self_attn.k_norm": (HEAD_DIM,),
    "self_attn.q_proj": (HEADS * HEAD_DIM, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_DIM, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_DIM, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM),
    "mlp.gate": (EXPERTS, WIDTH),
} | {
    f"mlp.experts.{expert}.{name}_proj": shape
    for expert in range(EXPERTS)
    for name, shape in (("gate", (INNER, WIDTH)), ("up", (INNER, WIDTH)), ("down", (WIDTH, INNER)))
}


def weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Embeddings are large, so that tokens stay unlike each other and reach all the experts."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    bound = 3 if "embed" in name else (3 / shape[1]) ** 0.5
    return torch.empty(shape).uniform_(-bound, bound).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    torch.manual_seed(0)
    layers = (
        {f"model.layers.{i}.{name}": shape for name, shape in LAYER.items()} for i in range(args.layers)
    )
    places = {}
    for number, shapes in enumerate([OUTER, *layers]):
        tensors = {f"{name}.weight": weight(name, shape) for name, shape in shapes.items()}
        save_file(tensors, args.folder / (shard := f"model-{number:05}.safetensors"))
        places |= dict.fromkeys(tensors, shard)
    (args.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    write_all_but_weights(args.folder, FIELDS | {"num_hidden_layers": args.layers})


if __name__ == "__main__":
    main()
