"""A ring of slots, each at its own step of its own schedule, which share one forward pass a tick."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from isobatch.audio.stream.interface import Flow
from isobatch.audio.stream.slot import CONTROLS, Controls, Slot
from isobatch.audio.stream.slot import Request as Request
from isobatch.errors import SetupError, count_of, excerpt

MOST_SLOTS, MOST_STEPS = 64, 1000


class Ring:
    def __init__(self, flow: Flow, shape: tuple[int, int], depth: int = 8, steps: int = 8) -> None:
        self.depth = count_of("depth", depth, 1, MOST_SLOTS)
        self.steps = count_of("steps", steps, 1, MOST_STEPS)
        self._flow, self._shape = flow, shape
        self._queue, self._slots = deque[Request](maxlen=depth), list[Slot]()
        self._shared: dict[str, float | Tensor] = {}

    def submit(self, request: Request) -> None:
        """A full queue drops its oldest request."""
        if not request.strength >= 0:
            raise SetupError(f"The strength is {request.strength}, but must be at least 0.")
        if request.source is not None and request.source.shape != self._shape:
            raise SetupError(f"The source is {tuple(request.source.shape)}, and the ring {self._shape}.")
        self._check(request.controls)
        self._queue.append(request)

    def share(self, name: str, value: float | Tensor | None) -> None:
        """Overrides every slot's own value from the next tick. None gives each its own back."""
        self._check({name: 0 if value is None else value})
        if value is None:
            self._shared.pop(name, None)
        else:
            self._shared[name] = value

    def migrate(self, strength: float) -> None:
        """Moves the requests in progress, and those that wait, to another strength."""
        for slot in self._slots:
            slot.migrate(strength)
        self._queue = deque((replace(each, strength=strength) for each in self._queue), self.depth)

    @torch.no_grad()
    def tick(self) -> tuple[Request, Tensor] | None:
        """Gives the oldest finished result, fills free slots, and advances each that is unfinished."""
        done = self._slots.pop(0) if self._slots and self._slots[0].finished else None
        while self._queue and len(self._slots) < self.depth:
            self._slots.append(Slot(self._queue.popleft(), self.steps, self._shape))
        if slots := [slot for slot in self._slots if not slot.finished]:
            x, t = torch.stack([slot.x for slot in slots]), torch.tensor([slot.t for slot in slots])
            velocities = self._flow(x, t, [slot.request.condition for slot in slots])
            for slot, velocity in zip(slots, velocities, strict=True):
                slot.advance(velocity, self._shared)
        return (done.request, done.x) if done else None

    def flush(self) -> list[tuple[Request, Tensor]]:
        """Ticks until nothing is left."""
        results = []
        while self._slots or self._queue:
            if result := self.tick():
                results.append(result)
        return results

    def _check(self, controls: Controls) -> None:
        for name, value in controls.items():
            if name not in CONTROLS:
                raise SetupError(f"{excerpt(name)} is not a control. They are {', '.join(CONTROLS)}.")
            if (shape := tuple(torch.as_tensor(value).shape)) not in ((), self._shape[1:], self._shape):
                raise SetupError(f"The control {name} is {shape}, and the ring {self._shape}.")
