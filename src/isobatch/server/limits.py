"""Holding each tenant to their limits on rate, tokens and queue. It is for the event loop's thread alone."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from isobatch.errors import RequestError, plural
from isobatch.server.tenants import Limits

# What one tenant's open requests may take of the server's memory, by `Ticket.weight` and their bodies.
HELD_BYTES = 256 << 20
# Room in storage comes only when the tenant deletes files or a batch ends.
STORAGE_RETRY_SECONDS = 60


class LimitError(RequestError):
    def __init__(self, message: str, code: str, seconds: float) -> None:
        super().__init__(message, code=code, status=429)
        self.retry_after = max(1, math.ceil(seconds))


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
    """One tenant's."""

    def __init__(self) -> None:
        self.requests, self.tokens = Bucket("request"), Bucket("token")
        self.open = self.held = self.uploading = 0
        self.preparing = asyncio.Lock()
        """One request at a time is parsed and tokenised, so that a flood cannot take all the threads."""

    @contextmanager
    def visit(self, limits: Limits) -> Iterator["Visit"]:
        if limits.queue is not None and self.open >= limits.queue:
            message = f"You have {plural(self.open, 'request')} open, which is your limit."
            raise LimitError(message, "queue_full", 1)
        self.requests.check(1, limits.requests_per_minute)
        self.requests.spend(1, limits.requests_per_minute)
        visit = Visit(self)
        self.open += 1
        try:
            yield visit
        finally:
            self.open -= 1
            self.held -= visit.held
            self.uploading -= visit.uploaded


@dataclass
class Visit:
    """What one open request has taken."""

    gate: Gate
    held: int = 0
    uploaded: int = 0

    def hold(self, size: int) -> None:
        if self.gate.held + size > HELD_BYTES and self.gate.held > self.held:
            raise LimitError("Your open requests are too large for another to join them.", "queue_full", 1)
        self.held += size
        self.gate.held += size

    def upload(self, size: int) -> None:
        self.uploaded += size
        self.gate.uploading += size
