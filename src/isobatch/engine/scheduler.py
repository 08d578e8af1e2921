"""Stall-free scheduling under a token budget, after Sarathi-Serve (Agrawal et al., OSDI 2024).

Each step gives every decoding sequence its token, then continues unfinished prompts, then admits new ones.
A prompt enters the prefix tree as soon as it is scheduled, so sequences of one step can share it too.
"""

from collections import deque

from isobatch.engine.pages import PagePool
from isobatch.engine.plan import Plan
from isobatch.engine.prefix_tree import Match, shared_length
from isobatch.engine.sequence import Sequence
from isobatch.step import PAGE_TOKENS, pages_for

# Admission leaves this share of the pool for running sequences to grow into.
WATERMARK = 0.01
# A sequence is admitted with room for this much of its answer, so that short answers are never preempted.
RESERVED_TOKENS = 32
# Enough waiting tokens to fill a step even when nearly all are cached.
QUEUED_TOKENS = 1 << 18


class Scheduler:
    """Every sequence that it holds must fit the pool alone. Then each step makes progress."""

    def __init__(self, pages: int, step_tokens: int, max_running: int) -> None:
        self.pool = PagePool(pages)
        self.step_tokens = step_tokens
        self.max_running = min(max_running, step_tokens)  # More could not all decode in every step.
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # An ordered set, oldest first.
        self.preemptions = 0
        self._queued = 0
        self._latest: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._queued += len(sequence.tokens)

    def wants_more(self) -> bool:
        """Whether the next step might run out of waiting sequences. Cache hits can make each very cheap."""
        return len(self.waiting) < self.max_running and self._queued < QUEUED_TOKENS

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. What it computed stays in the cache until the pages are needed."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            self._queued -= len(sequence.tokens)
            return
        wanted = len(sequence.tokens)
        if sequence.request.planned and self._latest:
            # In a planned order, whatever a later request shares with this one, the latest shares too.
            wanted = shared_length(sequence.request.prompt, self._latest.request.prompt)
        self._vacate(sequence, pages_for(wanted))

    def schedule(self) -> Plan:
        """The plan must be run, and passed to `update`, before any other call."""
        plan = Plan(self.step_tokens)
        for sequence in list(self.running):
            if plan.budget and sequence.gap == 1 and sequence in self.running and self._grow(sequence):
                self._take(plan, sequence)
        for sequence in self.running:
            if plan.budget and sequence.gap > 1:
                self._take(plan, sequence)
        while plan.budget > 0 and self.waiting and len(self.running) < self.max_running and self._admit(plan):
            pass
        return plan

    def update(self, plan: Plan) -> None:
        for sequence, count in plan.chunks:
            sequence.computed += count
        self.pool.release([source for source, _, _ in plan.copies])

    def check(self) -> None:
        self.pool.check(page for sequence in self.running for page in sequence.pages)

    def _vacate(self, sequence: Sequence, wanted_pages: int) -> None:
        del self.running[sequence]
        self._publish(sequence, sequence.computed)
        self.pool.release(sequence.pages[wanted_pages:], spent=True)
        self.pool.release(sequence.pages[:wanted_pages])
        sequence.pages, sequence.computed = [], 0

    def _take(self, plan: Plan, sequence: Sequence) -> None:
        count = min(sequence.gap, plan.budget) if sequence.request.causal else sequence.gap
        plan.add(sequence, count)
        if sequence.computed < len(sequence.request.prompt):
            self._publish(sequence, sequence.computed + count)

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        if sequence.request.causal:
            self.pool.prefixes.insert(sequence.request.tenant, sequence.tokens[:tokens], sequence.pages)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for a decode's token by preempting the youngest, which may be the sequence itself."""
        if len(sequence.pages) >= pages_for(len(sequence.tokens)):
            return True
        while not self.pool.available:
            victim = next(reversed(self.running))
            self._vacate(victim, len(victim.pages))
            self.waiting.appendleft(victim)
            self._queued += len(victim.tokens)
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.pages.append(self.pool.allocate())
        return True

    def _admit(self, plan: Plan) -> bool:
        """Starts the first waiting sequence if there are pages for all its tokens. Nobody overtakes it."""
        sequence = self.waiting[0]
        request, known = sequence.request, len(sequence.tokens)
        if not request.causal and plan.chunks and known > plan.budget:
            return False  # It cannot be cut, so it waits to go first in a step.
        twin = request.causal and plan.ends_with(sequence)
        reusable = (known if twin else sequence.first_output) if request.causal else 0
        match = self.pool.prefixes.match(request.tenant, sequence.tokens[:reusable])
        whole = match.tokens // PAGE_TOKENS
        reserved = min(max(request.max_tokens - sequence.generated - 1, 0), RESERVED_TOKENS)
        fresh = min(pages_for(known + reserved), self.pool.total) - whole
        room = self.pool.available - (int(self.pool.total * WATERMARK) if self.running else 0)
        if fresh + self.pool.count_unused(match.pages) > room:
            if self.running:
                return False
            # It fills the pool by itself, and has no page to spare for the source of a copy.
            match = Match(match.pages[:whole], whole * PAGE_TOKENS)
        self.pool.hold(match.pages)
        sequence.pages = match.pages[:whole] + [self.pool.allocate() for _ in range(fresh)]
        if part := match.tokens % PAGE_TOKENS:
            plan.copies.append((match.pages[whole], sequence.pages[whole], part))
        sequence.computed = match.tokens
        plan.cached += match.tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens, self._latest = match.tokens, sequence
        self.running[self.waiting.popleft()] = None
        self._queued -= known
        self._take(plan, sequence)
        return True
