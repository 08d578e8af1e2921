"""Estimating a running job's throughput and time left."""

import time
from dataclasses import replace

from isobatch.engine.engine import Engine
from isobatch.engine.latency_target import FETCH_TOKENS
from isobatch.jobs.journal.ledger import Ledger
from isobatch.jobs.progress import Status

# Assumed of an answer until some have ended.
ASSUMED_ANSWER_TOKENS = 128


class Forecast:
    """Prices the work left with the engine's step cost, scaled by how that has compared with the clock."""

    def __init__(self, engine: Engine, ledger: Ledger) -> None:
        self._engine = engine
        self._ledger = ledger
        self._started = time.monotonic()
        self.before = replace(engine.counters)

    def status(self, rows_in_engine: int) -> Status:
        now, tally, counters = time.monotonic(), self._ledger.tally, self._engine.counters
        elapsed = max(now - self._started, 1e-3)
        modelled = counters.modelled_seconds - self.before.modelled_seconds
        pace = elapsed / modelled if modelled else 1
        held = self._held_seconds()
        finished = tally.rows - self._ledger.resumed
        unread = max(self._ledger.expected_rows - tally.rows - rows_in_engine, 0)
        each = (modelled + held) / max(finished + rows_in_engine, 1)
        rate = (counters.tokens - self.before.tokens) / elapsed
        ends_at = now + (held + unread * each) * pace
        return Status(tally.rows, self._ledger.expected_rows, tally.failed, rate, finished / elapsed, ends_at)

    def _held_seconds(self) -> float:
        """The modelled time that the sequences in the engine still need."""
        counters, tally = self._engine.counters, self._ledger.tally
        computed = counters.prompt_tokens - self.before.prompt_tokens
        cached = counters.cached_tokens - self.before.cached_tokens
        missed = (computed + 1) / (computed + cached + 1)
        usual = max(
            tally.completion_tokens / tally.succeeded if tally.succeeded else 0, ASSUMED_ANSWER_TOKENS
        )
        tokens = keys = outputs = longest = 0.0
        for sequence in self._engine.sequences:
            share, done = 1.0 if sequence.pages else missed, sequence.generated
            answer = min(sequence.request.max_tokens, max(usual, 1.25 * done)) - done
            work = (sequence.gap - 1) * share + answer
            tokens += work
            keys += work * (len(sequence.tokens) + answer / 2 - sequence.gap * share / 2)
            keys += FETCH_TOKENS * answer * (len(sequence.tokens) + answer / 2)
            outputs += answer
            longest = max(longest, answer)
        steps = max(tokens / self._engine.config.step_tokens, longest, 1)
        return steps * self._engine.config.cost.seconds(tokens / steps, keys / steps, outputs / steps)


class RowRate:
    """For engines elsewhere, of which only the finished rows are seen."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._started, self._before = ledger, time.monotonic(), replace(ledger.tally)

    def status(self) -> Status:
        now = time.monotonic()
        tally = self._ledger.tally
        before = self._before
        rows = self._ledger.expected_rows
        if tally.rows == before.rows:
            return Status(tally.rows, rows, tally.failed)
        tokens = (
            tally.prompt_tokens + tally.completion_tokens - before.prompt_tokens - before.completion_tokens
        )
        elapsed = max(now - self._started, 1e-3)
        rate = (tally.rows - before.rows) / elapsed
        return Status(
            tally.rows, rows, tally.failed, tokens / elapsed, rate, now + (rows - tally.rows) / rate
        )
