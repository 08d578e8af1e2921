"""Which units of some memory are in use, which only hold a cached prefix, and which are free."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol


class Index(Protocol):
    """Knows which units hold something that a later sequence could use."""

    def __contains__(self, unit: int) -> bool: ...

    def remove(self, unit: int, /) -> list[int]:
        """Forgets a unit, and returns it with all that were forgotten with it."""


@dataclass(eq=False, slots=True)
class _Holding:
    """One tenant's units. No unit is ever shared between two."""

    used: int = 0
    idle: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """Each with the time of its release, oldest first."""


class Pool:
    """Hands out the numbers of pages, window pages or state slots. The memory behind them is the runner's."""

    def __init__(self, total: int, index: Index, limit: int | None = None) -> None:
        self.total = self.available = total
        self.limit = total if limit is None else min(limit, total)
        """The most that one tenant's sequences may use."""
        self._index = index
        self._users = [0] * total
        self._owners = [_Holding()] * total
        self._holdings: defaultdict[str, _Holding] = defaultdict(_Holding)
        self._clock = count()
        # Units come from these in turn, and then from the idle ones, which may yet be wanted.
        # Untouched ones cost page faults.
        self._free: list[int] = []
        self._spent: OrderedDict[int, None] = OrderedDict()
        self._untouched = list(reversed(range(total)))

    @property
    def touched(self) -> int:
        return self.total - len(self._untouched)

    def used_by(self, tenant: str) -> int:
        return self._holdings[tenant].used

    def available_to(self, tenant: str) -> int:
        return max(min(self.available, self.limit - self.used_by(tenant)), 0)

    def share(self, tenants: int) -> int:
        """What each of so many can have at once, while any one of them uses its whole limit."""
        return min(self.limit, self.total - self.limit) // max(tenants - 1, 1)

    def count_unused(self, units: Iterable[int]) -> int:
        """How many units would stop being available if these were held."""
        return sum(not self._users[unit] for unit in units)

    def allocate(self, tenant: str) -> int:
        """Takes a unit, evicting a cached prefix if need be. One must be available."""
        owner = self._holdings[tenant]
        if not self._free and (self._spent or not self._untouched):
            self.evict(next(iter(self._spent)) if self._spent else self._least_recent(owner))
        unit = (self._free or self._untouched).pop()
        self._users[unit], self._owners[unit] = 1, owner
        owner.used += 1
        self.available -= 1
        return unit

    def evict(self, unit: int) -> None:
        for removed in self._index.remove(unit):
            if not self._users[removed]:
                self._unlist(removed)
                self._free.append(removed)

    def hold(self, units: Iterable[int]) -> None:
        """Adds a user to units that were found in the index."""
        for unit in units:
            if not self._users[unit]:
                self._unlist(unit)
                self._owners[unit].used += 1
                self.available -= 1
            self._users[unit] += 1

    def release(self, units: Sequence[int], spent: bool = False) -> None:
        """`spent` units are not expected to be wanted again. They can be found until they are reused."""
        now = next(self._clock)
        # Last first, so that a prefix is evicted from its end.
        for unit in reversed(units):
            self._users[unit] -= 1
            if self._users[unit]:
                continue
            self._owners[unit].used -= 1
            self.available += 1
            if unit not in self._index:
                self._free.append(unit)
            elif spent:
                self._spent[unit] = None
            else:
                self._owners[unit].idle[unit] = now

    def _least_recent(self, taker: _Holding) -> int:
        """Half of the pool is divided among the other tenants. Those within their part lose nothing."""
        others = [each for each in self._holdings.values() if each is not taker and (each.used or each.idle)]
        kept = self.total // 2 // max(len(others), 1)
        exposed = [taker, *(each for each in others if each.used + len(each.idle) > kept)]
        caches = [each.idle for each in exposed if each.idle] or [each.idle for each in others if each.idle]
        return next(iter(min(caches, key=lambda idle: next(iter(idle.values())))))

    def _unlist(self, unit: int) -> None:
        self._owners[unit].idle.pop(unit, None)
        self._spent.pop(unit, None)
