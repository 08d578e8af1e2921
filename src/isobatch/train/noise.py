"""Gaussian noise that is fit for secrets.

A float's last bits show what was added to it (Mironov, "On Significance of the Least Significant Bits for
Differential Privacy", CCS 2012). So the noisy value is rounded to a grid that is far coarser than float64
and far finer than the noise. Rounding the exact Gaussian mechanism costs no privacy. Within ten deviations,
and for a sum of up to a thousand, each point has its probability under that mechanism to about one part in
10^10. The tails end at 13 deviations, which adds under 10^-38 to delta for each number.
"""

import math
import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# The grid's step is the power of two at or below this share of the deviation.
GRID = 1 / 64

Source = Callable[[int], bytes]


def with_noise(exact: Tensor, deviation: float, read: Source = os.urandom) -> Tensor:
    """In float64. Only tests may replace `read`, since a seed gives away all the noise."""
    if not deviation:
        return exact.double()
    step = 2.0 ** math.floor(math.log2(GRID * deviation))
    noise = _normal(exact.numel(), read).view(exact.shape).to(exact.device)
    return noise.mul_(deviation).add_(exact).div_(step).round_().mul_(step)


def _normal(count: int, read: Source) -> Tensor:
    """By the inverse of the distribution. With 127 bits, a tail's probability keeps a float's precision."""
    high, low = np.frombuffer(read(16 * count), np.uint64).reshape(2, count)
    tail = ((high >> np.uint64(1)) + (low + 0.5) * 2.0**-64) * 2.0**-64
    signs = torch.from_numpy((high & np.uint64(1)) * 2.0 - 1)
    return torch.special.ndtri(torch.from_numpy(tail)).mul_(signs)
