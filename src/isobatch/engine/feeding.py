"""The loop that keeps an engine's steps full. Jobs, workers, ranks and `LLM` all run it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Protocol, TypeVar

# Items that end at once never fill a step, so a turn holds only so many of their results.
MOST_ENDED = 4096
Item = TypeVar("Item")
Result = TypeVar("Result", covariant=True)


class Stepper(Protocol[Result]):
    """An engine, or a front end over one."""

    @property
    def busy(self) -> bool: ...

    @property
    def wants_more(self) -> bool:
        """Whether more should be submitted now, so that the next step can be full."""

    def step(self) -> Iterable[Result]: ...


def turns(
    stepper: Stepper[Result],
    items: Iterable[Item | None],
    submit: Callable[[Item], Result | None],
    seconds: float = math.inf,
) -> Iterator[Iterable[Result]]:
    """Each turn submits items for up to `seconds`, and takes a step. Its results must be read to their end.

    `submit` gives the result of an item that ends at once. A None among the items means none for this turn.
    """
    waiting, more = iter(items), True
    while more or stepper.busy:
        ended, deadline = [], time.monotonic() + seconds
        for item in waiting if stepper.wants_more else [None]:
            if item is not None and (result := submit(item)) is not None:
                ended.append(result)
            if (
                item is None
                or not stepper.wants_more
                or len(ended) == MOST_ENDED
                or time.monotonic() > deadline
            ):
                break
        else:
            more = False
        yield chain(ended, stepper.step() if stepper.busy else ())


def drain(
    stepper: Stepper[Result], items: Iterable[Item], submit: Callable[[Item], Result | None]
) -> Iterator[Result]:
    """All the results, as they come."""
    return chain.from_iterable(turns(stepper, items, submit))
