"""How long a step takes. Estimates steer expectations and schedules, never results."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Literal, Protocol

import msgspec

from isobatch.models.model import Model

# Estimates that suit the CPUs of the last ten years to within a small factor.
SHARE_OF_PEAK = 0.7
BYTES_PER_SECOND = 30e9
CORE_BYTES_PER_SECOND = 12e9
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class StepCost(Protocol):
    def seconds(self, tokens: float, keys: float, outputs: float) -> float:
        """For a step of `tokens` with logits for `outputs`. `keys` is the sum of `keys_of` its chunks."""


@dataclass(frozen=True)
class LinearCost:
    per_step: float
    per_token: float
    per_key: float
    per_output: float

    def seconds(self, tokens: float, keys: float, outputs: float) -> float:
        return self.per_step + tokens * self.per_token + keys * self.per_key + outputs * self.per_output


class FittedCost(msgspec.Struct, frozen=True):
    """What `isobatch plan` measured. It is curved in the tokens, as an MoE's steps reach more experts."""

    knots: list[Annotated[int, msgspec.Meta(ge=1, le=2**31)]]
    times: list[Seconds]
    """For so many tokens. Between and beyond them the cost follows straight lines."""
    per_key: Seconds
    head: Seconds
    """For having any output."""
    per_output: Seconds
    isobatch_cost: Literal[1] = 1

    def __post_init__(self) -> None:
        rising = all(a < b for a, b in pairwise(self.knots)) and self.times == sorted(self.times)
        if not (rising and len(self.knots) == len(self.times) > 1 and self.times[0]):
            raise ValueError("the knots and their times must rise")

    def seconds(self, tokens: float, keys: float, outputs: float) -> float:
        fixed, per_token = self.line(tokens)
        rest = keys * self.per_key + min(outputs, 1) * self.head + outputs * self.per_output
        return fixed + max(tokens, 1) * per_token + rest

    def line(self, tokens: float) -> tuple[float, float]:
        """The intercept and the slope near so many tokens."""
        knots, times = self.knots, self.times
        i = bisect_left(knots, tokens, 1, len(knots) - 1)
        slope = (times[i] - times[i - 1]) / (knots[i] - knots[i - 1])
        return times[i] - slope * knots[i], slope


@dataclass(frozen=True)
class OffloadedCost:
    """Reading experts from disk overlaps the arithmetic, so the slower of the two decides."""

    compute: StepCost
    read_all: float
    chance: float
    """That a token takes any one expert."""

    def seconds(self, tokens: float, keys: float, outputs: float) -> float:
        sampled: float = self.read_all * (1 - (1 - self.chance) ** tokens)
        return max(self.compute.seconds(tokens, keys, outputs), sampled)


def is_fitted(cost: StepCost) -> bool:
    return isinstance(cost.compute if isinstance(cost, OffloadedCost) else cost, FittedCost)


def with_compute(cost: StepCost, compute: StepCost) -> StepCost:
    return replace(cost, compute=compute) if isinstance(cost, OffloadedCost) else compute


def operations(model: Model) -> LinearCost:
    """The arithmetic of a step, as its cost on a machine of one operation a second."""
    parts = model.works
    return LinearCost(
        0, 2 * sum(p.weights for p in parts), 2 * sum(p.per_key for p in parts), 2 * model.width * model.vocab
    )


def rough_cost(model: Model, peak_rate: float, bytes_per_second: float = BYTES_PER_SECOND) -> LinearCost:
    """The default: one token's weights fetched for each step, and arithmetic at a fixed share of the peak."""
    work, rate = operations(model), peak_rate * SHARE_OF_PEAK
    fetch = (work.per_token + work.per_output) / bytes_per_second
    state = state_seconds(model) * BYTES_PER_SECOND / bytes_per_second
    return LinearCost(fetch, work.per_token / rate, work.per_key / rate, work.per_output / rate + state)


def tokens_in_fetch(model: Model, weight_bytes: int, core_rate: float) -> int:
    """How many tokens' arithmetic takes as long as reading all the weights. A shorter step waits for them."""
    token_seconds = operations(model).seconds(1, 0, 1) / (core_rate * SHARE_OF_PEAK)
    return round(weight_bytes / CORE_BYTES_PER_SECOND / token_seconds)


def state_seconds(model: Model) -> float:
    """To read and write one sequence's recurrent state. Most sequences of a step have one output."""
    return 2 * model.footprint.slot_bytes / BYTES_PER_SECOND
