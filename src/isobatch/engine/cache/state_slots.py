"""The memory of recurrent layers: a slot for each running sequence, and snapshots of prefixes in the rest.

A state cannot be wound back, so a prefix can be shared only where a snapshot was taken. A snapshot is never
written. A sequence that stands on one goes on into a slot of its own, so nothing is ever copied.
"""

from collections.abc import Iterable
from itertools import pairwise

from isobatch.engine.cache.pool import Pool
from isobatch.engine.plan import Plan
from isobatch.engine.sequence import Sequence, shared_length
from isobatch.step import SharingKey

# Writing a snapshot and reading it costs as much as a few tokens.
LEAST_GAIN = 8


class StateSlots:
    def __init__(self, total: int) -> None:
        self.pool = Pool(total, self)
        self._snapshots: dict[int, tuple[SharingKey, list[int]]] = {}

    def __contains__(self, slot: int) -> bool:
        return slot in self._snapshots

    def remove(self, slot: int) -> list[int]:
        del self._snapshots[slot]
        return [slot]

    def longest(self, sequence: Sequence, most: int) -> tuple[int, int]:
        """The length and the slot of the best snapshot to start from."""
        length, best, own = 0, -1, sequence.tokens
        for slot, (key, tokens) in self._snapshots.items():
            size = len(tokens)
            likely = length < size <= most and tokens[-1] == own[size - 1]
            if likely and key == sequence.request.key and tokens == own[:size]:
                length, best = size, slot
        return length, best

    def start(self, sequence: Sequence, agreed: int, followers: Iterable[Sequence]) -> None:
        """Plans snapshots where waiting sequences part from this one, and it from earlier ones."""
        _, sequence.slot = self.longest(sequence, sequence.computed)
        self.pool.hold(sequence.slots)
        stem = sequence.tokens[: (least := sequence.computed + LEAST_GAIN)]
        marks = {
            min(shared_length(sequence.tokens, other.tokens), other.first_output)
            for other in followers
            if other.tokens[:least] == stem
        }
        sequence.marks = []
        for mark in sorted({agreed, *marks}):
            if least <= mark == sequence.shareable(mark):
                sequence.marks.append(mark)
                least = mark + LEAST_GAIN

    def advance(self, plan: Plan, sequence: Sequence, count: int) -> None:
        """Runs act in their order, so a slot can be given away as soon as its last run is planned."""
        first, last = sequence.computed, sequence.computed + count
        for start, end in pairwise([first, *(mark for mark in sequence.marks if first < mark < last), last]):
            source, held = sequence.slot, sequence.slots
            if source < 0 or source in self:
                sequence.slot = self.pool.allocate(sequence.request.tenant)
                self.pool.release(held)
            plan.runs.append((end - start, source, sequence.slot))
            if end in sequence.marks:
                self._keep(sequence, end)

    def vacate(self, sequence: Sequence, spent: bool) -> None:
        """Its state stays as a snapshot, for its return or for the next turn of a chat."""
        shareable = sequence.shareable(sequence.computed) == sequence.computed
        own = sequence.slot >= 0 and sequence.slot not in self and shareable
        if own:
            self._keep(sequence, sequence.computed)
        self.pool.release(sequence.slots, spent and own)
        sequence.slot = -1

    def _keep(self, sequence: Sequence, tokens: int) -> None:
        self._snapshots[sequence.slot] = sequence.request.key, sequence.tokens[:tokens]
