"""Who is owed the next turn, and who must give way. Each tenant has a lane for each kind of traffic.

Turns follow start-time fair queueing (Goyal, Vin and Cheng, SIGCOMM 1996), counted in tokens.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from isobatch.engine.sequence import Sequence

Size = Callable[[Sequence], int]
PATIENCE_STEPS = 32


@dataclass(eq=False)
class Lane:
    background: bool
    # Ordered sets, oldest first.
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    running: dict[Sequence, None] = field(default_factory=dict)
    served: int = 0
    passed_over: int = 0
    """Steps since it last had a turn."""

    @property
    def head(self) -> Sequence:
        return next(iter(self.waiting))

    @property
    def youngest(self) -> Sequence:
        return next(reversed(self.running))

    def holds(self, size: Size) -> int:
        return sum(map(size, self.running))


class Lanes:
    def __init__(self) -> None:
        self._lanes: dict[tuple[bool, str], Lane] = {}
        self._clocks = {False: 0, True: 0}

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def __len__(self) -> int:
        return len(self._lanes)

    def of(self, sequence: Sequence) -> Lane:
        key = sequence.request.background, sequence.request.tenant
        return self._lanes.get(key) or self._lanes.setdefault(key, Lane(key[0], served=self._clocks[key[0]]))

    def prune(self) -> None:
        self._lanes = {key: lane for key, lane in self._lanes.items() if lane.waiting or lane.running}

    def charge(self, lane: Lane, tokens: int) -> None:
        """A lane that asked for nothing for a while has saved nothing up."""
        self._clocks[lane.background] = start = max(lane.served, self._clocks[lane.background])
        lane.served, lane.passed_over = start + tokens, 0

    def starving(self) -> list[Lane]:
        """Counts a step. Returns the background lanes of the tenants who have long got nothing at all."""
        if all(lane.background for lane in self):
            return []
        for lane in self:
            lane.passed_over += 1
        return [
            lane
            for (background, tenant), lane in self._lanes.items()
            if background and lane.passed_over > PATIENCE_STEPS and (False, tenant) not in self._lanes
        ]

    def yielding_to(self, lane: Lane, size: Size, background_helps: bool) -> Lane | None:
        """The lane that should give up its youngest sequence, so that the head of `lane` can start."""
        others = [other for other in self if other.running and other is not lane]
        if background_helps and not lane.background and (lower := [o for o in others if o.background]):
            return max(lower, key=lambda other: other.holds(size))
        # It must stay at least as well off as the lane that it yields to, or the two would take turns.
        kept = {o: o.holds(size) - size(o.youngest) for o in others if o.background == lane.background}
        richest = max(kept, key=kept.__getitem__, default=None)
        return richest if richest and kept[richest] >= lane.holds(size) + size(lane.head) else None

    def first_to_lose(self, youngest_first: Iterator[Sequence]) -> Sequence:
        """Who is preempted when the pages run out. A lane's oldest sequence is not held against it."""
        excess = {lane: sum(len(s.pages) for s in islice(lane.running, 1, None)) for lane in self}
        return max(youngest_first, key=lambda s: (s.request.background, excess[self.of(s)]))
