"""A target for the time between tokens, and how much work a step can hold within it."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable

# Fetching a key from memory takes about as long as this many tokens take to attend to it.
FETCH_TOKENS = 6
# Decodes may fill this much of a step. The rest is kept for prompts, and for their own growth.
DECODE_SHARE = 0.85
# However slow the machine is, a step has room for this many tokens.
LEAST_TOKENS = 4
REMEMBERED_STEPS = 100
HEADROOM = 0.97
# What the slowest steps take beside their estimate, until some have been seen.
USUAL_ERROR = 1.1


def keys_of(position: int, count: int) -> int:
    """What attention costs a chunk of `count` tokens that starts at `position`."""
    return position * (count + FETCH_TOKENS) + count * count // 2


class Target:
    def __init__(self, seconds: float, cost: Callable[[float, float, float], float]) -> None:
        """`cost` is a `StepCost.seconds`."""
        self.seconds = seconds
        self.planned = 0.0
        """The estimate for the latest step, if the target bound it."""
        self._cost = cost
        self._errors: deque[float] = deque([USUAL_ERROR] * 2, REMEMBERED_STEPS)
        self._allow()

    @property
    def reachable(self) -> bool:
        return self._allowed * self._error <= self.seconds

    def observe(self, seconds: float) -> None:
        """Takes the time that the latest step really took. Only full steps say what a full step costs."""
        if self.planned > 0.7 * self._allowed:
            self._errors.append(seconds / self.planned)
            self._allow()
        self.planned = 0.0

    def estimate(self, tokens: int, keys: int, outputs: int) -> None:
        self.planned = self._cost(tokens, keys, outputs)

    def room(self, tokens: int, keys: int, outputs: int, position: int, most: int) -> int:
        """The longest chunk at `position`, of up to `most` tokens, that such a step can still take."""
        return self._largest(
            most, lambda n: self._cost(tokens + n, keys + keys_of(position, n), outputs + 1) > self._allowed
        )

    def most_decodes(self, length: int, most: int) -> int:
        each, fixed = keys_of(length, 1), self._cost(0, 0, 0)
        limit = fixed + DECODE_SHARE * (self._allowed - fixed)
        return max(1, self._largest(most, lambda n: self._cost(n, n * each, n) > limit))

    def _allow(self) -> None:
        # The second worst, so that the tail meets the target and one stall does not shrink a hundred steps.
        self._error = sorted(self._errors)[-2]
        self._allowed = max(HEADROOM * self.seconds / self._error, self._cost(LEAST_TOKENS, 0, LEAST_TOKENS))

    @staticmethod
    def _largest(most: int, too_much: Callable[[int], bool]) -> int:
        return bisect_left(range(1, most + 1), True, key=too_much)
