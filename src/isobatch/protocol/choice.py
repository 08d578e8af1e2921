"""The choices of a response: what each asks of the engine, and its text while the tokens arrive."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from blake3 import blake3

from isobatch.engine.request import Request, Sampling, Score, Update
from isobatch.protocol.bodies import ChatBody, CompletionBody
from isobatch.protocol.language import Language
from isobatch.protocol.prompts import Prompt
from isobatch.protocol.text import TextBuilder


@dataclass(eq=False)
class Choice:
    prompt: Prompt
    request: Request
    builder: TextBuilder
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each token starts in the text."""
    prompt_scores: Sequence[Score] = ()
    cached_tokens: int = 0
    finish_reason: str | None = None
    owner: Hashable = None
    readers: dict[Hashable, None] = field(default_factory=dict)
    """The calls that wait for it, in order. The owner is the one that it was made for."""

    def take(self, update: Update) -> None:
        self.prompt_scores, self.cached_tokens = update.prompt_scores, update.cached_tokens
        if update.token is not None:
            self.tokens.append(update.token)
            if update.score:
                self.scores.append(update.score)
                self.offsets.append(len(self.builder.text))
            if update.finish != "stop":  # A stop token counts, but is not part of the text.
                self.builder.add(update.token)
        if update.finish in ("stop", "length"):
            self.builder.close()
        self.finish_reason = "stop" if self.builder.stopped else update.finish


def choices_of(
    body: ChatBody | CompletionBody,
    prompts: list[Prompt],
    language: Language,
    default_seed: int,
    tenant: str,
    planned: bool,
) -> Iterator[Choice]:
    """A request's id is a hash of all that decides its choice, so equal ones need to run only once."""
    chat = isinstance(body, ChatBody)
    logprobs = (body.top_logprobs if body.logprobs else None) if isinstance(body, ChatBody) else body.logprobs
    scored = isinstance(body, CompletionBody) and body.echo and logprobs is not None
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    ends = frozenset(body.stop_token_ids).union(() if body.ignore_eos else language.end_tokens)
    sampling = _sampling(body, default_seed)
    for number, prompt in enumerate(prompts):
        asked = blake3(
            msgspec.msgpack.encode([tenant, prompt, sampling, sorted(ends), logprobs, stops, chat])
        )
        for sample in range(body.n):
            index = number * body.n + sample if body.temperature else 0
            scores_prompt = scored and (sample == 0 or not body.temperature)
            request = Request(
                id=(asked.digest(), index, scores_prompt),
                prompt=prompt.tokens,
                max_tokens=prompt.max_tokens,
                sampling=sampling,
                choice=index,
                stop_tokens=ends,
                logprobs=logprobs,
                score_prompt=scores_prompt,
                tenant=tenant,
                planned=planned,
            )
            yield Choice(prompt, request, TextBuilder(language.tokenizer, stops, starts_text=chat))


def _sampling(body: ChatBody | CompletionBody, default_seed: int) -> Sampling:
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
