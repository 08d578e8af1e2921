"""Releasing tokens on a schedule that follows only from what the caller already knows."""

import math
from typing import NamedTuple

LEAST_BUCKET = 32
# For reading the request, and for a step that is under way when it arrives.
SPARE_SLOTS = 2


class Pace(NamedTuple):
    interval: float
    """Seconds from one slot to the next."""
    prompt_tokens: int
    """How many prompt tokens earn one slot's wait for the first token."""

    def first_slot(self, prompt_tokens: int) -> int:
        bucket = max(LEAST_BUCKET, 1 << (prompt_tokens - 1).bit_length())
        return SPARE_SLOTS + math.ceil(bucket / self.prompt_tokens)


class Schedule:
    """When each of one request's tokens may be sent."""

    def __init__(self, pace: Pace, start: float, prompt_tokens: int) -> None:
        self._interval, self._start = pace.interval, start
        self._slot = pace.first_slot(prompt_tokens)
        self.overruns = 0

    def release(self, ready: float) -> float:
        """When the next token goes out, given when it was computed. A late one waits for the next slot."""
        slot = max(self._slot, math.ceil((ready - self._start) / self._interval))
        self.overruns += slot > self._slot
        self._slot = slot + 1
        return self._start + slot * self._interval
