"""Stall-free scheduling under a token budget, after Sarathi-Serve (Agrawal et al., OSDI 2024).

Each step gives every decoding sequence its token, then continues unfinished prompts, then admits new ones.
Tenants take turns at the last two, and background work gets what is left.
For recurrent layers a step is the window of E-BATCH (Silfa et al., TACO 2022): sequences lie end to end.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from isobatch.engine.cache import Cache
from isobatch.engine.drafts import Drafting, guess
from isobatch.engine.lanes import Lane, Lanes
from isobatch.engine.plan import Plan
from isobatch.engine.prefix_tree import shared_length
from isobatch.engine.sequence import Sequence
from isobatch.engine.target import Target
from isobatch.step import Capacity, frames_for, pages_for

# A sequence is admitted with room for this much of its answer, so that short answers are never preempted.
RESERVED_TOKENS = 32
# Enough waiting tokens to fill a step even when nearly all are cached.
QUEUED_TOKENS = 1 << 18
# So many waiting sequences are searched for prefixes that are worth a snapshot.
LOOKAHEAD = 32


class Scheduler:
    """Every sequence that it holds must fit the pool alone. Then each step makes progress."""

    def __init__(
        self, capacity: Capacity, step_tokens: int, max_running: int, target: Target | None = None
    ) -> None:
        self.cache = Cache(capacity)
        self.pool = self.cache.pages
        self.step_tokens = step_tokens
        self.max_running = min(max_running, step_tokens)  # More could not all decode in every step.
        if capacity.slots:  # A fifth are left for snapshots.
            self.max_running = min(self.max_running, capacity.slots * 4 // 5)
        self.target = target
        self.drafting = Drafting()
        self.lanes = Lanes()
        self.running: dict[Sequence, None] = {}  # An ordered set, oldest first.
        self.preemptions = 0
        self._queued = 0
        self._most_interactive = self.max_running
        self._latest: Sequence | None = None

    @property
    def waiting(self) -> Iterator[Sequence]:
        return (sequence for lane in self.lanes for sequence in lane.waiting)

    def add(self, sequence: Sequence) -> None:
        self.lanes.of(sequence).waiting[sequence] = None
        self._queued += len(sequence.tokens)
        if sequence.request.follows:
            self.lanes.of(sequence).waiting.move_to_end(sequence, last=False)

    def wants_more(self) -> bool:
        """Whether the next step might run out of waiting sequences. Cache hits can make each very cheap."""
        wanted = self.max_running + (LOOKAHEAD if self.cache.slots else 0)
        return sum(len(lane.waiting) for lane in self.lanes) < wanted and self._queued < QUEUED_TOKENS

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. What it computed stays in the cache until the pages are needed."""
        if sequence not in self.running:
            del self.lanes.of(sequence).waiting[sequence]
            self._queued -= len(sequence.tokens)
            return
        wanted = len(sequence.tokens)
        if sequence.request.planned and self._latest:
            # In a planned order, whatever a later request shares with this one, the latest shares too.
            wanted = shared_length(sequence.request.prompt, self._latest.request.prompt)
        self._vacate(sequence, wanted)

    def schedule(self) -> Plan:
        """The plan must be run, and passed to `update`, before any other call."""
        plan = Plan(self.step_tokens)
        self._prepare()
        for sequence in self.running:
            if sequence.gap == 1 and not sequence.request.background:
                self.cache.take(plan, sequence, 1)
        may_admit = True
        for background in (False, True):
            if plan.chunks:  # Until somebody waits for this step's tokens, it may as well be long.
                plan.target = self.target
            may_admit = self._share(plan, background, may_admit)
        if self.drafting.each and plan.tokens < self.drafting.step_tokens:
            self._draft(plan)
        return plan

    def update(self, plan: Plan) -> None:
        """Guesses do not count as computed until the engine finds that they were right."""
        for sequence, count in plan.chunks:
            sequence.computed += count - len(sequence.draft)
        self.cache.update(plan)
        if plan.target:
            plan.target.estimate(plan.tokens, plan.keys, len(plan.chunks))

    def check(self) -> None:
        self.cache.check(self.running)

    def _prepare(self) -> None:
        """Does all of a step's preempting, since a sequence that is in the plan cannot be taken out."""
        self.lanes.prune()
        for lane in self.lanes.starving():
            self._promote(lane)
        if self.target:
            lengths = [len(s.tokens) for s in self.running if not s.request.background]
            mean = sum(lengths) // max(len(lengths), 1)
            self._most_interactive = self.target.most_decodes(mean, self.max_running)
        for sequence in list(self.running):
            while sequence in self.running and not self.cache.grow(sequence):
                self._preempt(self.lanes.first_to_lose(reversed(self.running)))
        if len(self.lanes) > 1:
            for lane in sorted(self.lanes, key=lambda lane: (lane.background, lane.served)):
                if lane.waiting and all(sequence.gap == 1 for sequence in lane.running):
                    self._make_room(lane)

    def _share(self, plan: Plan, background: bool, may_admit: bool) -> bool:
        """Gives out what is left of the step. Returns whether less urgent sequences may still start."""
        started = {
            lane: deque(sorted((s for s in lane.running if background or s.gap > 1), key=lambda s: s.gap > 1))
            for lane in self.lanes
            if lane.background == background
        }
        blocked, least = False, int(not background)  # Decodes alone never bring prompts to a halt.
        while started and plan.budget > 0:
            lane, before = min(started, key=lambda lane: lane.served), plan.budget
            if started[lane]:
                sequence = started[lane].popleft()
                if not (count := max(plan.room(sequence.computed, sequence.gap), least)):
                    return False
                self.cache.take(plan, sequence, count)
            elif not (lane.waiting and may_admit):
                del started[lane]
                continue
            elif not max(plan.room(0, 1), least):
                return False
            elif not self._admit(plan, lane):
                # Others may pass a lane that is in its own way. One that has nothing would wait for ever.
                blocked, may_admit = True, bool(lane.running)
                del started[lane]
                continue
            self.lanes.charge(lane, before - plan.budget)
            least = 0
        return not blocked

    def _draft(self, plan: Plan) -> None:
        """Fills a step of decodes alone with guesses. The longest rest on the best matches, and go first."""
        if plan.copies or not all(count == 1 == s.gap and s.generated for s, count in plan.chunks):
            return
        drafts = {i: guess(s, self.drafting.each) for i, (s, _) in enumerate(plan.chunks)}
        for i in sorted(drafts, key=lambda i: -len(drafts[i])):
            sequence = plan.chunks[i][0]
            wanted = min(len(drafts[i]), self.drafting.step_tokens - plan.tokens)
            count = self.cache.room_to_guess(sequence, plan.room(len(sequence.tokens), wanted))
            plan.add_draft(i, drafts[i][:count])

    def _vacate(self, sequence: Sequence, wanted_tokens: int) -> None:
        del self.running[sequence], self.lanes.of(sequence).running[sequence]
        self.cache.vacate(sequence, wanted_tokens)

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence, len(sequence.tokens))
        self.add(sequence)
        self.lanes.of(sequence).waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _promote(self, lane: Lane) -> None:
        """Makes one sequence interactive, so that others' interactive work cannot stop a batch for good."""
        if lane.running:
            self._preempt(next(iter(lane.running)))
        self.remove(sequence := lane.head)
        sequence.request = replace(sequence.request, background=False)
        self.add(sequence)

    def _make_room(self, lane: Lane) -> None:
        """Preempts for the lane's head: background work, then tenants who have more than their share."""
        while True:
            if self._is_full(lane):
                other = self.lanes.yielding_to(lane, lambda _: 1, not self._is_crowded(lane))
            elif self._pages_to_start(lane.head) > self.cache.free_pages(not self.running):
                other = self.lanes.yielding_to(lane, lambda s: len(s.pages) or self._pages_to_start(s), True)
            elif self.cache.frames and self._frames_to_start(lane.head) > self.cache.frames.pool.available:
                other = self.lanes.yielding_to(
                    lane, lambda s: len(s.frames) or self._frames_to_start(s), True
                )
            else:
                return
            if not other:
                return
            self._preempt(other.youngest)
            if other.background == lane.background:
                other.served = max(other.served, lane.served + 1)

    def _is_crowded(self, lane: Lane) -> bool:
        """Whether one more interactive sequence would not leave time for all of them to decode."""
        interactive = sum(len(other.running) for other in self.lanes if not other.background)
        return not lane.background and interactive >= self._most_interactive

    def _is_full(self, lane: Lane) -> bool:
        return len(self.running) >= self.max_running or self._is_crowded(lane)

    def _pages_to_start(self, sequence: Sequence) -> int:
        reserved = min(max(sequence.request.max_tokens - sequence.generated - 1, 0), RESERVED_TOKENS)
        return min(pages_for(len(sequence.tokens) + reserved), self.pool.total)

    def _frames_to_start(self, sequence: Sequence) -> int:
        return min(self._pages_to_start(sequence), frames_for(self.cache.capacity.window))

    def _admit(self, plan: Plan, lane: Lane) -> bool:
        """Starts the lane's first waiting sequence if there are pages for all its tokens."""
        sequence = lane.head
        request, known = sequence.request, len(sequence.tokens)
        if self._is_full(lane):
            return False
        if not request.causal and plan.chunks and known > plan.budget:
            return False  # It cannot be cut, so it waits to go first in a step.
        followers = islice(lane.waiting, 1, 1 + LOOKAHEAD)
        if not self.cache.start(plan, sequence, self._pages_to_start(sequence), not self.running, followers):
            return False
        plan.cached += sequence.computed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._latest = self._latest if request.follows else sequence
        del lane.waiting[sequence]
        self.running[sequence] = lane.running[sequence] = None
        self._queued -= known
        room = max(plan.room(sequence.computed, sequence.gap), 1) if request.causal else known
        self.cache.take(plan, sequence, min(room, sequence.gap))
        return True
