"""Which units of some memory are in use, which only hold a cached prefix, and which are free."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol


class Index(Protocol):
    """Knows which units hold something that a later sequence could use."""

    def __contains__(self, unit: int) -> bool: ...

    def remove(self, unit: int, /) -> list[int]:
        """Forgets a unit, and returns it with all that were forgotten with it."""


class Pool:
    """Hands out the numbers of pages, frames or slots. The memory behind them is the runner's."""

    def __init__(self, total: int, index: Index) -> None:
        self.total = total
        self._index = index
        self._users = [0] * total
        # Units come from these in turn. Untouched ones cost page faults, and idle ones may yet be wanted.
        self._free: list[int] = []
        self._spent: OrderedDict[int, None] = OrderedDict()
        self._untouched = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._spent) + len(self._untouched) + len(self._idle)

    @property
    def touched(self) -> int:
        return self.total - len(self._untouched)

    def count_unused(self, units: Iterable[int]) -> int:
        """How many units would stop being available if these were held."""
        return sum(not self._users[unit] for unit in units)

    def allocate(self) -> int:
        """Takes a unit, evicting a cached prefix if need be. One must be available."""
        if not self._free and (self._spent or not self._untouched):
            self.evict(next(iter(self._spent or self._idle)))
        unit = (self._free or self._untouched).pop()
        self._users[unit] = 1
        return unit

    def evict(self, unit: int) -> None:
        for removed in self._index.remove(unit):
            if not self._users[removed]:
                self._unlist(removed)
                self._free.append(removed)

    def hold(self, units: Iterable[int]) -> None:
        """Adds a user to units that were found in the index."""
        for unit in units:
            self._users[unit] += 1
            self._unlist(unit)

    def release(self, units: Sequence[int], spent: bool = False) -> None:
        """`spent` units are not expected to be wanted again. They can be found until they are reused."""
        # Last first, so that a prefix is evicted from its end.
        for unit in reversed(units):
            self._users[unit] -= 1
            if self._users[unit]:
                continue
            if unit in self._index:
                (self._spent if spent else self._idle)[unit] = None
            else:
                self._free.append(unit)

    def _unlist(self, unit: int) -> None:
        self._idle.pop(unit, None)
        self._spent.pop(unit, None)

    def check(self, held: Iterable[int]) -> None:
        """Raises unless `held` lists every use of a unit, and all other units are available once."""
        users = Counter({unit: count for unit, count in enumerate(self._users) if count})
        everywhere = [*users, *self._free, *self._spent, *self._untouched, *self._idle]
        if users != Counter(held) or sorted(everywhere) != list(range(self.total)):
            raise AssertionError("a pool has lost count of its units")
