"""A response's choices: the engine request behind each, and its output so far."""

from collections.abc import Hashable, Iterator, Sequence

import msgspec
from blake3 import blake3

from isobatch.engine.request import Request, Sampling, Score, Update
from isobatch.kernels.interface import Floats
from isobatch.protocol.bodies import ChatBody, CompletionBody, RowBody, TextBody
from isobatch.protocol.dialects.thinking import Phase, Thought
from isobatch.protocol.dialects.tools import callable_tools, read_calls
from isobatch.protocol.grammars.grammar import Grammar
from isobatch.protocol.grammars.guide import Guides
from isobatch.protocol.origin import Origin
from isobatch.protocol.processor import Processor
from isobatch.protocol.prompts import Prompt
from isobatch.protocol.text import TextBuilder
from isobatch.step import Ints


class Part:
    """One request. Its id is a hash of all that decides its result, so equal ones need to run only once."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.scores: list[Score] = []
        self.vector: Floats | None = None
        self.load: Ints | None = None
        self.finish_reason: str | None = None
        self.owner: Hashable = None
        # The calls that wait for it, in order. The owner is the one that it was made for.
        self.readers: dict[Hashable, None] = {}

    def take(self, update: Update) -> None:
        self.vector, self.load = update.vector, update.load
        if update.score:
            self.scores.append(update.score)
        self.finish_reason = "stop" if update.finish == "complete" else update.finish


class Choice(Part):
    """Generated text. A thought before it and tool calls after it are kept apart."""

    def __init__(
        self, request: Request, prompt: Prompt, builder: TextBuilder, processor: Processor, may_call: bool
    ) -> None:
        super().__init__(request)
        self.prompt = prompt
        self.builder = builder
        self.reasoning: TextBuilder | None = None
        self.offsets: list[int] = []  # Where each token starts in the text.
        self.ends: list[tuple[int, int]] = []  # The lengths of the text and the thought after each token.
        self.prompt_scores: Sequence[Score] = ()
        self.cached_tokens = 0
        self.text = ""
        self.calls: list[tuple[str, str]] = []
        self._processor = processor
        self._thought = Thought(processor.think, prompt.phase)
        self._may_call = may_call
        self._calls_start: int | None = None

    @property
    def characters(self) -> int:
        return sum(self.ends[-1]) if self.ends else 0

    def take(self, update: Update) -> None:
        super().take(update)
        self.prompt_scores, self.cached_tokens = update.prompt_scores, update.cached_tokens
        if update.token is not None:
            self.tokens.append(update.token)
            if update.score:
                self.offsets.append(len(self.builder.text))
            if update.finish != "stop":  # A stop token counts, but is not part of the text.
                self._add(update.token)
        if self.finish_reason in ("stop", "length"):
            self.builder.close()
        if self.builder.stopped:
            self.finish_reason = "stop"
        if self.finish_reason:
            self._divide()
        if update.token is not None:  # Last, because a stream on another thread goes by it.
            self.ends.append((len(self.builder.text), len(self.reasoning.text) if self.reasoning else 0))

    def settled(self, start: int, end: int) -> str:
        """As much of the text from `start` to `end` as cannot turn out to be a stop string or a tool call."""
        if self._may_call and not start and self._processor.calls.may_start_calls(self.builder.text[:end]):
            return ""
        return self.builder.settled(start, end if self._calls_start is None else min(end, self._calls_start))

    def _add(self, token: int) -> None:
        tokenizer, calls = self._processor.tokenizer, self._processor.calls
        if self._thought.takes(token):
            self.reasoning = self.reasoning or TextBuilder(tokenizer)
            if token not in (self._thought.tokens or ()):
                self.reasoning.add(token)
        elif self._may_call and token in (calls.opening, calls.closing):
            self._calls_start = len(self.builder.text) if self._calls_start is None else self._calls_start
        elif (
            self.builder.text
            or not self.reasoning
            or self.request.constraint
            or not tokenizer.token_bytes(token).isspace()  # The gap after a thought is not the answer's.
        ):
            self.builder.add(token)

    def _divide(self) -> None:
        self.text, start = self.builder.text, self._calls_start
        if self._may_call and self._processor.calls.starts_calls(self.text):
            start = 0
        if start is not None and self.finish_reason == "stop":
            try:
                self.text, self.calls = self.text[:start], read_calls(self.text[start:])
            except (ValueError, RecursionError):
                self.finish_reason = "stuck"


def choices_of(
    body: TextBody,
    prompts: list[Prompt],
    origin: Origin,
    processor: Processor,
    grammar: Grammar | None,
    guides: Guides,
) -> Iterator[Choice]:
    chat = isinstance(body, ChatBody)
    logprobs = (body.top_logprobs if body.logprobs else None) if isinstance(body, ChatBody) else body.logprobs
    scored = isinstance(body, CompletionBody) and body.echo and logprobs is not None
    may_call = isinstance(body, ChatBody) and bool(callable_tools(body))
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    matched = stops if processor.conventions.stops_at_controls else []
    control_stops = [stop for stop in matched if processor.tokenizer.without_controls(stop) != stop]
    ends = frozenset(body.stop_token_ids).union(() if body.ignore_eos else processor.end_tokens)
    sampling = _sampling(body, origin.default_seed)
    common = [sampling, sorted(ends), logprobs, stops, control_stops, chat, grammar]
    settings = blake3(msgspec.msgpack.encode(common)).digest()
    for number, prompt in enumerate(prompts):
        if not grammar and not isinstance(body, RowBody):  # A plain chat's thought stays in its text.
            prompt = prompt._replace(phase=Phase.ANSWERING)
        asked = blake3(msgspec.msgpack.encode([settings, prompt]))
        for sample in range(body.n):
            index = number * body.n + sample if body.temperature else 0
            scores_prompt = scored and (sample == 0 or not body.temperature)
            request = origin.request(
                (asked.digest(), index, scores_prompt),
                prompt.tokens,
                prompt.max_tokens,
                sampling=sampling,
                choice=index,
                stop_tokens=ends,
                logprobs=logprobs,
                score_prompt=scores_prompt,
                constraint=guides.guide(grammar, prompt.phase, origin.sharing.tenant) if grammar else None,
            )
            # A grammar has matched every byte, so none may be dropped.
            builder = TextBuilder(
                processor.tokenizer, stops, chat and not grammar, control_stops=control_stops
            )
            yield Choice(request, prompt, builder, processor, may_call)


def _sampling(body: TextBody, default_seed: int) -> Sampling:
    seed = default_seed if body.seed is None else body.seed
    return Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        min_p=body.min_p,
        top_k=max(body.top_k, 0),
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        logit_bias=body.logit_bias,
        seed=seed if body.temperature else 0,
    )
