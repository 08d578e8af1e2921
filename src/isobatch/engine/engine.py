"""The loop: schedule, run, update."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from isobatch.engine.cost import StepCost
from isobatch.engine.plan import Plan
from isobatch.engine.request import Finish, Request, Update
from isobatch.engine.runner import Runner
from isobatch.engine.sampling import Sampled, read_logits
from isobatch.engine.scheduler.scheduler import Scheduler
from isobatch.engine.sequence import Sequence
from isobatch.kernels.interface import Array, Floats
from isobatch.loading.sizing import expert_shape
from isobatch.models.encoder import Encoder
from isobatch.models.registry import Model
from isobatch.step import PAGE_TOKENS, Capacity, Ints, Step


@dataclass
class Counters:
    """Totals since the engine was made."""

    steps: int = 0
    tokens: int = 0
    """Tokens that passed through the model, recomputed and guessed ones included."""
    prompt_tokens: int = 0
    """The part of `tokens` that belongs to prompts."""
    cached_tokens: int = 0
    modelled_seconds: float = 0.0


class Engine:
    """Runs requests to their end. It is for one thread at a time."""

    def __init__(
        self, model: Model, capacity: Capacity, step_tokens: int, max_running: int, cost: StepCost
    ) -> None:
        self.model = model
        self.cost = cost
        self.counters = Counters()
        self.counts_load = False
        """Whether updates say which experts a request used."""
        self.cpu_share = 0.0
        """Beside a GPU, the share of requests whose answers attend on the CPU."""
        self.scheduler = Scheduler(capacity, step_tokens, max_running)
        self.runner = Runner(model, capacity)
        self._sequences: dict[Hashable, Sequence] = {}
        self._refused: dict[Hashable, Update] = {}

    @property
    def kv_tokens(self) -> int:
        """The most that one request can hold."""
        return self.scheduler.pool.limit * PAGE_TOKENS

    @property
    def load_bytes(self) -> int:
        """Of an update's `load`."""
        layers, experts, _ = expert_shape(self.model)
        return 4 * layers * experts * self.counts_load

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._refused)

    def add(self, request: Request) -> None:
        """The request's tokens must be in the vocabulary, and its id must not be in use."""
        if not request.prompt or request.id in self._sequences:
            raise ValueError("a request needs a prompt and an id of its own")
        if request.causal == isinstance(self.model, Encoder):
            raise ValueError("an encoder takes the requests that are not causal, and no others")
        sequence = Sequence(request, list(request.prompt))
        if self.cpu_share and _lot_of(request) < self.cpu_share:
            sequence.cpu_from = len(request.prompt)
        if len(request.prompt) > self.kv_tokens:
            self._refused[request.id] = _update(sequence, Sampled(None, None), "out_of_pages")
        else:
            self._sequences[request.id] = sequence
            self.scheduler.add(sequence)

    def abort(self, request_id: Hashable) -> None:
        """Ends a request with no further update. One that has ended already is passed over."""
        self._refused.pop(request_id, None)
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def clear(self) -> None:
        """Forgets every request and every cached prefix."""
        old = self.scheduler
        self.scheduler = Scheduler(old.cache.capacity, old.step_tokens, old.max_running, old.target)
        self.scheduler.speculation = old.speculation
        self._sequences.clear()
        self._refused.clear()

    def step(self) -> list[Update]:
        """One pass through the model. If it raises, the engine is left empty and usable."""
        updates = list(self._refused.values())
        self._refused.clear()
        run = self._encode if isinstance(self.model, Encoder) else self._decode
        try:
            return updates + (run(self.scheduler.schedule()) if self._sequences else [])
        except BaseException:
            self.clear()  # The prefix tree names pages that the step never filled.
            raise

    def embed(self, step: Step) -> Floats:
        """The model's part of an encoder's step."""
        (pooled,) = self.runner.run(step)
        return self.model.kernels.floats(pooled)

    def read(self, step: Step, places: list[tuple[Sequence, int]]) -> list[Sampled]:
        """The model's part of a decoder's step. `places` are the plan's outputs."""
        samples: list[Sampled] = []
        routes: list[Ints] = []
        wanted = {layer for sequence, _ in places for layer in sequence.request.hidden}
        hidden: dict[int, Floats] = {}

        def keep(layer: int, x: Array) -> None:
            if layer in wanted:
                hidden[layer] = self.model.kernels.floats(self.runner.outputs_in(step, layer, x))

        for logits in self.runner.run(step, routes if self.counts_load else None, keep if wanted else None):
            done = len(samples)
            samples += read_logits(self.model.kernels, logits, places[done : done + len(logits)])
        if routes:
            each = zip(samples, np.stack(routes, axis=1), strict=True)
            samples = [sampled._replace(experts=experts) for sampled, experts in each]
        for row, (sequence, _) in enumerate(places if wanted else ()):
            if layers := sequence.request.hidden:
                sequence.hidden.append(np.stack([hidden[layer][row] for layer in layers]))
        return samples

    def _encode(self, plan: Plan) -> list[Update]:
        vectors = self.embed(plan.step())
        self._count(plan, 0)
        self.scheduler.update(plan)
        updates = []
        for (sequence, _), vector in zip(plan.chunks, vectors, strict=True):
            finite = np.isfinite(vector).all()
            id = sequence.request.id
            updates.append(
                Update(id, None, None, "complete" if finite else "not_finite", (), 0, vector.copy())
            )
            self.abort(id)
        return updates

    def _decode(self, plan: Plan) -> list[Update]:
        places, updates = plan.outputs(), []
        samples = self.read(plan.step(), places)
        self._count(plan, len(places))
        self.scheduler.update(plan)
        for (sequence, at), sampled in zip(places, samples, strict=True):
            if sequence.request.id not in self._sequences or at >= sequence.computed:
                continue  # It has ended, or this row follows a wrong guess.
            if sampled.score and at + 1 < len(sequence.tokens):
                sequence.prompt_scores.append(sampled.score)
                continue
            update = self._advance(sequence, sampled)
            updates.append(update)
            if update.finish:
                self.abort(update.id)
            else:
                sequence.check_draft()
        return updates

    def _advance(self, sequence: Sequence, sampled: Sampled) -> Update:
        request = sequence.request
        if sampled.experts is not None:
            self._count_load(sequence, sampled.experts)
        finish = request.constraint.advance(sampled.token) if request.constraint else None
        if sampled.token is None:
            return _update(sequence, sampled, finish or "not_finite")
        if request.candidates:
            return _update(sequence, sampled, "complete")
        if request.max_tokens == 0:
            return _update(sequence, Sampled(None, None), "length")
        sequence.tokens.append(sampled.token)
        if sampled.token in request.stop_tokens:
            return _update(sequence, sampled, "stop")
        if finish:
            return _update(sequence, sampled, finish)
        if sequence.generated == request.max_tokens:
            return _update(sequence, sampled, "length")
        return _update(sequence, sampled, "out_of_pages" if len(sequence.tokens) > self.kv_tokens else None)

    def _count_load(self, sequence: Sequence, experts: Ints) -> None:
        """Into a new array, since a stop string may end the answer at an earlier update of the same step."""
        shape = expert_shape(self.model)[:2]
        sequence.load = np.zeros(shape, np.int32) if sequence.load is None else sequence.load.copy()
        sequence.load[np.arange(len(experts))[:, None], experts] += 1

    def _count(self, plan: Plan, outputs: int) -> None:
        self.counters.steps += 1
        self.counters.tokens += plan.tokens
        self.counters.cached_tokens += plan.cached
        self.counters.modelled_seconds += self.cost.seconds(plan.tokens, plan.keys, outputs)
        for sequence, count in plan.chunks:
            self.counters.prompt_tokens += max(
                0, min(count, len(sequence.request.prompt) - sequence.computed)
            )


def _lot_of(request: Request) -> float:
    """From 0 to 1. It follows the prompt, since a choice by load would let neighbours change a row's bits."""
    return int.from_bytes(blake3(np.array(request.prompt, "<i4").tobytes()).digest(4), "little") / 2**32


def _update(sequence: Sequence, sampled: Sampled, finish: Finish | None) -> Update:
    cached = sequence.cached_tokens or 0
    return Update(
        sequence.request.id,
        sampled.token,
        sampled.score,
        finish,
        sequence.prompt_scores,
        cached,
        np.stack(sequence.hidden) if finish and sequence.hidden else None,
        sequence.load,
    )
