"""The seven processors. Each takes [..., nodes, 2, samples], with a row of each parameter for each node."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Parameters = Mapping[str, Tensor]
EQUALISER_BINS, TAP_BINS, TAPS, TAP_SECONDS = 1024, 20, 20, 0.1
REVERB_SECONDS, FRAME, HOP = 2, 384, 192
REVERB_BINS = FRAME // 2 + 1
# An envelope's time constant when its parameter is 0, and how long it remembers.
SMOOTHING_SECONDS, ENVELOPE_SECONDS = 0.01, 0.25
POWER_FLOOR = 1e-5
# How fast a tap's soft impulse fades over frequency when its parameter is 0. It is then 2 ms wide.
DAMPING = 0.05


def convolve(x: Tensor, response: Tensor, delay: int = 0) -> Tensor:
    """The response's first `delay` taps look ahead. Nothing wraps round."""
    length = x.shape[-1]
    response = response[..., : length + delay]
    needed = length + response.shape[-1]
    size = min(odd << (-(-needed // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(response, size)
    return torch.fft.irfft(spectrum, size)[..., delay : delay + length]


def equaliser(x: Tensor, given: Parameters, rate: int) -> Tensor:
    return convolve(x, _zero_phase(given["log_magnitude"])[:, None], EQUALISER_BINS - 1)


def compressor_curve(level: Tensor, threshold: Tensor, ratio: Tensor, knee: Tensor) -> Tensor:
    """The log of the gain, for the log of the power."""
    return (1 / ratio - 1) * _soft_ramp(level - threshold, knee)


def gate_curve(level: Tensor, threshold: Tensor, ratio: Tensor, knee: Tensor) -> Tensor:
    return (1 - ratio) * _soft_ramp(threshold - level, knee)


def dynamics(curve: Callable[..., Tensor], x: Tensor, given: Parameters, rate: int) -> Tensor:
    fade = (-given["log_time"]).exp() / (SMOOTHING_SECONDS * rate)
    smoother = -(-fade).expm1() * (-fade * torch.arange(round(ENVELOPE_SECONDS * rate))).clamp(-60).exp()
    level = (convolve(x.square().mean(-2), smoother).clamp(0) + POWER_FLOOR).log()
    shape = given["threshold"] - 6, 1 + given["log_ratio"].exp(), given["log_knee"].exp()
    return x * curve(level, *shape).clamp(-60).exp().unsqueeze(-2)


def imager(x: Tensor, given: Parameters, rate: int) -> Tensor:
    mid = x.mean(-2, keepdim=True)
    return mid + (x - mid) * given["log_side_gain"].exp()[..., None]


def gain(x: Tensor, given: Parameters, rate: int) -> Tensor:
    return x * given["log_gain"].exp()[..., None]


def delay(x: Tensor, given: Parameters, rate: int) -> Tensor:
    """A tap sounds as one impulse, and learns its place as a damped sinusoid over frequency."""
    span = round(TAP_SECONDS * rate)
    bins, angle = torch.arange(span // 2 + 1), given["angle"][..., None] + math.pi
    soft = torch.fft.irfft(
        torch.polar(
            (-DAMPING * given["log_damping"][..., None].exp() * bins).clamp(-60).exp(), -angle * bins
        ),
        span,
    )
    hard = torch.zeros_like(soft).scatter_(-1, (angle * span / math.tau).round().long() % span, 1.0)
    impulses = torch.nn.functional.pad(hard + (soft - soft.detach()), (TAP_BINS - 1, TAP_BINS - 1))
    taps = convolve(impulses, _zero_phase(given["log_magnitude"]), TAP_BINS - 1)
    # Neighbouring taps' filters overlap.
    starts = (torch.arange(TAPS)[:, None] * span + torch.arange(taps.shape[-1])).flatten()
    response = taps.new_zeros(*taps.shape[:2], TAPS * span + 2 * TAP_BINS).index_add(
        -1, starts, taps.flatten(-2)
    )
    return convolve(x, _unit_energy(response), TAP_BINS - 1)


def reverb(x: Tensor, given: Parameters, rate: int) -> Tensor:
    noise = _noise(rate)
    seconds = torch.arange(noise.shape[-1]) * (HOP / rate)
    mask = (
        (given["log_level"][..., None] - 4 * given["log_decay"][..., None].exp() * seconds).clamp(-60).exp()
    )
    both = torch.istft((noise * mask).flatten(0, 1), FRAME, HOP, window=torch.hann_window(FRAME))
    mid, side = both.unflatten(0, (-1, 2)).unbind(1)
    return convolve(x, _unit_energy(torch.stack([mid + side, mid - side], 1)))


class Kind(NamedTuple):
    process: Callable[[Tensor, Parameters, int], Tensor]
    shapes: dict[str, tuple[int, ...]]
    neutral: bool
    """Whether it changes nothing while its parameters are 0."""


DYNAMICS = dict.fromkeys(("log_time", "threshold", "log_ratio", "log_knee"), (1,))
# In the order of a chain.
KINDS = {
    "equaliser": Kind(equaliser, {"log_magnitude": (EQUALISER_BINS,)}, True),
    "compressor": Kind(functools.partial(dynamics, compressor_curve), dict(DYNAMICS), False),
    "gate": Kind(functools.partial(dynamics, gate_curve), dict(DYNAMICS), False),
    "imager": Kind(imager, {"log_side_gain": (1,)}, True),
    "gain": Kind(gain, {"log_gain": (2,)}, True),
    "delay": Kind(
        delay, {"angle": (2, TAPS), "log_damping": (2, TAPS), "log_magnitude": (2, TAPS, TAP_BINS)}, False
    ),
    "reverb": Kind(reverb, {"log_level": (2, REVERB_BINS), "log_decay": (2, REVERB_BINS)}, False),
}


def _zero_phase(log_magnitude: Tensor) -> Tensor:
    taps = 2 * log_magnitude.shape[-1] - 1
    return torch.fft.irfft(log_magnitude.exp(), taps).roll(taps // 2, -1) * torch.hann_window(taps, False)


def _soft_ramp(x: Tensor, knee: Tensor) -> Tensor:
    return torch.where(x > knee, x, (x + knee).clamp(0).square() / (4 * knee))


def _unit_energy(response: Tensor) -> Tensor:
    return response * (response.square().sum((-2, -1), keepdim=True) / 2 + 1e-20).rsqrt()


@functools.cache
def _noise(rate: int) -> Tensor:
    """Saved graphs depend on it, and NumPy keeps a generator's raw bits the same between versions."""
    bits = np.random.PCG64(0).random_raw((2, REVERB_SECONDS * rate))
    noise = torch.from_numpy((bits >> np.uint64(40)).astype(np.float32) / 2**23 - 1)
    return torch.stft(noise, FRAME, HOP, window=torch.hann_window(FRAME), return_complex=True)
