"""Holding each tenant to their limits on rate, tokens and queue. It is for the event loop's thread alone."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from isobatch.errors import LimitError, plural
from isobatch.server.tenants.keyring import Limits
from isobatch.server.tenants.memory import Allowance, Claim

# Room in storage comes only when the tenant deletes files or a batch ends.
STORAGE_RETRY_SECONDS = 60
T = TypeVar("T")


def storage_error(limit: int) -> LimitError:
    message = f"This would pass your storage limit of {limit:,} bytes. Delete files, or send less."
    return LimitError(message, "storage_limit_exceeded", STORAGE_RETRY_SECONDS)


class Bucket:
    """A minute's allowance, which refills steadily. It counts what is spent, so the limit can change."""

    def __init__(self, unit: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._unit, self._clock = unit, clock
        self._spent, self._at = 0.0, clock()

    def check(self, amount: int, per_minute: int | None) -> None:
        if per_minute is None:
            return
        self.spend(0, per_minute)
        limit = f"your limit of {plural(per_minute, self._unit)} a minute"
        if amount > per_minute:
            message = f"This request alone has {plural(amount, self._unit)}, which is above {limit}."
            raise LimitError(message, "request_too_large", 60)
        if (short := self._spent + amount - per_minute) > 0:
            raise LimitError(f"You have reached {limit}.", "rate_limit_exceeded", 60 * short / per_minute)

    def spend(self, amount: int, per_minute: int | None) -> None:
        """It may go into debt."""
        now = self._clock()
        left = self._spent - (now - self._at) * per_minute / 60 if per_minute else 0
        self._spent, self._at = max(left, 0) + amount * bool(per_minute), now


class Gate:
    """One tenant's admission control."""

    def __init__(self) -> None:
        self.requests, self.tokens = Bucket("request"), Bucket("token")
        self.open = self.uploading = 0
        self.memory = Allowance()
        self.preparing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "tenant")

    async def run(self, work: Callable[[], T]) -> T:
        """Each tenant parses and tokenises on a thread of their own, so that none waits for another."""
        return await asyncio.wrap_future(self._thread.submit(work))

    @contextmanager
    def visit(self, limits: Limits) -> Iterator["Visit"]:
        if limits.queue is not None and self.open >= limits.queue:
            message = f"You have {plural(self.open, 'request')} open, which is your limit."
            raise LimitError(message, "queue_full", 1)
        self.requests.check(1, limits.requests_per_minute)
        self.requests.spend(1, limits.requests_per_minute)
        visit = Visit(self, Claim(self.memory))
        self.open += 1
        try:
            yield visit
        finally:
            self.open -= 1
            visit.memory.release()
            self.uploading -= visit.uploaded


@dataclass
class Visit:
    """One open request's share of its tenant's limits."""

    gate: Gate
    memory: Claim
    uploaded: int = 0

    def upload(self, size: int) -> None:
        self.uploaded += size
        self.gate.uploading += size
