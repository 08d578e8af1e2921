"""An engine that schedules as the real one does, and prices each step where that one would run it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from isobatch.engine.engine import Engine
from isobatch.engine.plan import Plan
from isobatch.engine.request import Request, Score
from isobatch.engine.sampling import Sampled
from isobatch.engine.sequence import Sequence
from isobatch.engine.speculative import NO_SPECULATION
from isobatch.step import Step


class DryEngine(Engine):
    def __init__(self, real: Engine, token: int, length: Callable[[Request], int]) -> None:
        """Every answer is `token` over and over, as often as `length` says. All labels are equally likely."""
        super().__init__(real.model, replace(real.config, speculation=NO_SPECULATION), real.runner.states)
        self._token, self._length = token, length
        self.log: list[tuple[int, int, int]] = []
        """Each step's tokens, keys and outputs."""
        self.largest = 0

    def add(self, request: Request) -> None:
        longest = self._length(request)
        super().add(replace(request, max_tokens=longest, constraint=None, stop_tokens=frozenset()))

    def execute(self, step: Step, places: list[tuple[Sequence, int]]) -> list[Sampled]:
        if self.model.head.task == "embed":
            return [Sampled(None, None, vector=np.ones(self.model.width, np.float32))] * len(places)
        samples = []
        for sequence, _ in places:
            request, score = sequence.request, None
            if request.hidden and not sequence.hidden:
                sequence.hidden.append(np.zeros((len(request.hidden), self.model.width), np.float32))
            if request.candidates or request.score_prompt or request.logprobs is not None:
                score = Score(-1.0, request.candidates, [-10.0] * len(request.candidates))
            samples.append(Sampled(self._token, score))
        return samples

    def count(self, plan: Plan, outputs: int) -> None:
        super().count(plan, outputs)
        self.log.append((plan.tokens, plan.keys, outputs))
        self.largest = max(self.largest, plan.tokens)
