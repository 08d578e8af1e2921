"""A request from when it is accepted until it is answered, whether it came by HTTP or from a batch."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from isobatch.engine.request import Request
from isobatch.errors import RequestError, plural
from isobatch.protocol.bodies import Body, CompletionBody, EmbeddingBody
from isobatch.protocol.choice import Origin, Part
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service
from isobatch.server.limits import HELD_BYTES
from isobatch.server.usage import Usage
from isobatch.step import Ints

# Rough costs in memory.
CHOICE_BYTES, TOKEN_BYTES, SCORE_BYTES = 2048, 48, 160
# An answer that may run to the end of the context is taken to end by itself, and to be this long.
USUAL_TOKENS = 512
_keys = itertools.count()


class Ticket:
    def __init__(self, service: Service, body: Body, name: str, origin: Origin) -> None:
        """Raises RequestError. It gets a key of its own."""
        self.key = next(_keys)
        self.body, self.name, self.seed = body, name, origin.default_seed
        self.call = service.prepare(body, replace(origin, key=self.key))
        self.streams = False
        self.outcome: Json | RequestError | None = None
        self.listener: Callable[[list[Ticket]], None] = lambda _: None
        """Called on the engine's thread after a step, once for all its tickets that have news."""
        tokens = sum(len(part.request.prompt) for part in self.parts)
        self.prompt_tokens = tokens // (1 if isinstance(body, EmbeddingBody) else body.n)
        scored = isinstance(body, CompletionBody) and body.echo and body.logprobs is not None
        each = TOKEN_BYTES + (SCORE_BYTES * (getattr(body, "logprobs", 0) + 2) if scored else 0)
        self.weight = each * tokens + sum(_answer_bytes(part.request, body) for part in self.parts)
        if self.weight > HELD_BYTES:
            raise RequestError(
                f"The request's {plural(len(self.parts), 'choice')}, with {plural(tokens, 'prompt token')} "
                "in all, would take too much memory. Split it into several, or ask for fewer tokens or log "
                "probabilities.",
                code="request_too_large",
            )

    @property
    def parts(self) -> list[Part]:
        return self.call.parts

    def usage(self) -> Usage:
        """Also of a request that was cut short."""
        counts = self.outcome["usage"] if isinstance(self.outcome, dict) else {}
        cached = counts.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        return Usage(1, self.prompt_tokens, cached, sum(len(part.tokens) for part in self.parts))

    def load(self) -> Ints | None:
        """The tokens that each expert got, if the request succeeded."""
        loads = [part.load for part in self.parts if part.load is not None]
        return sum(loads[1:], loads[0]) if loads and isinstance(self.outcome, dict) else None


def _answer_bytes(request: Request, body: Body) -> int:
    bounded = any(getattr(body, name, None) for name in ("max_tokens", "max_completion_tokens", "ignore_eos"))
    tokens = request.max_tokens if bounded else min(request.max_tokens, USUAL_TOKENS)
    scores = 0 if request.logprobs is None else request.logprobs + 2
    return CHOICE_BYTES + tokens * (TOKEN_BYTES + SCORE_BYTES * scores)
