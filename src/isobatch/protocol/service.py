"""A loaded model that takes request bodies and gives response bodies. Every front end goes through it."""

import datetime
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, cast

import msgspec
from blake3 import blake3

from isobatch.checkpoint.files import ModelFiles
from isobatch.engine.loading import load_engine
from isobatch.engine.options import EngineOptions
from isobatch.engine.request import Request
from isobatch.errors import RequestError, SetupError
from isobatch.models.registry import read_config
from isobatch.protocol.bodies import ChatBody, CompletionBody
from isobatch.protocol.choice import Choice
from isobatch.protocol.language import load_language
from isobatch.protocol.prompts import prompts_of, sampling_of
from isobatch.protocol.responses import Json, choices_and_usage
from isobatch.protocol.text import TextBuilder

OUT_OF_PAGES = "kv_pool_too_small"


def hash_of(value: object) -> str:
    """128 bits of a hash of any JSON value, whatever the order of its keys."""
    return blake3(msgspec.json.encode(value, order="sorted")).hexdigest(16)


def seed_for(job_seed: int, name: object) -> int:
    """The seed of a request that gives none."""
    return int(hash_of([job_seed, name])[:16], 16)


class Answer(NamedTuple):
    key: Hashable
    outcome: Json | RequestError


@dataclass
class _Call:
    name: str
    body: ChatBody | CompletionBody
    choices: list[Choice]
    unfinished: int


class Service:
    def __init__(self, model: str, revision: str | None, options: EngineOptions, date: datetime.date) -> None:
        files = ModelFiles(model, revision)
        config = read_config(files)
        self.model, self.revision = model, files.commit
        self.language = load_language(files, date)
        try:
            loaded = load_engine(files, config, options)
        except MemoryError as error:
            raise SetupError(f"There is not enough memory to load {model} with its KV pool.") from error
        self.engine, self.threads = loaded.engine, loaded.threads
        kernels = self.engine.model.kernels
        self.identity: Json = {
            "weights": loaded.weights_digest,
            "config": hash_of(files.json("config.json")),
            **{name: hash_of(source) for name, source in self.language.sources.items()},
            "date": date.isoformat(),
            "precision": kernels.precision,
            "numerics": kernels.numerics_version,
            "device": kernels.device,
        }
        """All that can change a bit of a response, apart from the request."""
        self._system_fingerprint = f"fp_{hash_of(self.identity)[:16]}"
        self._calls: dict[Hashable, _Call] = {}

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def hungry(self) -> bool:
        """Whether more requests should be submitted now, so that the next step can be full."""
        return self.engine.scheduler.wants_more()

    def submit(
        self, key: Hashable, name: str, body: ChatBody | CompletionBody, default_seed: int, tenant: str = ""
    ) -> None:
        """Raises RequestError, or else a later step answers `key`. `name` becomes the response's id."""
        model = self.engine.model
        chat = isinstance(body, ChatBody)
        logprobs = (
            (body.top_logprobs if body.logprobs else None) if isinstance(body, ChatBody) else body.logprobs
        )
        scored = isinstance(body, CompletionBody) and body.echo and logprobs is not None
        sampling = sampling_of(body, default_seed)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        ends = frozenset(body.stop_token_ids).union(() if body.ignore_eos else self.language.end_tokens)
        choices: list[Choice] = []
        for prompt in prompts_of(body, self.language, model.vocab, model.context):
            for sample in range(body.n):
                request = Request(
                    id=(key, len(choices)),
                    prompt=prompt.tokens,
                    max_tokens=prompt.max_tokens,
                    sampling=sampling,
                    choice=len(choices),
                    stop_tokens=ends,
                    logprobs=logprobs,
                    score_prompt=scored and sample == 0,
                    tenant=tenant,
                )
                choices.append(Choice(prompt, request, TextBuilder(self.language.tokenizer, stops, chat)))
        self._calls[key] = _Call(name, body, choices, len(choices))
        for choice in choices:
            self.engine.add(choice.request)

    def step(self) -> list[Answer]:
        answers = []
        for update in self.engine.step():
            key, index = cast(tuple[Hashable, int], update.id)
            if key not in self._calls:  # Another of its choices failed in this step.
                continue
            call = self._calls[key]
            choice = call.choices[index]
            choice.take(update)
            if choice.finish_reason in ("stop", "length"):
                self.engine.abort(update.id)
                call.unfinished -= 1
                if not call.unfinished:
                    answers.append(Answer(key, self._response(self._calls.pop(key))))
            elif choice.finish_reason:
                self.cancel(key)
                answers.append(Answer(key, self._failure(choice)))
        return answers

    def cancel(self, key: Hashable) -> None:
        for choice in self._calls.pop(key).choices:
            self.engine.abort(choice.request.id)

    @contextmanager
    def cleared_on_error(self) -> Iterator[None]:
        """An error or an interrupt can strike anywhere. This leaves no request behind for the next caller."""
        try:
            yield
        except BaseException:
            self._calls.clear()
            self.engine.clear()
            raise

    def _response(self, call: _Call) -> Json:
        chat = isinstance(call.body, ChatBody)
        return {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{call.name}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
            "system_fingerprint": self._system_fingerprint,
        } | choices_and_usage(call.body, call.choices, self.language.tokenizer)

    def _failure(self, choice: Choice) -> RequestError:
        if choice.finish_reason == "not_finite":
            return RequestError(
                "The model's logits for this request are not finite.", None, "not_finite", 500
            )
        return RequestError(
            f"This request needs room for {len(choice.prompt.tokens) + len(choice.tokens):,} tokens or "
            f"more, and the KV pool holds {self.engine.kv_tokens:,}. Raise --kv-tokens and run again.",
            code=OUT_OF_PAGES,
        )
