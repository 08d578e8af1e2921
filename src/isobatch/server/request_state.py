"""A request from when it is accepted until it is answered, whether it came by HTTP or from a batch."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from isobatch.errors import RequestError
from isobatch.protocol.bodies import Body, ChatBody, CompletionBody, PoolingBody
from isobatch.protocol.choice import Choice, Part
from isobatch.protocol.grammars.guide import Guide
from isobatch.protocol.origin import Origin
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service
from isobatch.server.tenants.memory import Claim
from isobatch.server.tenants.usage import Usage, token_details
from isobatch.step import Ints

# Bytes at the peak, when the response exists both as objects and as JSON. A test holds them to the truth.
CHOICE_BYTES, PROMPT_TOKEN_BYTES, ANSWER_TOKEN_BYTES, NUMBER_BYTES = 4096, 48, 200, 64
CHARACTER_BYTES, SCORED_CHARACTER_BYTES = 8, 40
TEXT_SCORE_BYTES, CHAT_SCORE_BYTES = 200, 560
# Memory is reserved for answers of this length. Longer ones claim more as they grow.
USUAL_TOKENS = 512
_keys = itertools.count()


class RequestState:
    def __init__(self, service: Service, body: Body, name: str, origin: Origin, memory: Claim) -> None:
        """Raises RequestError. It gets a key of its own."""
        self.key, self.tenant, self.memory = next(_keys), origin.sharing.tenant, memory
        self.service, self.body, self.name, self.seed = service, body, name, origin.default_seed
        self.call = service.prepare(
            body, replace(origin, key=self.key), lambda tokens: memory.grow(PROMPT_TOKEN_BYTES * tokens)
        )
        self.streams = False
        self.outcome: Json | RequestError | None = None
        self.listener: Callable[[list[RequestState]], None] = lambda _: None
        """Called on another thread after a step, once for all its requests that have news."""
        tokens = sum(len(part.request.prompt) for part in self.parts)
        self.prompt_tokens = tokens // (1 if isinstance(body, PoolingBody) else body.n)
        memory.grow(CHOICE_BYTES * len(self.parts) + PROMPT_TOKEN_BYTES * (tokens - self.prompt_tokens))
        if isinstance(guide := self.parts[0].request.constraint, Guide) and guide.compiled:
            copies = min(len(self.parts), service.engine.max_running)
            memory.grow(guide.compiled.size + copies * guide.compiled.copy_size)
        logprobs = self.parts[0].request.logprobs
        each = CHAT_SCORE_BYTES if isinstance(body, ChatBody) else TEXT_SCORE_BYTES
        self._token_bytes = ANSWER_TOKEN_BYTES + (0 if logprobs is None else each * (logprobs + 2))
        self._character_bytes = CHARACTER_BYTES if logprobs is None else SCORED_CHARACTER_BYTES
        self._fixed_bytes = self._bytes_of_the_prompts(service)
        sure = getattr(body, "ignore_eos", False)
        limits = [part.request.max_tokens for part in self.parts]
        usual = sum(limit if sure else min(limit, USUAL_TOKENS) for limit in limits)
        self._claimed = self._fixed_bytes + usual * self._token_bytes
        memory.grow(self._claimed)

    @property
    def parts(self) -> list[Part]:
        return self.call.parts

    def answer_bytes(self) -> int:
        """What the answer so far takes, with its response."""
        tokens = sum(len(part.tokens) for part in self.parts)
        characters = sum(part.characters for part in self.parts if isinstance(part, Choice))
        return self._fixed_bytes + tokens * self._token_bytes + characters * self._character_bytes

    def claim_growth(self) -> None:
        """Raises RequestError if the answer has outgrown the tenant's memory."""
        if (more := self.answer_bytes() - self._claimed) > 0:
            self.memory.grow(more, running=True)
            self._claimed += more

    def usage(self) -> Usage:
        """The tokens to account for, also of a request that was cut short."""
        cached = token_details(self.outcome).get("cached_tokens", 0) if isinstance(self.outcome, dict) else 0
        return Usage(1, self.prompt_tokens, cached, sum(len(part.tokens) for part in self.parts))

    def load(self) -> Ints | None:
        """The tokens that each expert got, if the request succeeded."""
        loads = [part.load for part in self.parts if part.load is not None]
        return sum(loads[1:], loads[0]) if loads and isinstance(self.outcome, dict) else None

    def _bytes_of_the_prompts(self, service: Service) -> int:
        """What the response holds whatever the model writes: vectors or echoes, and the load on experts."""
        body, engine = self.body, service.engine
        if isinstance(body, PoolingBody):
            head = engine.model.head
            return len(self.parts) * (1 if head.task == "generate" else head.width) * NUMBER_BYTES
        size = len(self.parts) * engine.load_bytes
        if isinstance(body, CompletionBody) and body.echo:
            spell = service.processor.tokenizer.token_bytes
            for part in self.parts[:: body.n]:
                characters = sum(len(spell(token)) for token in part.request.prompt)
                scores = 0 if body.logprobs is None else len(part.request.prompt) * self._token_bytes
                size += body.n * (characters * self._character_bytes + scores)
        return size
