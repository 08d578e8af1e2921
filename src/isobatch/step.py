"""One step's work, as flat arrays of integers: all that the scheduler tells the runner."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 16

Ints = NDArray[np.int32]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Step:
    """Consecutive tokens of several sequences. Nothing marks them as prefill or decode.

    Sequence `i` has rows `starts[i]:starts[i + 1]` and the page table
    `pages[page_starts[i]:page_starts[i + 1]]`, which reaches from its first token to its last or beyond.
    """

    tokens: Ints
    positions: Ints
    starts: Ints
    pages: Ints
    page_starts: Ints
    causal: NDArray[np.bool_]
    """False for a sequence whose tokens all see each other, as an encoder's do."""
    copies: Ints
    """Rows of (source page, target page, tokens), applied in order after the step's own state is written."""
    outputs: Ints
    """The rows whose logits are needed, in order. A row is repeated for each sequence that reads it."""
