"""Exact samplers on integers, because the low bits of floating-point noise can reveal what it hides.

After Canonne, Kamath and Steinke, "The Discrete Gaussian for Differential Privacy", arXiv:2004.00010.
"""

import os
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import chain, repeat
from math import isqrt

BUFFER_BYTES = 4096


class Sampler:
    """`read(n)` gives n random bytes. Only tests may replace it: a seed gives away all the noise."""

    def __init__(self, read: Callable[[int], bytes] = os.urandom) -> None:
        self._byte = chain.from_iterable(map(read, repeat(BUFFER_BYTES))).__next__

    def gaussian(self, variance: Fraction, size: int) -> list[int]:
        """Integers x with probability in proportion to exp(-x^2 / (2 variance))."""
        top, bottom = variance.as_integer_ratio()
        scale = isqrt(top // bottom) + 1
        step, divisor = bottom * scale, 2 * top * bottom * scale**2
        samples: list[int] = []
        while len(samples) < size:
            x = self._laplace(scale)
            # The exponent is (|x| - variance / scale)^2 / (2 variance), with its fractions cleared.
            if self.bernoulli_exp((abs(x) * step - top) ** 2, divisor):
                samples.append(x)
        return samples

    def choose(self, scores: Sequence[int], rate: Fraction) -> int:
        """An index with probability in proportion to exp(rate * score). The time depends on the scores."""
        top, bottom = rate.as_integer_ratio()
        best = max(scores)
        while True:
            index = self.below(len(scores))
            if self.bernoulli_exp((best - scores[index]) * top, bottom):
                return index

    def below(self, limit: int) -> int:
        bits = (limit - 1).bit_length()
        while True:
            value = 0
            for _ in range(0, bits, 8):
                value = value << 8 | self._byte()
            value >>= -bits % 8
            if value < limit:
                return value

    def bernoulli(self, top: int, bottom: int) -> bool:
        """True with probability top / bottom."""
        # Compares with a uniform number digit by digit in base 256. The first digit nearly always decides.
        while True:
            digit, top = divmod(top << 8, bottom)
            byte = self._byte()
            if byte != digit:
                return byte < digit

    def bernoulli_exp(self, top: int, bottom: int) -> bool:
        """True with probability exp(-top / bottom)."""
        while top > bottom:
            if not self.bernoulli_exp(1, 1):
                return False
            top -= bottom
        # The chance of stopping at an odd term is the Taylor series of exp(-x).
        term = 1
        while self.bernoulli(top, bottom * term):
            term += 1
        return term % 2 == 1

    def _laplace(self, scale: int) -> int:
        """An integer x with probability in proportion to exp(-|x| / scale)."""
        while True:
            size = self.below(scale)
            if not self.bernoulli_exp(size, scale):
                continue
            while self.bernoulli_exp(1, 1):
                size += scale
            if self._byte() & 1:
                return size
            if size:  # Zero would otherwise come up under both signs.
                return -size
