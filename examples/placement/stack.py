"""Four of the mixers of docs/papers/mixers.md in PyTorch, as functions of a checkpoint's own tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

EPS, THETA = 1e-6, 10_000


class Stack:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        self.config, self.weights, self.size = config, weights, config["head_dim"]

    def __call__(self, tokens: Tensor) -> Tensor:
        """From [rows, steps] to logits."""
        x = functional.embedding(tokens, self.weights["model.embed_tokens.weight"])
        for number, kind in enumerate(self.config["mixers"]):
            name = f"model.layers.{number}"
            y = self.norm(x, f"{name}.input_layernorm")
            x = x + (
                self.ssm(y, f"{name}.mixer") if kind == "ssm" else self.attention(y, f"{name}.mixer", kind)
            )
            y = self.norm(x, f"{name}.post_attention_layernorm")
            gate, up = (self.linear(y, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self.linear(functional.silu(gate) * up, f"{name}.mlp.down_proj")
        return self.linear(self.norm(x, "model.norm"), "lm_head")

    def linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])

    def norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], EPS)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.size)).transpose(1, 2)

    def attention(self, x: Tensor, name: str, kind: str) -> Tensor:
        q, k, v = (self.heads(self.linear(x, f"{name}.{part}_proj")) for part in "qkv")
        seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if kind == "sliding":
            seen = seen.triu(1 - self.config["sliding_window"])
        halves = 2 if kind == "differential" else 1
        maps = [
            functional.scaled_dot_product_attention(rotated(queries), rotated(keys), v, seen)
            for queries, keys in zip(q.chunk(halves, -1), k.chunk(halves, -1), strict=True)
        ]
        y = maps[0] - self.weights[f"{name}.lambda"] * maps[1] if halves == 2 else maps[0]
        return self.linear(y.transpose(1, 2).flatten(2), f"{name}.o_proj")

    def ssm(self, x: Tensor, name: str) -> Tensor:
        """Mamba-2 in its quadratic form, which is the quickest for short texts."""
        own = {
            part: self.weights[f"{name}.{part}"]
            for part in ("A_log", "dt_bias", "D", "conv1d.weight", "conv1d.bias")
        }
        heads, state, taps = len(own["D"]), self.config["state_size"], own["conv1d.weight"]
        gate, inputs, steps = self.linear(x, f"{name}.in_proj").split(
            [heads * self.size, len(taps), heads], -1
        )
        padded = functional.pad(inputs.mT, (taps.shape[2] - 1, 0))
        inputs = functional.silu(functional.conv1d(padded, taps, own["conv1d.bias"], groups=len(taps))).mT
        values, keys, queries = inputs.split([heads * self.size, state, state], -1)
        values, steps = self.heads(values), functional.softplus(steps + own["dt_bias"]).mT[..., None]
        decayed = (-own["A_log"].exp()[:, None, None] * steps).cumsum(2)
        shares = (queries @ keys.mT).tril()[:, None] * (decayed - decayed.mT).clamp(-60, 0).exp()
        y = shares @ (steps * values) + own["D"][:, None, None] * values
        y = self.norm(y.transpose(1, 2).flatten(2) * functional.silu(gate), f"{name}.norm")
        return self.linear(y, f"{name}.out_proj")


def rotated(x: Tensor) -> Tensor:
    steps, size = x.shape[-2:]
    angles = torch.arange(steps)[:, None] * THETA ** -(torch.arange(0, size, 2) / size)
    first, second = x.chunk(2, -1)
    return torch.cat(
        [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
    )
