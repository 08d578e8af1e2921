"""A loaded model that takes request bodies and gives response bodies. Every front end goes through it."""

import datetime
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from blake3 import blake3

from isobatch.checkpoint.files import ModelFiles
from isobatch.engine.loading import load_engine
from isobatch.engine.options import EngineOptions
from isobatch.errors import RequestError, SetupError, valid_text
from isobatch.models.registry import read_config
from isobatch.protocol.bodies import ChatBody, CompletionBody
from isobatch.protocol.choice import Choice, choices_of
from isobatch.protocol.language import load_language
from isobatch.protocol.prompts import prompts_of
from isobatch.protocol.responses import Json, choices_and_usage

OUT_OF_PAGES = "kv_pool_too_small"
# Duplicates add nothing to the engine's queue, so they need a bound of their own.
MAX_CALLS = 4096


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
    choices: list[Choice] = field(default_factory=list)
    unfinished: int = 0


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
            "config": hash_of([files.json("config.json")["model_type"], config]),
            **{name: hash_of(source) for name, source in self.language.sources.items()},
            "date": date.isoformat(),
            "precision": kernels.precision,
            "numerics": kernels.numerics_version,
            "device": kernels.device,
        }
        """All that can change a bit of a response, apart from the request."""
        self._system_fingerprint = f"fp_{hash_of(self.identity)[:16]}"
        self._calls: dict[Hashable, _Call] = {}
        self._running: dict[Hashable, Choice] = {}

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def hungry(self) -> bool:
        """Whether more requests should be submitted now, so that the next step can be full."""
        return self.engine.scheduler.wants_more() and len(self._calls) < MAX_CALLS

    def submit(
        self,
        key: Hashable,
        name: str,
        body: ChatBody | CompletionBody,
        default_seed: int,
        *,
        tenant: str = "",
        planned: bool = False,
    ) -> None:
        """Raises RequestError, or else a later step answers `key`. `name` becomes the response's id."""
        model = self.engine.model
        prompts = prompts_of(body, self.language, model.vocab, model.context)
        call = self._calls[key] = _Call(name, body)
        for choice in choices_of(body, prompts, self.language, default_seed, tenant, planned):
            if twin := self._running.get(choice.request.id):
                choice = twin
            else:
                self._running[choice.request.id] = choice
                self.engine.add(choice.request)
                choice.owner = key
            call.choices.append(choice)
            call.unfinished += key not in choice.readers
            choice.readers[key] = None

    def step(self) -> Iterator[Answer]:
        """Must be read to its end. Responses are made one at a time, since each can be large."""
        for update in self.engine.step():
            if not (
                choice := self._running.get(update.id)
            ):  # Another choice of its call failed in this step.
                continue
            choice.take(update)
            if not choice.finish_reason:
                continue
            self._end(choice)
            for key in list(choice.readers):
                call = self._calls[key]
                call.unfinished -= 1
                if choice.finish_reason not in ("stop", "length"):
                    self.cancel(key)
                    yield Answer(key, self._failure(choice))
                elif not call.unfinished:
                    yield Answer(key, self._response(key))

    def cancel(self, key: Hashable) -> None:
        for choice in self._calls.pop(key).choices:
            choice.readers.pop(key, None)
            if not choice.readers and not choice.finish_reason:
                self._end(choice)

    @contextmanager
    def cleared_on_error(self) -> Iterator[None]:
        """An error or an interrupt can strike anywhere. This leaves no request behind for the next caller."""
        try:
            yield
        except BaseException:
            self._calls.clear()
            self._running.clear()
            self.engine.clear()
            raise

    def _end(self, choice: Choice) -> None:
        self._running.pop(choice.request.id, None)
        self.engine.abort(choice.request.id)

    def _response(self, key: Hashable) -> Json:
        call = self._calls.pop(key)
        chat = isinstance(call.body, ChatBody)
        return {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{call.name}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": valid_text(self.model),
            "system_fingerprint": self._system_fingerprint,
        } | choices_and_usage(key, call.body, call.choices, self.language.tokenizer)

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
