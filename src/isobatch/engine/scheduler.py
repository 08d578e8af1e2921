"""Stall-free scheduling under a token budget, after Sarathi-Serve (Agrawal et al., OSDI 2024).

Each step gives every decoding sequence its token, then continues unfinished prompts, then admits new ones.
A prompt enters the prefix tree as soon as it is scheduled, so sequences of one step can share it too.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np

from isobatch.engine.pages import PagePool
from isobatch.engine.prefix_tree import Match
from isobatch.engine.sequence import Sequence
from isobatch.step import PAGE_TOKENS, Step, pages_for

# Admission leaves this share of the pool for running sequences to grow into.
WATERMARK = 0.01
# Enough waiting tokens to fill a step even when nearly all are cached.
QUEUED_TOKENS = 1 << 18


@dataclass
class Plan:
    budget: int
    cached: int = 0
    chunks: list[tuple[Sequence, int]] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)

    def outputs(self) -> list[tuple[Sequence, int]]:
        """The sequence and position of each row in `Step.outputs`."""
        return [(sequence, at) for sequence, count in self.chunks for at in _wanted(sequence, count)]

    def step(self) -> Step:
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for sequence, count in self.chunks:
            start = sequence.computed
            outputs.extend(len(tokens) + at - start for at in _wanted(sequence, count))
            tokens.extend(sequence.tokens[start : start + count])
            positions.extend(range(start, start + count))
        tables = [sequence.pages for sequence, _ in self.chunks]
        return Step(
            tokens=np.array(tokens, np.int32),
            positions=np.array(positions, np.int32),
            starts=np.array([0, *accumulate(count for _, count in self.chunks)], np.int32),
            pages=np.fromiter(chain.from_iterable(tables), np.int32),
            page_starts=np.array([0, *accumulate(map(len, tables))], np.int32),
            causal=np.ones(len(self.chunks), np.bool_),
            copies=np.array(self.copies, np.int32).reshape(-1, 3),
            outputs=np.array(outputs, np.int32),
        )


class Scheduler:
    """Every sequence that it holds must fit the pool alone. Then each step makes progress."""

    def __init__(self, pages: int, step_tokens: int, max_running: int) -> None:
        self.pool = PagePool(pages)
        self.step_tokens = step_tokens
        self.max_running = max_running
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # An ordered set, oldest first.
        self.preemptions = 0
        self._queued = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._queued += len(sequence.tokens)

    def wants_more(self) -> bool:
        """Whether the next step might run out of waiting sequences. Cache hits can make each very cheap."""
        return len(self.waiting) < min(self.max_running, self.step_tokens) and self._queued < QUEUED_TOKENS

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. What it computed stays in the cache until the pages are needed."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            self._queued -= len(sequence.tokens)
            return
        del self.running[sequence]
        self._publish(sequence, sequence.computed)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def schedule(self) -> Plan:
        """The plan must be run, and passed to `update`, before any other call."""
        plan = Plan(self.step_tokens)
        for sequence in list(self.running):
            if plan.budget and sequence.gap == 1 and sequence in self.running and self._grow(sequence):
                self._take(plan, sequence)
        for sequence in self.running:
            if plan.budget and sequence.gap > 1:
                self._take(plan, sequence)
        while plan.budget and self.waiting and len(self.running) < self.max_running and self._admit(plan):
            pass
        return plan

    def update(self, plan: Plan) -> None:
        for sequence, count in plan.chunks:
            sequence.computed += count
        self.pool.release([source for source, _, _ in plan.copies])

    def check(self) -> None:
        self.pool.check(page for sequence in self.running for page in sequence.pages)

    def _take(self, plan: Plan, sequence: Sequence) -> None:
        count = min(sequence.gap, plan.budget)
        plan.chunks.append((sequence, count))
        plan.budget -= count
        if sequence.computed < len(sequence.request.prompt):
            self._publish(sequence, sequence.computed + count)

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        self.pool.prefixes.insert(sequence.request.tenant, sequence.tokens[:tokens], sequence.pages)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for a decode's token by preempting the youngest, which may be the sequence itself."""
        if len(sequence.pages) == pages_for(len(sequence.tokens)):
            return True
        while not self.pool.available:
            victim = next(reversed(self.running))
            self.remove(victim)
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
        match = self.pool.prefixes.match(sequence.request.tenant, sequence.tokens[: sequence.first_output])
        whole = match.tokens // PAGE_TOKENS
        fresh = pages_for(len(sequence.tokens)) - whole
        room = self.pool.available - (int(self.pool.total * WATERMARK) if self.running else 0)
        if fresh + self.pool.count_idle(match.pages) > room:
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
            sequence.cached_tokens = match.tokens
        self.running[self.waiting.popleft()] = None
        self._queued -= len(sequence.tokens)
        self._take(plan, sequence)
        return True


def _wanted(sequence: Sequence, count: int) -> range:
    return range(max(sequence.computed, sequence.first_output), sequence.computed + count)
