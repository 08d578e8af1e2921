"""What one record may hold, and so how far replacing it can move the sums."""

from dataclasses import dataclass
from math import isqrt

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.int64]

SCALE_BITS = 20


@dataclass(frozen=True)
class Records:
    """Vectors of `size` integers from 0 to `cap`, whose squares add up to at most `norm_squared`."""

    size: int
    cap: int
    norm_squared: int

    def __post_init__(self) -> None:
        if min(self.size, self.cap, self.norm_squared) < 1 or self.size * self.cap**2 >= 2**63:
            raise ValueError(f"{self} needs positive limits, and a norm that fits in 64 bits")

    @property
    def sensitivity_squared(self) -> int:
        # Non-negative vectors are at most a right angle apart, hence 2 rather than 4.
        return min(2 * self.norm_squared, self.size * self.cap**2)

    def clip(self, record: NDArray[np.integer]) -> Vector:
        """The record, forced within the limits, so that privacy does not rest on the caller."""
        if record.shape != (self.size,) or record.dtype.kind not in "iu":
            raise ValueError(f"a record is {self.size} integers, not {record.dtype} of shape {record.shape}")
        clipped: Vector = record.astype(np.int64).clip(0, self.cap)
        norm_squared = int(clipped @ clipped)
        if norm_squared <= self.norm_squared:
            return clipped
        scale = isqrt((self.norm_squared << 2 * SCALE_BITS) // norm_squared)
        return clipped * scale >> SCALE_BITS
