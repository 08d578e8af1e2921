"""Rotary positions, and the ways in which checkpoints stretch them."""

import decimal
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np

from isobatch.errors import SetupError
from isobatch.kernels.interface import Array, Floats, Kernels
from isobatch.layers.interface import Context
from isobatch.step import Step

Positive = Annotated[float, msgspec.Meta(gt=0, le=3e38)]
Base = Annotated[float, msgspec.Meta(ge=1, le=1e20)]
Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
Kind = Literal["default", "linear", "llama3", "yarn"]


class RotaryConfig(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A config's `rope_parameters`, or `rope_scaling` as older ones call it."""

    rope_type: Kind | None = None
    type: Kind | None = None
    rope_theta: Base | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Annotated[float, msgspec.Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0)] | None = None
    truncate: bool = True
    partial_rotary_factor: Share | None = None

    @property
    def kind(self) -> Kind:
        return self.rope_type or self.type or "default"

    def sharpening(self, strength: float) -> float:
        """By how much YaRN scales a query or a key."""
        return 1 + 0.1 * strength * _log(max(float(self.required("factor")), 1))

    @property
    def amplitude(self) -> float:
        if self.kind != "yarn":
            return 1.0
        if not self.attention_factor and self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.attention_factor or self.sharpening(1)

    def required(self, name: str) -> np.float32:
        if getattr(self, name) is None:
            raise SetupError(f"config.json asks for {self.kind} rotary scaling without {name}.")
        return np.float32(getattr(self, name))


class Rotary:
    """One is shared by all the layers that use the same frequencies."""

    def __init__(
        self, kernels: Kernels, config: RotaryConfig, base: float, size: int, sections: Sequence[int] = ()
    ) -> None:
        """`sections` says how many frequencies follow each axis of `Step.coordinates`."""
        if size < 2 or size % 2:
            raise SetupError(f"config.json implies a rotary head_dim of {size}, which must be even.")
        self._kernels, self._amplitude, base = kernels, config.amplitude, config.rope_theta or base
        self._frequencies = _stretch(kernels.rotary_frequencies(base, size), config, base)
        self._sections = np.split(self._frequencies, np.cumsum(sections[:-1], dtype=int))

    def rotate(self, x: Array, heads: int, head_dim: int, context: Context) -> None:
        if self not in context.shared:
            context.shared[self] = self._table(context.step)
            if self._amplitude != 1:
                self._kernels.divide(context.shared[self], 1 / self._amplitude)
        self._kernels.rotate(x, context.shared[self], heads, head_dim)

    def _table(self, step: Step) -> Array:
        kernels = self._kernels
        if step.coordinates is None:
            return kernels.rotary_table(step.positions, self._frequencies)
        axes = zip(step.coordinates, self._sections, strict=True)
        halves = [kernels.split(kernels.rotary_table(at, part), len(part), len(part)) for at, part in axes]
        return kernels.join(*(cosines for cosines, _ in halves), *(sines for _, sines in halves))


def _stretch(frequencies: Floats, config: RotaryConfig, base: float) -> Floats:
    """Uses only the four basic operations, which IEEE 754 makes the same on every CPU, and `_log`."""
    kind = config.kind
    if kind == "default":
        return frequencies
    slowed = frequencies / config.required("factor")
    if kind == "linear":
        return slowed
    # Both keep the short waves, slow the long ones and blend those between.
    kept = (
        _kept_by_yarn(len(frequencies), config, base)
        if kind == "yarn"
        else _kept_by_llama3(frequencies, config)
    )
    return np.asarray((1 - kept) * slowed + kept * frequencies, np.float32)


def _kept_by_llama3(frequencies: Floats, config: RotaryConfig) -> Floats:
    low, high = config.required("low_freq_factor"), config.required("high_freq_factor")
    if high <= low:
        raise SetupError("config.json has a high_freq_factor that is not above its low_freq_factor.")
    waves = config.required("original_max_position_embeddings") / (np.float32(math.tau) / frequencies)
    return np.asarray(np.clip((waves - low) / (high - low), 0, 1))


def _kept_by_yarn(count: int, config: RotaryConfig, base: float) -> Floats:
    if base == 1:
        raise SetupError("config.json asks for yarn rotary scaling with a rope_theta of 1.")
    length = float(config.required("original_max_position_embeddings"))
    low, high = (
        count * _log(length / (turns * math.tau)) / _log(base)
        for turns in (config.beta_fast or 32, config.beta_slow or 1)
    )
    if config.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    ramp = (np.arange(count, dtype=np.float32) - np.float32(low)) / np.float32(high - low or 0.001)
    return np.asarray(1 - np.clip(ramp, 0, 1))


def _log(x: float) -> float:
    """Correctly rounded, whereas the C library's differs between machines."""
    return float(decimal.Context(prec=30).ln(decimal.Decimal(x)))
