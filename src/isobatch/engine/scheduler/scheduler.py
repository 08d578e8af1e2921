"""Continuous batching with stall-free chunked prefill, after Sarathi-Serve (Agrawal et al., OSDI 2024).

Each step gives every decoding sequence its token, then continues unfinished prompts, then admits new ones.
Tenants take turns at the last two, and at any decodes beyond an equal share of the step. Background work gets
what is left.
For recurrent layers a step is the window of E-BATCH (Silfa et al., TACO 2022): sequences lie end to end.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import inf, nextafter

from isobatch.engine.cache.manager import CacheManager
from isobatch.engine.cache.pool import Pool
from isobatch.engine.latency_target import LatencyTarget
from isobatch.engine.plan import Plan
from isobatch.engine.scheduler.lanes import Lane, Lanes, Size
from isobatch.engine.sequence import Sequence, shared_length
from isobatch.engine.speculative import NO_SPECULATION, Speculation, propose
from isobatch.step import Capacity, pages_for, window_pages_for

# A sequence is admitted with room for this much of its answer, so that short answers are never preempted.
RESERVED_TOKENS = 32
# Enough waiting tokens to fill a step even when nearly all are cached.
QUEUED_TOKENS = 1 << 18
# So many waiting sequences are searched for prefixes that are worth a snapshot.
LOOKAHEAD = 32


class Scheduler:
    """Every sequence that it holds must fit the pool alone. Then each step makes progress."""

    def __init__(
        self,
        capacity: Capacity,
        step_tokens: int,
        max_running: int,
        target: LatencyTarget | None = None,
        speculation: Speculation = NO_SPECULATION,
    ) -> None:
        self.cache = CacheManager(capacity)
        self.pool = self.cache.pages
        self.step_tokens = step_tokens
        self.max_running = min(max_running, step_tokens)  # More could not all decode in every step.
        if capacity.slots:  # A fifth are left for snapshots.
            self.max_running = min(self.max_running, capacity.slots * 4 // 5)
        self.target = target
        self.speculation = speculation
        self.lanes = Lanes()
        self.running: dict[Sequence, None] = {}  # An ordered set, oldest first.
        self.preemptions = 0
        self._queued = 0
        self._steps = 0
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
        before = self.preemptions
        self._prepare()
        plan, interactive = Plan(self.step_tokens, self._steps, self.target), self.lanes.of_kind(False)
        plan.preemptions = self.preemptions - before
        if self.target:  # Until somebody waits for this step's tokens, it may as well be long.
            contended = interactive and any(lane.tenant != interactive[0].tenant for lane in self.lanes)
            long = self.target.long_step(self.step_tokens, self.cache.capacity.multi_tenant)
            plan.seconds = self.target.allowed if contended else long
        for lane in interactive:
            self._decode(plan, lane, 1 / len(interactive))
        blocked: list[Lane] = []
        for background in (False, True):
            if plan.chunks and self.target:
                plan.seconds = self.target.allowed
            self._share(plan, background, blocked)
        each, most, least = self.speculation
        if each and least <= plan.tokens < most:
            self._draft(plan)
        return plan

    def update(self, plan: Plan) -> None:
        """Draft tokens do not count as computed until the engine finds that they were right."""
        for sequence in plan.decodes:
            sequence.computed += 1
        for sequence, count in plan.chunks[len(plan.decodes) :]:
            sequence.computed += count - len(sequence.draft)
        self.cache.update(plan)
        if target := plan.target:
            target.latest = plan.estimate()
            target.planned = target.latest if plan.seconds == target.allowed else 0

    def _prepare(self) -> None:
        """Does all of a step's preempting, since a sequence that is in the plan cannot be taken out."""
        self._steps += 1
        self.lanes.prune()
        for lane in self.lanes.of_kind(False):
            self._demote(lane)
        for lane in self.lanes.starving():
            self._promote(lane)
        for sequence in self.cache.wanting(self.running):
            while sequence in self.running and not self.cache.grow(sequence):
                tenant = sequence.request.tenant
                own_only = self.cache.is_at_limit(tenant)
                among = (s for s in reversed(self.running) if s.request.tenant == tenant or not own_only)
                self._preempt(self.lanes.first_to_lose(among, self.pool))
        for lane in self.lanes.of_kind(False) if self.target else ():
            lane.tokens = lane.holds(lambda sequence: len(sequence.tokens))
        if len(self.lanes) > 1:
            for lane in sorted(self.lanes, key=lambda lane: (lane.background, lane.served)):
                if lane.waiting and all(s.gap == 1 for s in lane.running) and not self._is_crowded(lane):
                    self._make_room(lane)

    def _decode(self, plan: Plan, lane: Lane, share: float) -> None:
        decoding, before = [s for s in lane.running if len(s.tokens) - s.computed == 1], plan.used()
        if plan.decodes_within(decoding, share) < len(decoding):
            decoding.sort(key=lambda sequence: sequence.turn)
            del decoding[plan.decodes_within(decoding, share) :]
        self.cache.take_decodes(plan, decoding)
        if decoding:
            self.lanes.charge_decodes(lane, plan.used() - before)

    def _share(self, plan: Plan, background: bool, blocked: list[Lane]) -> None:
        """Gives out what is left of the step. Lanes that want more than they can get join `blocked`."""

        def urgency(sequence: Sequence) -> float:
            return inf if sequence.gap > 1 else 0 if background else sequence.turn

        left_out = len(plan.decodes) < len(self.running)
        started = {
            lane: deque(
                sorted([s for s in lane.running if s.turn != plan.number], key=urgency) if left_out else ()
            )
            for lane in self.lanes.of_kind(background)
        }
        least = int(not background or not plan.chunks)  # Decodes alone never bring prompts to a halt.
        while started and plan.budget > 0:
            lane, before = min(started, key=lambda lane: lane.served), plan.used()
            if started[lane]:
                sequence = started[lane].popleft()
                if not (count := max(plan.room(sequence.computed, sequence.gap), least)):
                    return blocked.append(lane)
                self.cache.take(plan, sequence, count)
            elif not (lane.waiting and all(self._may_pass(lane, other) for other in blocked)):
                del started[lane]
                continue
            elif not max(plan.room(0, 1), least):
                return blocked.append(lane)
            elif not self._admit(plan, lane):
                blocked.append(lane)
                del started[lane]
                continue
            self.lanes.charge(lane, plan.used() - before)
            least = 0
        return None

    def _may_pass(self, lane: Lane, blocked: Lane) -> bool:
        """Whether the lane's head may start before that of a lane which is more urgent."""
        if lane.tenant == blocked.tenant:
            return False
        if blocked.waiting and self._is_at_limit(blocked):
            return True
        if lane.background != blocked.background:
            return False
        # One that has nothing would wait for ever, unless the others shrink to their shares.
        within = (lane.wants(size) <= self.lanes.share(lane, pool) for pool, size, _ in self._memories())
        return bool(blocked.running) or all(within)

    def _draft(self, plan: Plan) -> None:
        """Fills a step of decodes alone with drafts. The longest rest on the best matches, and go first."""
        if plan.copies or not all(count == 1 == s.gap and s.generated for s, count in plan.chunks):
            return
        drafts = {i: propose(s, self.speculation.each) for i, (s, _) in enumerate(plan.chunks)}
        for i in sorted(drafts, key=lambda i: -len(drafts[i])):
            sequence = plan.chunks[i][0]
            wanted = min(len(drafts[i]), self.speculation.step_tokens - plan.tokens)
            count = self.cache.room_for_drafts(sequence, plan.room(len(sequence.tokens), wanted))
            plan.add_draft(i, drafts[i][:count])

    def _vacate(self, sequence: Sequence, wanted_tokens: int) -> None:
        del self.running[sequence], self.lanes.of(sequence).running[sequence]
        self.lanes.of(sequence).tokens -= len(sequence.tokens)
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
        self._move(sequence := lane.head)
        self.lanes.of(sequence).promoted = sequence

    def _demote(self, lane: Lane) -> None:
        """A promoted sequence never stands before its own tenant's interactive requests."""
        if (sequence := lane.promoted) and len(lane.waiting) + len(lane.running) > 1:
            if sequence in lane.running:
                self._preempt(sequence)
            if sequence in lane.waiting:
                self._move(sequence)
            lane.promoted = None

    def _move(self, sequence: Sequence) -> None:
        """A waiting sequence goes to the head of its tenant's other lane."""
        self.remove(sequence)
        sequence.request = replace(sequence.request, background=not sequence.request.background)
        self.add(sequence)
        self.lanes.of(sequence).waiting.move_to_end(sequence, last=False)

    def _make_room(self, lane: Lane) -> None:
        """Preempts for the lane's head: background work, then tenants who have more than their share."""
        while sequence := self._in_the_way(lane):
            self._preempt(sequence)
            if (other := self.lanes.of(sequence)).background == lane.background:
                other.served = max(other.served, nextafter(lane.served, inf))

    def _in_the_way(self, lane: Lane) -> Sequence | None:
        if self._is_at_limit(lane):
            return self.lanes.own_background(lane)
        if len(self.running) >= self.max_running:
            return self.lanes.yielding_to(lane, lambda _: 1)
        for pool, size, free in self._memories():
            if size(lane.head) > free:
                return self.lanes.yielding_to(lane, size, self.lanes.share(lane, pool))
        return None

    def _memories(self) -> Iterator[tuple[Pool, Size, int]]:
        """Each kind, with what a sequence holds or needs of it, and what is free for one to start."""
        free = self.cache.free_pages(not self.running) - 1  # It may need one more, to copy from.
        yield self.pool, lambda s: len(s.pages) or self._pages_to_start(s), free
        if window_pages := self.cache.windows:
            yield (
                window_pages.pool,
                lambda s: len(s.window_pages) or self._window_pages_to_start(s),
                window_pages.pool.available,
            )

    def _is_at_limit(self, lane: Lane) -> bool:
        """Whether its head would take the tenant past its half of the memory."""
        if not self.cache.capacity.multi_tenant:
            return False
        window_pages = self.cache.windows
        if (
            window_pages
            and window_pages.pool.used_by(lane.tenant) + self._window_pages_to_start(lane.head)
            > window_pages.pool.limit
        ):
            return True
        return self._pages_to_start(lane.head) > self.cache.pages_left_to(lane.tenant)

    def _is_crowded(self, lane: Lane) -> bool:
        """Whether one more sequence would leave too little time to decode, both for all and in its share."""
        if lane.background or not lane.running or not self.target:
            return False
        lanes, more = self.lanes.of_kind(False), len(lane.head.tokens)
        sequences, tokens = sum(len(each.running) for each in lanes), sum(each.tokens for each in lanes)
        return not (
            self.target.holds_decodes(sequences + 1, tokens + more, 1)
            or self.target.holds_decodes(len(lane.running) + 1, lane.tokens + more, 1 / len(lanes))
        )

    def _pages_to_start(self, sequence: Sequence) -> int:
        reserved = min(max(sequence.request.max_tokens - sequence.generated - 1, 0), RESERVED_TOKENS)
        return min(pages_for(len(sequence.tokens) + reserved), self.pool.limit)

    def _window_pages_to_start(self, sequence: Sequence) -> int:
        """At most: a window from the cache, and one of its own."""
        assert self.cache.windows
        most = min(2 * window_pages_for(self.cache.capacity.window), self.cache.windows.pool.limit)
        return min(self._pages_to_start(sequence) + 1, most)

    def _admit(self, plan: Plan, lane: Lane) -> bool:
        """Starts the lane's first waiting sequence if there are pages for all its tokens."""
        sequence = lane.head
        request, known = sequence.request, len(sequence.tokens)
        if len(self.running) >= self.max_running or self._is_crowded(lane):
            return False
        if sequence.whole and plan.chunks and known > plan.budget:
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
        sequence.started, lane.tokens = plan.number, lane.tokens + known
        room = known if sequence.whole else max(plan.room(sequence.computed, sequence.gap), 1)
        self.cache.take(plan, sequence, min(room, sequence.gap))
        return True
