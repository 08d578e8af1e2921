"""Which pages of the pool are in use, which only hold a cached prefix, and which are free."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from isobatch.engine.prefix_tree import PrefixTree


class PagePool:
    """Hands out page numbers. The memory behind them is the runner's."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.prefixes = PrefixTree()
        self._users = [0] * total
        # Pages come from these in turn. Untouched ones cost page faults, and idle ones may yet be wanted.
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

    def count_unused(self, pages: Iterable[int]) -> int:
        """How many pages would stop being available if these were held."""
        return sum(not self._users[page] for page in pages)

    def allocate(self) -> int:
        """Takes a page, evicting a cached prefix if need be. One must be available."""
        if not self._free and (self._spent or not self._untouched):
            for page in self.prefixes.remove(next(iter(self._spent or self._idle))):
                if not self._users[page]:
                    self._unlist(page)
                    self._free.append(page)
        page = (self._free or self._untouched).pop()
        self._users[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        """Adds a user to pages that the prefix tree matched."""
        for page in pages:
            self._users[page] += 1
            self._unlist(page)

    def release(self, pages: Sequence[int], spent: bool = False) -> None:
        """`spent` pages are not expected to be wanted again. They can be found until they are reused."""
        # Last first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self.prefixes:
                (self._spent if spent else self._idle)[page] = None
            else:
                self._free.append(page)

    def _unlist(self, page: int) -> None:
        self._idle.pop(page, None)
        self._spent.pop(page, None)

    def check(self, held: Iterable[int]) -> None:
        """Raises unless `held` lists every use of a page, and all other pages are available once."""
        users = Counter({page: count for page, count in enumerate(self._users) if count})
        everywhere = [*users, *self._free, *self._spent, *self._untouched, *self._idle]
        if users != Counter(held) or sorted(everywhere) != list(range(self.total)):
            raise AssertionError("the page pool has lost count of its pages")
