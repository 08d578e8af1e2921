"""What an MoE layer needs from its experts, wherever they live."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from isobatch.kernels._native import Courier, ExpertInputs
from isobatch.kernels.interface import Array, Floats, GatedWeights, Kernels
from isobatch.step import Ints


class Experts(Protocol):
    def submit(self, rows: Array, choices: Array) -> None:
        """Starts expert `choices[r, s]` on row `r`. One submission is open at a time."""

    def result(self) -> Array:
        """Waits for the open submission: [rows, top_k, width], neither weighted nor summed.

        It is valid until the next submission, to this layer or another.
        """


Placement = Callable[[Kernels, Sequence[GatedWeights]], Experts]


class WorkList(NamedTuple):
    """Entry `i` reads row `rows[i]` of the inputs, and writes row `places[i]` of `out`."""

    inputs: ExpertInputs
    rows: Ints
    places: Ints
    tiles: Ints
    """Rows of (expert, first entry, entries, band). The courier hears when a band other than -1 is stored."""
    out: Floats
    courier: Courier | None = None


class Share(Protocol):
    """The experts of one layer that this process runs, numbered from 0."""

    def run(self, work: WorkList) -> None: ...


def share_of(experts: int, rank: int, ranks: int) -> range:
    return range(experts * rank // ranks, experts * (rank + 1) // ranks)
