"""What an MoE layer needs from its experts, wherever they live."""

from collections.abc import Callable, Sequence
from typing import Protocol

from isobatch.kernels.interface import Array, GatedWeights, Kernels


class Experts(Protocol):
    def submit(self, rows: Array, choices: Array) -> None:
        """Starts expert `choices[r, s]` on row `r`. One submission is open at a time."""

    def result(self) -> Array:
        """Waits for the open submission: [rows, slots, width], neither weighted nor summed."""


Placement = Callable[[Kernels, Sequence[GatedWeights]], Experts]
