"""The probability of each of a fixed set of labels, as the start of the model's answer.

The labels' tokens form a tree. Each inner node is one request that scores its children. All of them share the
prompt through the prefix cache, so a node costs one token.
"""

import decimal
import functools
import math
from collections.abc import Sequence
from decimal import Decimal

from isobatch.engine.request import Score
from isobatch.errors import RequestError, excerpt
from isobatch.protocol.tokenizer import Tokenizer

Path = tuple[int, ...]

# Decimal's exp is correctly rounded, and so the same everywhere. The C library's is not.
_EXACT = decimal.Context(prec=17, rounding=decimal.ROUND_HALF_EVEN, Emin=-999_999, Emax=999_999, traps=[])
# What f32 log probabilities can resolve near 1.
_RESOLUTION = Decimal("6e-8")


class LabelTree:
    def __init__(self, labels: Sequence[str], paths: Sequence[Path]) -> None:
        self._labels: dict[Path, str] = {}
        self.paths = dict(zip(labels, paths, strict=True))
        self.children: dict[Path, list[int]] = {}
        """Parents come before their children."""
        for label, path in zip(labels, paths, strict=True):
            if not path or path in self._labels:
                found = f"the same tokens as {excerpt(self._labels[path])}" if path else "no tokens"
                raise RequestError(f"The label {excerpt(label)} has {found}.", "labels")
            self._labels[path] = label
        for path in sorted(self._labels):
            for depth, token in enumerate(path):
                if token not in (known := self.children.setdefault(path[:depth], [])):
                    known.append(token)
        self.depth = max(map(len, paths))
        self.tokens = {token for path in paths for token in path}

    def probabilities(self, scores: Sequence[Score]) -> dict[str, float]:
        """From the inner nodes' scores. An answer counts for the longest label that it starts with."""
        logprobs = {
            (*node, token): logprob
            for node, score in zip(self.children, scores, strict=True)
            for token, logprob in score.top
        }
        totals = {
            path: math.fsum(logprobs[path[: depth + 1]] for depth in range(len(path)))
            for path in self._labels
        }
        best = max(totals.values())
        with decimal.localcontext(_EXACT):
            starts = {path: (+Decimal(total - best)).exp() for path, total in totals.items()}
            own = dict(starts)
            for path, start in starts.items():
                shorter = next((path[:n] for n in range(len(path) - 1, 0, -1) if path[:n] in starts), None)
                if shorter:
                    own[shorter] = max(own[shorter] - start, starts[shorter] * _RESOLUTION)
            whole = sum(own.values())
            return {label: float(own[path] / whole) for path, label in self._labels.items()}


@functools.lru_cache(16)
def label_tree(labels: tuple[str, ...], tokenizer: Tokenizer, spaced: bool) -> LabelTree:
    """`spaced` is for a prompt that is plain text, after which a word needs a space."""
    space = " " if spaced and not tokenizer.adds_space else ""
    paths = [tuple(tokenizer.encode_chat(tokenizer.shield(space + label), 1 << 16)) for label in labels]
    return LabelTree(labels, paths)
