"""What the runner sees of a layer."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from isobatch.kernels.interface import Array, Batch
from isobatch.step import Step


@dataclass(frozen=True)
class Context:
    """One step, as every layer is given it."""

    step: Step
    batch: Batch
    shared: dict[object, Array] = field(default_factory=dict)
    """What several layers need and the first computes, keyed by the object that computes it."""


class State(Protocol):
    """What a layer remembers of each sequence. The runner owns the memory and never looks inside it."""

    @property
    def page_bytes(self) -> int:
        """Memory taken for each page in the pool."""

    def allocate(self, pages: int) -> Any: ...


class Work(NamedTuple):
    """What one token costs in a layer."""

    weights: int
    """Weights that it is multiplied by."""
    stored: int
    """Weights that it might have been multiplied by."""
    per_key: int = 0
    """Multiplications for each token that it attends to."""
    floats: int = 0
    """Intermediate numbers that exist at once."""
    experts: int = 0
    slots: int = 0
    """How many of the `experts` it is routed to, if the layer has a router."""


class Mixer(Protocol):
    """The part of a layer in which a sequence's tokens meet."""

    @property
    def state(self) -> State: ...
    @property
    def work(self) -> Work: ...
    def __call__(self, x: Array, context: Context, state: Any) -> Array: ...


class FeedForward(Protocol):
    """The part of a layer that treats each token alone."""

    @property
    def work(self) -> Work: ...
    def __call__(self, x: Array, chosen: list[Array]) -> Array:
        """A layer that has a router appends each row's experts to `chosen`."""
