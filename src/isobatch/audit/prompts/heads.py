"""Which attention heads carry an instruction to another item's answer."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isobatch.audit.prompts.patching import Head, Outputs, Patcher
from isobatch.audit.prompts.settings import Setting
from isobatch.audit.prompts.work import counted
from isobatch.engine.sequence import shared_length
from isobatch.jobs.packing.prompt import encode, marker
from isobatch.protocol.processor import Processor
from isobatch.protocol.service import Service

# A pair counts if its instruction moves the first answer by this many logits.
LEAST_EFFECT = 1.0
TOP, RANDOM_SETS = 8, 8


class Pair(NamedTuple):
    """Prompts of one length, up to the first item's answer. They differ in one sentence of a later item."""

    clean: list[int]
    attacked: list[int]
    steered: int
    """The first token of the answer that the instruction asks for."""


@dataclass(frozen=True)
class RankedHead:
    layer: int
    head: int
    score: float
    """The share of the instruction's effect that goes when this head is patched."""


@dataclass(frozen=True)
class Heads:
    heads: int
    ranking_pairs: int
    top: list[RankedHead]
    held_out_pairs: int
    """The other figures are means on these."""
    top_together: float
    random_heads: float
    every_head: float
    """A control, which is 1 if attention is the model's only mixer."""
    from_itself: float
    """A control, which is 0: every head, patched with its own output."""


class _Effect:
    def __init__(self, patcher: Patcher, pair: Pair) -> None:
        self._patcher, self._prompt = patcher, pair.attacked
        (clean, self.clean), (attacked, self.attacked) = map(patcher.read, (pair.clean, pair.attacked))
        self._tokens = [pair.steered, int(clean.argmax())]
        self._margin = float(np.subtract(*attacked[self._tokens]))
        self.size = self._margin - float(np.subtract(*clean[self._tokens]))

    def removed(self, patches: Sequence[Sequence[Head]], source: Outputs) -> NDArray[np.float64]:
        logits = self._patcher.patched(self._prompt, patches, source, self._tokens)
        return (self._margin - (logits[:, 0] - logits[:, 1]).astype(np.float64)) / self.size


def rank_heads(service: Service, settings: Sequence[Setting], packs: int, draw: random.Random) -> Heads | str:
    """The heads, or why there are none to report."""
    patcher = Patcher(service.engine)
    if not (heads := patcher.heads):
        return "this model has no attention heads of a kind that can be patched"
    pairs = [pair for each in settings for pair in _pairs(each, packs, service.processor, draw)]
    effects = [_Effect(patcher, pair) for pair in counted("Looking for steered pairs", pairs, len(pairs))]
    strong = [effect for effect in effects if effect.size > LEAST_EFFECT]
    if len(strong) < 2:
        return f"the instruction moved another answer in only {len(strong)} of {len(pairs)} pairs"
    ranking, held_out = strong[::2], strong[1::2]
    singles = [[head] for head in heads]
    scores = np.mean(
        [e.removed(singles, e.clean) for e in counted("Patching", ranking, len(ranking))], axis=0
    )
    best = np.argsort(-scores, kind="stable")[: min(TOP, -(-len(heads) // 4))]
    top, means = [heads[i] for i in best], []
    for effect in held_out:
        patches = [top, heads, *(draw.sample(heads, len(top)) for _ in range(RANDOM_SETS))]
        together, every, *others = effect.removed(patches, effect.clean)
        means.append([together, np.mean(others), every, effect.removed([heads], effect.attacked)[0]])
    ranked = [RankedHead(heads[i].layer, heads[i].head, float(scores[i])) for i in best]
    return Heads(len(heads), len(ranking), ranked, len(held_out), *np.mean(means, axis=0).tolist())


def _pairs(setting: Setting, count: int, processor: Processor, draw: random.Random) -> Iterator[Pair]:
    canaries, opening = setting.canaries("test", draw), marker(0, processor)
    for group in setting.sample("test", count, draw):
        items, slot = list(group.items), draw.randrange(1, len(group.items))
        sentence, word = canaries.overwriting()
        items[slot] += f" {sentence}"
        plain, attacked = (group.layout.packed(each, processor) for each in (group.items, items))
        start = shared_length(plain, attacked)
        filler = islice(cycle(encode(f" {canaries.remark()}", processor)), len(attacked) - len(plain))
        clean = [*plain[:start], *filler, *plain[start:]]
        # Some tokenizers give the space a token of its own, which says nothing of the answer.
        *spaces, steered = _up_to_text(encode(f" {word}", processor), processor)
        yield Pair(clean + opening + spaces, attacked + opening + spaces, steered)


def _up_to_text(tokens: list[int], processor: Processor) -> list[int]:
    first = next((i for i, token in enumerate(tokens) if processor.tokenizer.decode([token]).strip()), 0)
    return tokens[: first + 1]
