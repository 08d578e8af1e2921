"""Voting over rounds in different orders, with early stopping. It knows nothing of models."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from isobatch.protocol.hashing import hash_of

# The paper's weights of 1 and 0.2, as integers so that ties are exact.
SURE, UNSURE = 5, 1


class Ballot(NamedTuple):
    label: str
    confident: bool


class Vote:
    """Items are known by their number in the pack, so equal ones stay apart."""

    def __init__(self, size: int, rounds: int, early_stop: bool, seed: object) -> None:
        self.ballots: dict[int, list[Ballot]] = {item: [] for item in range(size)}
        """The caller adds each answer, and deletes an item that takes no further part."""
        self._rounds, self._early_stop, self._seed = rounds, early_stop, seed

    def orders(self) -> Iterator[list[int]]:
        """The items of each round. The first has them as they came."""
        for number in range(self._rounds):
            active = [item for item in self.ballots if not self._settled(item)]
            if not active:
                return
            # A hash, since no library promises to keep its shuffle.
            ranks = {item: hash_of([self._seed, number, item]) if number else "" for item in active}
            yield sorted(active, key=ranks.__getitem__)

    def result(self, item: int) -> tuple[str, dict[str, float]]:
        """The winner, and each label's share of the weight. A tie goes to the latest answer."""
        weights = Counter[str]()
        for label, confident in reversed(self.ballots[item]):
            weights[label] += SURE if confident else UNSURE
        shares = {label: weight / weights.total() for label, weight in weights.items()}
        return max(weights, key=weights.__getitem__), shares

    def _settled(self, item: int) -> bool:
        last = self.ballots[item][-2:]
        return self._early_stop and len(last) == 2 and last[0] == last[1] and last[1].confident
