"""Rotary positions, and the ways in which checkpoints stretch them."""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from isobatch.errors import SetupError
from isobatch.kernels.interface import Array, Floats, Kernels
from isobatch.layers.interface import Context

Positive = Annotated[float, msgspec.Meta(gt=0)]
Base = Annotated[float, msgspec.Meta(ge=1, le=1e20)]
Kind = Literal["default", "linear", "llama3"]


class RotaryConfig(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A config's `rope_parameters`, or `rope_scaling` as older ones call it."""

    rope_type: Kind | None = None
    type: Kind | None = None
    rope_theta: Base | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None

    def required(self, name: str) -> np.float32:
        if getattr(self, name) is None:
            raise SetupError(
                f"config.json asks for {self.rope_type or self.type} rotary scaling without {name}."
            )
        return np.float32(getattr(self, name))


class Rotary:
    """One is shared by all the layers that use the same frequencies."""

    def __init__(self, kernels: Kernels, config: RotaryConfig, base: float, head_dim: int) -> None:
        self._kernels = kernels
        self._frequencies = _stretch(kernels.rotary_frequencies(config.rope_theta or base, head_dim), config)

    def rotate(self, x: Array, heads: int, context: Context) -> None:
        if self not in context.shared:
            context.shared[self] = self._kernels.rotary_table(context.step.positions, self._frequencies)
        self._kernels.rotate(x, context.shared[self], heads)


def _stretch(frequencies: Floats, config: RotaryConfig) -> Floats:
    """Uses only the four basic operations in f32, which IEEE 754 makes the same on every CPU."""
    kind = config.rope_type or config.type or "default"
    if kind == "default":
        return frequencies
    slowed = frequencies / config.required("factor")
    if kind == "linear":
        return slowed
    # Llama 3 keeps the short waves, slows the long ones and blends those between.
    low, high = config.required("low_freq_factor"), config.required("high_freq_factor")
    if high <= low:
        raise SetupError("config.json has a high_freq_factor that is not above its low_freq_factor.")
    waves = config.required("original_max_position_embeddings") / (np.float32(math.tau) / frequencies)
    kept = np.clip((waves - low) / (high - low), 0, 1)
    return np.asarray((1 - kept) * slowed + kept * frequencies, np.float32)
