"""The inter-token latency target, and how much work a step can hold within it."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable

# Fetching a key from memory takes about as long as this many tokens take to attend to it.
FETCH_TOKENS = 6
# Decodes may fill this much of a step. The rest is kept for prompts, and for their own growth.
DECODE_SHARE = 0.85
# However slow the machine is, a step has room for this many tokens.
LEAST_TOKENS = 4
# A step that nobody waits for may cost this many times what its tokens would without attention.
LONG_STEP = 2
# Another tenant may arrive during one, so among tenants it is also held to this many times the target.
LONG_STEP_GAPS = 5
REMEMBERED_STEPS = 100
HEADROOM = 0.97
# What the slowest steps take beside their estimate, until some have been seen.
USUAL_ERROR = 1.1


def keys_of(position: int, count: int) -> int:
    """What attention costs a chunk of `count` tokens that starts at `position`."""
    return position * (count + FETCH_TOKENS) + count * count // 2


def largest(most: int, too_much: Callable[[int], bool]) -> int:
    return bisect_left(range(1, most + 1), True, key=too_much)


class LatencyTarget:
    def __init__(self, seconds: float, cost: Callable[[float, float, float], float]) -> None:
        """`cost` is a `StepCost.seconds`."""
        self.seconds = seconds
        self.planned = 0.0
        """The estimate for the latest step, if the target bound it."""
        self.latest = 0.0
        """The same, whether or not it did."""
        self._long_error = 1.0
        self.cost = cost
        self._errors: deque[float] = deque([USUAL_ERROR] * 2, REMEMBERED_STEPS)
        self._allow()

    @property
    def reachable(self) -> bool:
        return self.allowed * self._error <= self.seconds

    def observe(self, seconds: float) -> None:
        """Takes the time that the latest step really took. Only full steps say what a full step costs."""
        if self.planned > 0.7 * self.allowed:
            self._errors.append(seconds / self.planned)
            self._allow()
        # It also fades, since a limit that one stall has shrunk would leave no long step to correct it.
        self._long_error = 1 + (self._long_error - 1) * 0.9
        if self.latest > self.allowed:
            self._long_error = max(seconds / self.latest, 1)
        self.planned = self.latest = 0.0

    def long_step(self, step_tokens: int, multi_tenant: bool) -> float:
        seconds = LONG_STEP * self.cost(step_tokens, 0, step_tokens)
        seconds = min(seconds, LONG_STEP_GAPS * self.seconds) if multi_tenant else seconds
        return max(seconds / self._long_error, self.allowed)

    def room(
        self, tokens: int, keys: int, outputs: int, position: int, most: int, seconds: float | None = None
    ) -> int:
        """The longest chunk at `position`, of up to `most` tokens, that such a step can still take."""
        limit = self.allowed if seconds is None else seconds
        return largest(
            most, lambda n: self.cost(tokens + n, keys + keys_of(position, n), outputs + 1) > limit
        )

    def part_of(self, seconds: float, share: float) -> float:
        """The limit for work that may take `share` of such a step, beside what any step costs."""
        fixed = self.cost(0, 0, 0)
        return fixed + share * (seconds - fixed)

    def holds_decodes(self, sequences: int, tokens: int, share: float) -> bool:
        """Whether sequences of so many tokens in all can decode within `share` of a step."""
        limit = self.part_of(self.allowed, DECODE_SHARE * share)
        return self.cost(sequences, keys_of(tokens, 1), sequences) <= limit

    def _allow(self) -> None:
        # The second worst, so that the tail meets the target and one stall does not shrink a hundred steps.
        self._error = sorted(self._errors)[-2]
        self.allowed = max(HEADROOM * self.seconds / self._error, self.cost(LEAST_TOKENS, 0, LEAST_TOKENS))
