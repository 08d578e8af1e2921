#!/usr/bin/env python3
"""Write a few layers of a larger model's shape, with random weights and Granite's tokeniser.

    shapes.py SHAPE FOLDER [--layers N]

qwen3-30b-a3b and dense-4b are plain Granite-MoE or Llama layers, so that to_gguf.py can give a peer the same
weights. The others are their own families', which llama.cpp's convert_hf_to_gguf.py reads.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

TOKENISER = "ibm-granite/granite-3.1-1b-a400m-instruct"
MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")
COMMON = {
    "vocab_size": 49155,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
SHAPES = {
    "qwen3-30b-a3b": {
        "model_type": "granitemoe",
        "hidden_size": 2048,
        "intermediate_size": 768,
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "attention_multiplier": 128**-0.5,
        **dict.fromkeys(MULTIPLIERS, 1.0),
    },
    "dense-4b": {
        "model_type": "llama",
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_key_value_heads": 8,
    },
}
# transformers' defaults have the rest.
FAMILY_SHAPES = {
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text", "num_attention_heads": 16, "head_dim": 256},
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "q_lora_rank": None,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 6,
    },
}


def layer_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {
        f"self_attn.{name}_proj": (n, width) for name, n in zip("qkv", (queries, keys, keys), strict=True)
    }
    shapes |= {"self_attn.o_proj": (width, queries), "input_layernorm": (width,)}
    shapes |= {"post_attention_layernorm": (width,)}
    if experts := config.get("num_local_experts"):
        return shapes | {
            "block_sparse_moe.router.layer": (experts, width),
            "block_sparse_moe.input_linear": (experts, 2 * inner, width),
            "block_sparse_moe.output_linear": (experts, width, inner),
        }
    return shapes | {
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }


def random(shape: tuple[int, ...], spread: float) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, spread)


def write_plain(config: dict, folder: Path) -> None:
    # The embeddings outweigh what the layers add, so that tokens spread over the experts. A head that was
    # tied to them would repeat one token.
    weights = {
        "model.embed_tokens.weight": random((config["vocab_size"], config["hidden_size"]), 1),
        "lm_head.weight": random((config["vocab_size"], config["hidden_size"]), 0.02),
        "model.norm.weight": random((config["hidden_size"],), 1),
    }
    for layer in range(config["num_hidden_layers"]):
        for name, shape in layer_shapes(config).items():
            weights[f"model.layers.{layer}.{name}.weight"] = random(shape, 0.01)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_family(fields: dict, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES | FAMILY_SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    config = COMMON | (SHAPES | FAMILY_SHAPES)[args.shape] | {"num_hidden_layers": args.layers}
    torch.manual_seed(0)
    args.folder.mkdir(parents=True)
    (write_plain if args.shape in SHAPES else write_family)(config, args.folder)
    for file in Path(snapshot_download(TOKENISER, allow_patterns=["tokenizer*.json"])).glob(
        "tokenizer*.json"
    ):
        shutil.copyfile(file, args.folder / file.name)


if __name__ == "__main__":
    main()
