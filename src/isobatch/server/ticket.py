"""A request from when it is accepted until it is answered, whether it came by HTTP or from a batch."""

import itertools
from collections.abc import Callable

from isobatch.errors import RequestError
from isobatch.protocol.bodies import Body, CompletionBody, EmbeddingBody
from isobatch.protocol.choice import Origin, Part
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service
from isobatch.server.limits import HELD_BYTES
from isobatch.server.usage import Usage
from isobatch.step import Ints

# Rough costs in memory.
CHOICE_BYTES, TOKEN_BYTES, SCORE_BYTES = 2048, 48, 160
_keys = itertools.count()


class Ticket:
    def __init__(
        self, service: Service, body: Body, name: str, seed: int, cache: str, background: bool
    ) -> None:
        """Raises RequestError. It shares prefixes with the tickets that have the same `cache`."""
        self.key = next(_keys)
        self.body, self.name, self.seed = body, name, seed
        self.call = service.prepare(body, Origin(self.key, seed, cache, background=background))
        self.streams = False
        self.outcome: Json | RequestError | None = None
        self.listener: Callable[[list[Ticket]], None] = lambda _: None
        """Called on the engine's thread after a step, once for all its tickets that have news."""
        tokens = sum(len(part.request.prompt) for part in self.parts)
        self.prompt_tokens = tokens // (1 if isinstance(body, EmbeddingBody) else body.n)
        scored = isinstance(body, CompletionBody) and body.echo and body.logprobs is not None
        each = TOKEN_BYTES + (SCORE_BYTES * (getattr(body, "logprobs", 0) + 2) if scored else 0)
        self.weight = CHOICE_BYTES * len(self.parts) + each * tokens
        if self.weight > HELD_BYTES:
            message = f"The request has {tokens:,} prompt tokens over all its choices. Split it into several."
            raise RequestError(message, code="request_too_large")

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
