#!/usr/bin/env python3
"""Write a quantised copy of to_gguf.py's file back as a bf16 checkpoint, to score its weights alone.

from_gguf.py MODEL IN.gguf OUT        (needs gguf, safetensors, torch, huggingface_hub)
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from to_gguf import NAMES


def main(model: str, path: str, out: str) -> None:
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    heads = {"self_attn.q_proj": "num_attention_heads", "self_attn.k_proj": "num_key_value_heads"}
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(name: str) -> torch.Tensor:
        tensor = stored[f"{name}.weight"]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).bfloat16()

    def weight_of(key: str) -> torch.Tensor:
        key, block = key.removesuffix(".weight"), ""
        if key.startswith("model.layers."):
            _, _, layer, key = key.split(".", 3)
            block = f"blk.{layer}."
        if key == "block_sparse_moe.input_linear":
            return torch.cat([read(f"{block}ffn_{half}_exps") for half in ("gate", "up")], dim=1)
        weight = read(block + NAMES[key])
        if key in heads:
            pairs = weight.reshape(config[heads[key]], -1, 2, weight.shape[-1])
            return pairs.transpose(1, 2).reshape(weight.shape)
        return weight

    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    with safe_open(folder / "model.safetensors", "pt") as original:
        keys = original.keys()
    save_file({key: weight_of(key) for key in keys}, Path(out, "model.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
