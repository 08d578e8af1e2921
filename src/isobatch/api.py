"""The Python API."""

import datetime
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import msgspec

from isobatch.engine.options import EngineOptions
from isobatch.errors import RequestError, SetupError, excerpt
from isobatch.jobs.job import Job, run_job
from isobatch.jobs.summary import Summary
from isobatch.protocol.bodies import CHAT_URL, COMPLETIONS_URL, parse_body
from isobatch.protocol.chat_template import DEFAULT_DATE
from isobatch.protocol.responses import Json, error_body
from isobatch.protocol.service import Service, hash_of, seed_for

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Result:
    """The answer to one prompt or conversation."""

    body: dict[str, Any]
    """OpenAI's response body, or its error body."""

    @property
    def error(self) -> str | None:
        return cast(str, self.body["error"]["message"]) if "error" in self.body else None

    @property
    def text(self) -> str:
        """The first choice's text. Raises IsobatchError if the request failed."""
        if self.error is not None:
            raise RequestError(self.error, self.body["error"]["param"], self.body["error"]["code"])
        choice = self.body["choices"][0]
        return cast(str, choice["message"]["content"] if "message" in choice else choice["text"])


class LLM:
    """A loaded model, from the Hub or a folder. Use it from one thread at a time.

    `options` are the engine options of the command line: precision, device, threads, step_tokens, max_running
    and kv_tokens. `date` is what chat templates are told the date is.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        revision: str | None = None,
        date: datetime.date | str | None = None,
        **options: Any,
    ) -> None:
        self._service = Service(os.fspath(model), revision, _options(options), _date(date))

    def generate(self, prompts: Prompt | Iterable[Prompt], **fields: Any) -> list[Result]:
        """Continues each prompt, given as text or token ids. `fields` are those of /v1/completions."""
        ids = isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], int)
        each: Iterable[object] = [prompts] if ids or isinstance(prompts, str) else prompts
        return self._answer(COMPLETIONS_URL, "prompt", each, fields)

    def chat(self, conversations: Messages | Iterable[Messages], **fields: Any) -> list[Result]:
        """Answers one list of messages, or several. `fields` are those of /v1/chat/completions."""
        given = [conversations] if isinstance(conversations, str | Mapping) else list(conversations)
        return self._answer(
            CHAT_URL, "messages", [given] if given and isinstance(given[0], Mapping) else given, fields
        )

    def run(
        self,
        input: PathLike,
        output: PathLike,
        *,
        seed: int = 0,
        summary: PathLike | None = None,
        overwrite: bool = False,
        progress: bool = True,
    ) -> Summary:
        """Runs a Batch file on this model, whichever its rows name. Running it again resumes."""
        job = _job(input, output, self._service.model, seed, summary, overwrite, progress)
        return run_job(job, lambda *_: self._service)

    def _answer(self, url: str, field: str, items: Iterable[object], fields: Json) -> list[Result]:
        service, pending = self._service, enumerate(items)
        outcomes: dict[object, Json | RequestError] = {}
        with service.cleared_on_error():
            while True:
                while service.hungry and (found := next(pending, None)):
                    index, item = found
                    try:
                        body = _as_json(fields | {field: item})
                        if body.get("model") not in (None, service.model):
                            raise RequestError(f"model is not {service.model}, which is loaded.", "model")
                        service.submit(index, hash_of(body), parse_body(url, body), seed_for(0, body[field]))
                    except RequestError as error:
                        outcomes[index] = error
                if not service.busy:
                    break
                outcomes.update(service.step())
        ordered = (outcomes[index] for index in range(len(outcomes)))
        return [Result(error_body(each) if isinstance(each, RequestError) else each) for each in ordered]


def run(
    input: PathLike,
    output: PathLike,
    *,
    model: PathLike | None = None,
    revision: str | None = None,
    date: datetime.date | str | None = None,
    seed: int = 0,
    summary: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Summary:
    """Does what `isobatch run` does, with the same options. Running it again resumes."""
    engine_options, day = _options(options), _date(date)

    def load(name: str, commit: str | None) -> Service:
        log.info("Loading %s", name)
        return Service(name, commit, engine_options, day)

    job = _job(input, output, model, seed, summary, overwrite, progress)
    return run_job(replace(job, revision=revision), load)


def _job(
    input: PathLike,
    output: PathLike,
    model: PathLike | None,
    seed: int,
    summary: PathLike | None,
    overwrite: bool,
    progress: bool,
) -> Job:
    if type(seed) is not int or not -(2**63) <= seed < 2**63:
        raise SetupError(f"--seed is {excerpt(seed)}, but must be a whole number of at most 64 bits.")
    return Job(
        input=Path(input),
        output=Path(output),
        model=None if model is None else os.fspath(model),
        seed=seed,
        summary=None if summary is None else Path(summary),
        overwrite=overwrite,
        progress=progress,
    )


def _options(options: Json) -> EngineOptions:
    known = vars(EngineOptions())
    if unknown := options.keys() - known:
        raise SetupError(f"{min(unknown)} is not an engine option. They are {', '.join(known)}.")
    return EngineOptions(**options)


def _date(date: datetime.date | str | None) -> datetime.date:
    if isinstance(date, datetime.date):
        return datetime.date(date.year, date.month, date.day)
    try:
        return DEFAULT_DATE if date is None else datetime.date.fromisoformat(date)
    except (TypeError, ValueError) as error:
        raise SetupError(f"--date is {excerpt(date)}, but must be a date such as {DEFAULT_DATE}.") from error


def _as_json(body: Json) -> Json:
    """What a file would hold for this body, so that both routes are checked alike."""
    try:
        return cast(Json, msgspec.json.decode(json.dumps(body, allow_nan=False, default=_as_list)))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise RequestError(f"The request cannot be written as JSON: {error}.") from error


def _as_list(array: Any) -> Any:
    if not hasattr(array, "tolist"):
        raise TypeError(f"it holds a value of type {type(array).__name__}")
    return array.tolist()
