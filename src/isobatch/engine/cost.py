"""How long a step takes. Estimates steer expectations and schedules, never results."""

from dataclasses import dataclass
from typing import Protocol

from isobatch.engine.sizing import footprint
from isobatch.models.registry import Model

# Guesses that suit the CPUs of the last ten years to within a small factor.
SHARE_OF_PEAK = 0.7
BYTES_PER_SECOND = 30e9


class StepCost(Protocol):
    def seconds(self, tokens: float, keys: float, outputs: float) -> float:
        """For a step of `tokens` that attend to `keys` keys between them, with logits for `outputs`."""


@dataclass(frozen=True)
class LinearCost:
    per_step: float
    per_token: float
    per_key: float
    per_output: float

    def seconds(self, tokens: float, keys: float, outputs: float) -> float:
        return self.per_step + tokens * self.per_token + keys * self.per_key + outputs * self.per_output


@dataclass(frozen=True)
class OffloadedCost:
    """Reading experts from disk overlaps the arithmetic, so the slower of the two decides."""

    compute: StepCost
    read_all: float
    chance: float
    """That a token takes any one expert."""

    def seconds(self, tokens: float, keys: float, outputs: float) -> float:
        reading: float = self.read_all * (1 - (1 - self.chance) ** tokens)
        return max(self.compute.seconds(tokens, keys, outputs), reading)


def operations(model: Model) -> LinearCost:
    """The arithmetic of a step, as its cost on a machine of one operation a second."""
    parts = model.works
    return LinearCost(
        0, 2 * sum(p.weights for p in parts), 2 * sum(p.per_key for p in parts), 2 * model.width * model.vocab
    )


def rough_cost(model: Model, peak_rate: float) -> LinearCost:
    """The default: one token's weights fetched for each step, and arithmetic at a fixed share of the peak."""
    work, rate = operations(model), peak_rate * SHARE_OF_PEAK
    fetch = (work.per_token + work.per_output) / BYTES_PER_SECOND
    return LinearCost(
        fetch, work.per_token / rate, work.per_key / rate, work.per_output / rate + state_seconds(model)
    )


def state_seconds(model: Model) -> float:
    """To read and write one sequence's recurrent state. Most sequences of a step have one output."""
    return 2 * footprint(model).slot_bytes / BYTES_PER_SECOND
