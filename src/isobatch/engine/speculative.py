"""Speculative decoding by prompt lookup: draft tokens come from the sequence's own text.

A draft token is computed like any known token, and accepted only if sampling at its position gives that very
token. Sampling is keyed by position and the kernels do not depend on the step, so no draft can change a bit.
"""

import sys
from typing import NamedTuple

from isobatch.engine.sequence import Sequence

SHORTEST_MATCH = 2
USUAL_DRAFT = 4


class Speculation(NamedTuple):
    each: int = 0
    """The most draft tokens for one sequence in a step."""
    step_tokens: int = sys.maxsize
    """Drafts fill a step only up to this size."""
    least_decodes: int = 0
    """A step with fewer has no drafts, where each would have experts read for it alone."""


NO_SPECULATION = Speculation()


def propose(sequence: Sequence, most: int) -> list[int]:
    """What followed the last earlier copy of its ending: a token for every two that match."""
    request, tokens = sequence.request, sequence.tokens
    most = min(most, request.max_tokens - sequence.generated - 1)
    # A grammar cannot look ahead of the tokens drawn, and hidden states are kept for every row.
    if most < 1 or (request.constraint and not request.constraint.spent) or request.hidden:
        return []
    sequence.text += "".join(chr(token % sys.maxunicode) for token in tokens[len(sequence.text) :])
    text, matched, after = sequence.text, 0, len(tokens) - 1
    for length in range(SHORTEST_MATCH, 2 * most + 1):
        if (found := text.rfind(text[-length:], 0, after)) < 0:
            break
        matched, after = length, found + length
    # A copy near the end continues into the draft itself, as a loop does.
    return [tokens[after + i % (len(tokens) - after)] for i in range((matched + 1) // 2)]
