"""Fair queueing and preemption among tenants. A lane is one tenant's interactive or background queue.

Turns follow start-time fair queueing (Goyal, Vin and Cheng, SIGCOMM 1996), counted in `Plan.used`, so that a
token deep in a long prompt counts for what it costs.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from isobatch.engine.cache.pool import Pool
from isobatch.engine.sequence import Sequence

Size = Callable[[Sequence], int]
PATIENCE_STEPS = 32
# The most that `Plan.used` comes to in a step that meets the target.
FULL_STEP = 2.0


@dataclass(eq=False)
class Lane:
    background: bool
    tenant: str
    # Ordered sets, oldest first.
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    running: dict[Sequence, None] = field(default_factory=dict)
    served: float = 0.0
    passed_over: int = 0
    """Steps since it last had a turn."""
    tokens: int = 0
    """Of its running sequences, in the step that is being planned."""
    promoted: Sequence | None = None
    """A batch's row that runs here because it was starving."""

    @property
    def head(self) -> Sequence:
        return next(iter(self.waiting))

    @property
    def youngest(self) -> Sequence:
        return next(reversed(self.running))

    def holds(self, size: Size) -> int:
        return sum(map(size, self.running))

    def wants(self, size: Size) -> int:
        return self.holds(size) + size(self.head)


class Lanes:
    def __init__(self) -> None:
        self._lanes: dict[tuple[bool, str], Lane] = {}
        self._clocks = {False: 0.0, True: 0.0}

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def __len__(self) -> int:
        return len(self._lanes)

    def of(self, sequence: Sequence) -> Lane:
        key = sequence.request.background, sequence.request.tenant
        return self._lanes.get(key) or self._lanes.setdefault(key, Lane(*key, served=self._clocks[key[0]]))

    def of_kind(self, background: bool) -> list[Lane]:
        return [lane for lane in self if lane.background == background]

    def prune(self) -> None:
        self._lanes = {key: lane for key, lane in self._lanes.items() if lane.waiting or lane.running}

    def charge(self, lane: Lane, used: float) -> None:
        """A lane that asked for nothing for a while has saved nothing up."""
        self._clocks[lane.background] = start = max(lane.served, self._clocks[lane.background])
        lane.served, lane.passed_over = start + used, 0

    def charge_decodes(self, lane: Lane, used: float) -> None:
        """They take no turn, so they move no clock, and leave a debt of one step at most."""
        clock = self._clocks[lane.background]
        lane.served = max(lane.served, min(max(lane.served, clock) + used, clock + FULL_STEP))

    def starving(self) -> list[Lane]:
        """Counts a step. Returns the background lanes of the tenants who have long got nothing at all."""
        if all(lane.background for lane in self):
            return []
        for lane in self:
            lane.passed_over += 1
        return [
            lane
            for lane in self.of_kind(True)
            if lane.passed_over > PATIENCE_STEPS and (False, lane.tenant) not in self._lanes
        ]

    def own_background(self, lane: Lane) -> Sequence | None:
        """What the lane's tenant can give up itself."""
        other = self._lanes.get((True, lane.tenant))
        return other.youngest if other and other.running and other is not lane else None

    def share(self, lane: Lane, pool: Pool) -> int:
        """What the lane gets of the pool at once, whatever other lanes of its kind hold."""
        return pool.share(len(self.of_kind(lane.background)))

    def yielding_to(self, lane: Lane, size: Size, share: int = 0) -> Sequence | None:
        """The sequence that should be preempted, so that the head of `lane` can start."""
        others, wanted = [other for other in self if other.running and other is not lane], lane.wants(size)
        if not lane.background and (lower := [other for other in others if other.background]):
            return max(lower, key=lambda other: other.holds(size)).youngest
        held = {other: other.holds(size) for other in others if other.background == lane.background}
        # It must stay at least as well off as the lane that it yields to, or the two would take turns.
        richest = max(held, key=lambda other: held[other] - size(other.youngest), default=None)
        if richest and held[richest] - size(richest.youngest) >= wanted:
            return richest.youngest
        # Always the latest to start, so that the others reach their ends.
        beyond = [other.youngest for other in held if wanted <= share < held[other]]
        return max(beyond, key=lambda sequence: sequence.started, default=None)

    def first_to_lose(self, youngest_first: Iterable[Sequence], pool: Pool) -> Sequence:
        """Who is preempted when the pages run out. A lane's oldest sequence is not held against it."""
        ranks = {
            lane: (
                lane.background,
                lane.holds(lambda s: len(s.pages)) > self.share(lane, pool),
                sum(len(s.pages) for s in islice(lane.running, 1, None)),
            )
            for lane in self
        }
        return max(youngest_first, key=lambda s: ranks[self.of(s)])
