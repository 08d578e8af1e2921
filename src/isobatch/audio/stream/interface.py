"""What streaming needs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn


class Flow(Protocol):
    def __call__(self, x: Tensor, t: Tensor, conditions: Sequence[Any]) -> Tensor:
        """The velocity, noise minus data, at x = t * noise + (1 - t) * data.

        `x` is [rows, width, frames]. Each row has its own time and condition, and must not affect another.
        """
        ...


class Codec(Protocol):
    rate: int
    channels: int
    hop: int
    """The samples in a frame."""
    width: int

    def encode(self, sound: Tensor) -> Tensor:
        """From [channels, frames * hop] to a latent."""
        ...

    def decode(self, latent: Tensor) -> Tensor:
        """To [channels, frames * hop]. Shifting the latent must only shift the sound."""
        ...


class Prompts(Protocol):
    choices: list[str] | None
    """None if any text will do."""

    def condition(self, prompt: str, frames: int) -> Any:
        """The empty prompt asks for nothing in particular."""
        ...


@dataclass(frozen=True)
class Model:
    flow: Flow
    codec: Codec
    prompts: Prompts
    branches: Sequence[nn.Module]
    """The last linear layer of each of the flow's feed-forward branches, which `bend` scales."""
