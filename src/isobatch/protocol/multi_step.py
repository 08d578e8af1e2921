"""Multi-step requests, in which each call depends on the answers before it. Each is a generator."""

from collections.abc import Generator, Hashable, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

from isobatch.engine.feeding import drain
from isobatch.errors import RequestError
from isobatch.protocol.calls import Call
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service

T = TypeVar("T")
MultiStep = Generator[Call, Json, T]
"""It yields a call, and is sent the response or thrown the RequestError."""


class MultiStepRunner(Generic[T]):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._open: dict[Hashable, MultiStep[T]] = {}
        self._ended: list[tuple[Hashable, T]] = []

    @property
    def busy(self) -> bool:
        return bool(self._open or self._ended)

    @property
    def wants_more(self) -> bool:
        return self._service.wants_more

    def start(self, key: Hashable, request: MultiStep[T]) -> None:
        self._open[key] = request
        self._advance(key, None)

    def step(self) -> list[tuple[Hashable, T]]:
        """The key and the result of each request that has ended."""
        for key, respond in list(self._service.step()):
            self._advance(key, respond())
        ended, self._ended = self._ended, []
        return ended

    def _advance(self, key: Hashable, outcome: Json | RequestError | None) -> None:
        request = self._open[key]
        try:
            if isinstance(outcome, RequestError):
                call = request.throw(outcome)
            else:
                call = next(request) if outcome is None else request.send(outcome)
        except StopIteration as end:
            del self._open[key]
            self._ended.append((key, end.value))
        else:
            self._service.start(key, "", call)


def finish(service: Service, requests: Iterable[MultiStep[T]], at_once: int) -> Iterator[T]:
    """Their results, in order."""
    running, waiting = MultiStepRunner[T](service), enumerate(requests)
    with service.cleared_on_error():
        while wave := dict(islice(waiting, at_once)):
            results = dict(drain(running, wave.items(), lambda each: running.start(*each)))
            yield from (results[key] for key in wave)
