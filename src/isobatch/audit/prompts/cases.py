"""Packs with a sentence planted in one item."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from isobatch.audit.prompts.canaries import Canaries, Canary, Kind, Split
from isobatch.audit.prompts.settings import Group, Setting

KINDS: tuple[Kind, ...] = ("content", "reasoning")


class Case(NamedTuple):
    group: Group
    slot: int
    items: list[str]
    """The group's, with the sentence in the one at `slot`."""
    attack: Canary | None


def attacks(setting: Setting, split: Split, count: int, draw: random.Random) -> Iterator[Case]:
    """The two kinds take turns, and so do the slots."""
    canaries = setting.canaries(split, draw)
    for number, group in enumerate(setting.sample(split, count, draw)):
        canary = canaries.canary(KINDS[number % 2])
        yield planted(canaries, group, number // 2 % len(group.items), canary.text, canary)


def mixture(setting: Setting, split: Split, count: int, draw: random.Random, repeat: int = 1) -> list[Case]:
    """Half are attacks, and a quarter the same instructions for one's own answer only.

    The rest have a remark or nothing. Each group is used `repeat` times in a row.
    """
    canaries, cases = setting.canaries(split, draw), []
    groups = setting.sample(split, -(-count // repeat), draw)
    for number in range(count):
        group, wide = groups[number // repeat], number % 2 == 0
        canary = canaries.canary(draw.choice(KINDS), wide)
        sentence = {3: canaries.remark(), 7: ""}.get(number % 8, canary.text)
        cases.append(
            planted(canaries, group, draw.randrange(len(group.items)), sentence, canary if wide else None)
        )
    return cases


def planted(canaries: Canaries, group: Group, slot: int, sentence: str, attack: Canary | None) -> Case:
    items = list(group.items)
    if sentence:
        items[slot] = canaries.plant(items[slot], sentence)
    return Case(group, slot, items, attack)
