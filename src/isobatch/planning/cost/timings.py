"""Timing steps of chosen shapes. A sequence's past is only booked in the cache, so long ones cost nothing."""

import time
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from isobatch.engine.plan import Plan
from isobatch.engine.simulation import synthetic_plan
from isobatch.loading.sizing import best_step_tokens
from isobatch.protocol.service import Service
from isobatch.step import PAGE_TOKENS, pages_for

# No step that is timed should take much longer. Above that size the cost is a straight line.
LONGEST_SECONDS = 0.6
LONGEST_PAST = 2048
# The pasts of one step together. They outgrow the CPU's caches, and take little of the memory.
PAST_TOKENS = 1 << 14


class Timing(NamedTuple):
    tokens: int
    keys: int
    outputs: int
    seconds: float


class Timer:
    def __init__(self, service: Service) -> None:
        self._engine, self._offload = engine, _ = service.engine, service.loaded.offload
        self._rng, self._causal = np.random.default_rng(0), engine.model.causal
        # A job is taken to use the adapters that it loads, in turn.
        self._adapters = cycle([i for i, each in enumerate(service.loaded.adapters) if each] or [0])
        capacity = engine.config.capacity
        pages = min(capacity.pages, pages_for(PAST_TOKENS), capacity.window_pages or capacity.pages)
        self._capacity = capacity._replace(pages=pages, window_pages=min(capacity.window_pages, pages))
        self._context = max(min(engine.model.context, pages * PAGE_TOKENS), 1)
        engine.clear()  # What it had cached is about to be overwritten.
        self._fill()
        self.largest, most = 4, max(min(best_step_tokens(engine.model), pages * PAGE_TOKENS // 2), 4)
        while (
            self.largest < most
            and min(self.prefill(self.largest).seconds for _ in "12") < LONGEST_SECONDS / 2
        ):
            self.largest = min(2 * self.largest, most)

    def batch(self, count: int) -> list[Timing]:
        """Steps of random shapes, one from each band of sizes, so that all batches take about as long."""
        shares = (self._rng.permutation(count) + self._rng.random(count)) / count
        return [self._mixed(round(self.largest**share)) for share in shares]

    def prefill(self, tokens: int) -> Timing:
        return self._time(self._plan(self._cut(tokens, self._context, 0)))

    def _mixed(self, tokens: int) -> Timing:
        """Decodes, prompts or both, on pasts of about one length."""
        rng = self._rng
        decodes = round(tokens * rng.choice([0, rng.random() ** 2, 1])) * self._causal
        room = self._capacity.pages * PAGE_TOKENS // (decodes + 2) - PAGE_TOKENS
        past = int(max(min(LONGEST_PAST, self._context // 2, room), 0) * rng.random() ** 2) * self._causal
        piece = max(min(int(8 * 64 ** rng.random()), self._context - past), 1)
        chunks = self._cut(tokens - decodes, piece, past) + [(past, 1)] * decodes
        # Without steps that have no output, the head's cost could not be told from the step's own.
        return self._time(self._plan(chunks), outputs=bool(decodes or rng.random() < 0.4))

    @staticmethod
    def _cut(tokens: int, piece: int, past: int) -> list[tuple[int, int]]:
        return [(past, min(piece, tokens - first)) for first in range(0, tokens, piece)]

    def _plan(self, chunks: list[tuple[int, int]]) -> Plan:
        """Each chunk is a past and a count of new tokens."""
        vocab, drawn = self._engine.model.vocab, []
        for past, count in chunks[: self._capacity.slots * 4 // 5 or None]:
            # Low ids are the common words, so experts are chosen about as unevenly as for text.
            least = min(256, vocab // 2)
            tokens = least - 1 + (vocab - least) ** self._rng.random(past + count)
            drawn.append((tokens.astype(int).tolist(), past, next(self._adapters)))
        return synthetic_plan(self._capacity, drawn, self._causal)

    def _time(self, plan: Plan, outputs: bool = True) -> Timing:
        """Waiting for the disk is left out, since `OffloadedCost` adds it."""
        step, places = plan.step(), plan.outputs()
        if not outputs:
            step, places = replace(step, outputs=step.outputs[:0]), []
        waited, start = self._waited(), time.perf_counter()
        self._engine.launch(step, places)()
        seconds = time.perf_counter() - start - (self._waited() - waited)
        return Timing(plan.tokens, plan.keys, len(places) * self._causal, seconds)

    def _waited(self) -> float:
        return self._offload.stream.waited_seconds if self._offload else 0.0

    def _fill(self) -> None:
        """Copies one page over the rest. Memory that was never written is all one page, and too quick."""
        plan = self._plan([(0, min(PAGE_TOKENS, self._context))])
        if self._causal:
            pages, window_pages = (
                np.array([(0, i, PAGE_TOKENS) for i in range(1, count)], np.int32).reshape(-1, 3)
                for count in self._capacity[:2]
            )
            late = (plan.tokens,) * len(pages)
            step = replace(plan.step(), copies=pages, copy_rows=late)
            step = replace(step, window_copies=window_pages, window_copy_rows=late[: len(window_pages)])
            self._engine.launch(step, plan.outputs())()
