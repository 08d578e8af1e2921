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
        # A stack, so that memory which was touched already is used again first.
        self._free = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def count_idle(self, pages: Iterable[int]) -> int:
        """How many pages would stop being available if these were held."""
        return sum(page in self._idle for page in pages)

    def allocate(self) -> int:
        """Takes a page, evicting the prefix that has been idle longest if need be. One must be available."""
        if not self._free:
            for page in self.prefixes.remove(next(iter(self._idle))):
                if page in self._idle:
                    del self._idle[page]
                    self._free.append(page)
        page = self._free.pop()
        self._users[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        """Adds a user to pages that the prefix tree matched."""
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # Last first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self.prefixes:
                self._idle[page] = None
            else:
                self._free.append(page)

    def check(self, held: Iterable[int]) -> None:
        """Raises unless `held` lists every use of a page, and all other pages are available once."""
        users = Counter({page: count for page, count in enumerate(self._users) if count})
        if users != Counter(held) or sorted([*users, *self._free, *self._idle]) != list(range(self.total)):
            raise AssertionError("the page pool has lost count of its pages")
