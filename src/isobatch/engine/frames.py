"""The memory of layers with a window. A sequence holds a frame only for the pages that its window reaches."""

from isobatch.engine.plan import Plan
from isobatch.engine.pool import Pool
from isobatch.engine.prefix_tree import Match
from isobatch.engine.sequence import Sequence
from isobatch.step import PAGE_TOKENS, frames_for, pages_for


class Frames:
    """A frame that a window has left stays with its cached page until it is needed."""

    def __init__(self, total: int, window: int, multi_tenant: bool) -> None:
        # A sequence may start with one window from the cache and another of its own.
        self.pool = Pool(total, self, max(total // 2, 2 * frames_for(window)) if multi_tenant else None)
        self._window = window
        self._frame_of: dict[int, int] = {}
        self._page_of: dict[int, int] = {}

    def __contains__(self, frame: int) -> bool:
        return frame in self._page_of

    def remove(self, frame: int) -> list[int]:
        del self._frame_of[self._page_of.pop(frame)]
        return [frame]

    def forget(self, page: int) -> None:
        if page in self._frame_of:
            self.pool.evict(self._frame_of[page])

    def longest(self, pages: list[int], tokens: int) -> int:
        """How many of the `tokens` in cached pages can be skipped: the next needs frames for its window."""
        index = pages_for(tokens)
        while index > self._first(tokens):
            index -= 1
            if pages[index] not in self._frame_of:
                tokens = index * PAGE_TOKENS
        return tokens

    def fits(self, match: Match, fresh_pages: int, tenant: str) -> bool:
        wanted = min(fresh_pages, frames_for(self._window))
        return self.pool.count_unused(self._found(match)) + wanted <= self.pool.available_to(tenant)

    def start(self, plan: Plan, sequence: Sequence, match: Match) -> None:
        sequence.first_frame, sequence.frames = self._first(match.tokens), self._found(match)
        self.pool.hold(sequence.frames)
        if part := match.tokens % PAGE_TOKENS:
            own = self.pool.allocate(sequence.request.tenant)
            plan.copy_frame(sequence.frames.pop(), own, part)
            sequence.frames.append(own)

    def cover(self, sequence: Sequence, count: int) -> int:
        """Finds frames for up to `count` more tokens, and says for how many."""
        tenant = sequence.request.tenant
        while (room := self._reach(sequence) - sequence.computed) < count and self.pool.available_to(tenant):
            sequence.frames.append(self.pool.allocate(tenant))
        return min(room, count)

    def publish(self, sequence: Sequence, cached_pages: list[int], tokens: int) -> None:
        """Lends frames to the cache's pages, which may be another's with the same tokens and bits."""
        for index, frame in enumerate(
            sequence.frames[: max(len(cached_pages) - sequence.first_frame, 0)], sequence.first_frame
        ):
            page = cached_pages[index]
            alike = page == sequence.pages[index] or (index + 1) * PAGE_TOKENS <= tokens
            if alike and page not in self._frame_of and frame not in self:
                self._frame_of[page], self._page_of[frame] = frame, page

    def slide(self, sequence: Sequence) -> None:
        while sequence.first_frame < self._first(sequence.computed):
            self.pool.release([sequence.frames.pop(0)])
            sequence.first_frame += 1

    def vacate(self, sequence: Sequence) -> None:
        self.pool.release(sequence.frames)
        sequence.frames = []

    def _first(self, position: int) -> int:
        return max(position - self._window + 1, 0) // PAGE_TOKENS

    def _reach(self, sequence: Sequence) -> int:
        return (sequence.first_frame + len(sequence.frames)) * PAGE_TOKENS

    def _found(self, match: Match) -> list[int]:
        return [self._frame_of[page] for page in match.pages[self._first(match.tokens) :]]
