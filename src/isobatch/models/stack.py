"""Llama's layout with a mixer of choice in each layer, after the description of Aether (VIDRAFT, 2026).

The format is our own, and docs/papers/mixers.md defines it. Aether's checkpoint is not in it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, get_args

from isobatch.kernels.interface import Recurrence, Routing
from isobatch.layers.differential import Differential
from isobatch.layers.interface import FeedForward, Mixer
from isobatch.layers.pair import Pair
from isobatch.layers.rotary import Rotary
from isobatch.layers.sparse import NativeSparse
from isobatch.models.common import Count, Whole, check_experts
from isobatch.models.mamba2 import Layout, mamba_mixer
from isobatch.models.model import Model
from isobatch.models.parts import Decoder, Parts

Kind = Literal["full", "sliding", "differential", "nsa", "gated", "hybrid", "ssm"]
KINDS: tuple[Kind, ...] = get_args(Kind)
ARRANGEMENTS = ("latin", "periodic", "banded", "alike")


def arrange(kinds: Sequence[Kind], layers: int, arrangement: str) -> list[Kind]:
    """A Latin square of n kinds has each once in every n layers, and once at every place among the n."""
    n = len(kinds)
    places = {
        "latin": [(i // n + i) % n for i in range(layers)],
        "periodic": [i % n for i in range(layers)],
        "banded": [i * n // layers for i in range(layers)],
        "alike": [0] * layers,
    }
    return [kinds[place] for place in places[arrangement]]


class Stack(Decoder, kw_only=True):
    format_version: Literal[1]
    mixers: list[Kind]
    sliding_window: Count = 512
    block_size: Literal[1, 2, 4, 8, 16] = 16
    selected_blocks: Count = 16
    state_size: Count = 64
    conv_kernel: Count = 4
    num_experts: Whole = 0
    num_experts_per_tok: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_layers("mixers", self.mixers)
        if self.num_experts:
            check_experts(self.num_experts, self.num_experts_per_tok)

    def assemble(self, parts: Parts) -> Model:
        halves = functools.cache(lambda: parts.rotary_of(self.head_size // 2))
        return parts.decoder(
            lambda i, name: parts.block(
                name,
                self._mixer(parts, self.mixers[i], f"{name}.mixer", halves),
                self._feed_forward(parts, f"{name}.mlp"),
            )
        )

    def _mixer(self, parts: Parts, kind: Kind, name: str, halves: Callable[[], Rotary]) -> Mixer:
        tensors, kernels, width = parts.tensors, parts.kernels, self.hidden_size
        heads, size = self.num_attention_heads, self.head_size
        match kind:
            case "full":
                return parts.attention(name)
            case "sliding":
                return parts.attention(name, window=self.sliding_window)
            case "gated":
                gate = tensors.linear(f"{name}.gate_proj", heads * size, width)
                return parts.attention(name, gate=gate, output_norm=parts.norm(f"{name}.norm", heads * size))
            case "differential":
                weight = float(tensors.take(f"{name}.lambda", 1).floats()[0])
                return Differential(
                    kernels,
                    *parts.projections(name),
                    size,
                    halves(),
                    1 / math.sqrt(size // 2),
                    second_weight=weight,
                )
            case "nsa":
                return NativeSparse(
                    kernels,
                    *parts.projections(name),
                    size,
                    parts.rotary,
                    1 / math.sqrt(size),
                    gate=tensors.linear(f"{name}.gate_proj", 3 * heads, width),
                    block=self.block_size,
                    chosen=self.selected_blocks,
                    window=self.sliding_window,
                )
            case "hybrid":
                sparse = self._mixer(parts, "nsa", f"{name}.nsa", halves)
                return Pair(
                    kernels, sparse, self._mixer(parts, "differential", f"{name}.differential", halves)
                )
            case "ssm":
                shape = Recurrence(heads, 1, self.state_size, size)
                return mamba_mixer(
                    tensors, kernels, name, Layout(width, shape, self.conv_kernel, self.rms_norm_eps)
                )

    def _feed_forward(self, parts: Parts, name: str) -> FeedForward:
        if not self.num_experts:
            return parts.mlp(name)
        experts = parts.experts(f"{name}.experts", self.num_experts, self.intermediate_size)
        return parts.moe(
            f"{name}.gate", experts, Routing(self.num_experts_per_tok), parts.mlp(f"{name}.shared_expert")
        )
