"""A model that stays loaded, for requests, jobs and data frames."""

import datetime
import json
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from isobatch.api.result import Result
from isobatch.arguments import PathLike, date_of, engine_options, job_of, path_of
from isobatch.backends import executor_of, open_service
from isobatch.engine.feeding import drain
from isobatch.errors import RequestError, SetupError, os_errors
from isobatch.files.frame import Frame
from isobatch.files.json_lines import MAX_DEPTH, deeper_than
from isobatch.files.places import JOURNAL, Place
from isobatch.jobs.comparison import Comparison, compared, jobs_to_compare, output_for
from isobatch.jobs.executor import Executor
from isobatch.jobs.job import Finished, Job, run_job, write_summary
from isobatch.jobs.summary import Summary
from isobatch.kernels.numerics import numerics_of
from isobatch.loading.options import EngineOptions
from isobatch.protocol.bodies import (
    CHAT_URL,
    CLASSIFY_URL,
    COMPLETIONS_URL,
    EMBEDDINGS_URL,
    RERANK_URL,
    json_schema_of,
    parse_body,
)
from isobatch.protocol.hashing import hash_of, seed_for
from isobatch.protocol.responses import Json, error_body
from isobatch.protocol.service import Service

log = logging.getLogger(__name__)

AnyFrame = TypeVar("AnyFrame")
Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A loaded model, from the Hub, a folder or a GGUF file. Use it from one thread at a time.

    `options` are the engine options of the command line, such as precision, threads and expert_memory.
    `date` is what chat templates are told the date is.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        revision: str | None = None,
        date: datetime.date | str | None = None,
        **options: Any,
    ) -> None:
        self._model, self._options, self._date = os.fspath(model), engine_options(options), date_of(date)
        self._service = self._open(revision, self._options)
        self._journals: str | None = None
        self.summary: Summary | None = None
        """That of the latest job."""

    @property
    def classes(self) -> tuple[str, ...]:
        """A classifier's labels."""
        return self._service.processor.classes

    def generate(self, prompts: Prompt | Iterable[Prompt], **fields: Any) -> list[Result]:
        """Continues each prompt, given as text or token ids. `fields` are those of /v1/completions."""
        return self._answer(COMPLETIONS_URL, "prompt", (fields | {"prompt": p} for p in _each(prompts)))

    def embed(self, texts: Prompt | Iterable[Prompt], **fields: Any) -> list[Result]:
        """Embeds each text, with an embedding model. `fields` are those of /v1/embeddings."""
        return self._answer(EMBEDDINGS_URL, "input", (fields | {"input": text} for text in _each(texts)))

    def classify(self, texts: str | Iterable[str | tuple[str, str]], **fields: Any) -> list[Result]:
        """Classifies each text, or each pair of texts. `fields` are those of /classify."""

        def body(item: Any) -> Json:
            paired = isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)
            return fields | ({"input": item[0], "text_pair": item[1]} if paired else {"input": item})

        return self._answer(CLASSIFY_URL, "input", map(body, _each(texts)))

    def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> Result:
        """Orders the documents by how well they answer the query. `fields` are those of /v1/rerank."""
        given = {"query": query, "documents": list(_each(documents))}
        return self._answer(RERANK_URL, "query", [fields | given])[0]

    def chat(self, conversations: Messages | Iterable[Messages], **fields: Any) -> list[Result]:
        """Answers one list of messages, or several. `fields` are those of /v1/chat/completions."""
        given = [conversations] if isinstance(conversations, str | Mapping) else list(conversations)
        each = [given] if given and isinstance(given[0], Mapping) else given
        return self._answer(CHAT_URL, "messages", (fields | {"messages": messages} for messages in each))

    def run(self, input: PathLike, output: PathLike, **options: Any) -> Summary:
        """Does what `isobatch.run` does, on this model whichever the rows name."""
        return self._finish(self._job(path_of(input), options), path_of(output)).summary

    def map(
        self, frame: AnyFrame, prompt: str | None = None, *, journal: PathLike | None = None, **options: Any
    ) -> AnyFrame:
        """Asks a question of each row of a data frame, and gives the same kind of frame with more columns.

        It takes the options of a table. Finished rows are never computed again: they are kept as long as this
        object, or for good in the folder `journal`. `summary` then has the job's totals.
        """
        job = self._job(_frame(frame), options | {"prompt": prompt})
        return cast(AnyFrame, self._finish(job, self._journal_of(job, journal)).frame)

    def compare(
        self,
        rows: Any,
        prompts: Mapping[str, str],
        output: PathLike | None = None,
        *,
        journal: PathLike | None = None,
        **options: Any,
    ) -> Comparison:
        """Scores each of the named prompts against `gold`, on a frame or a file.

        A file's results go to `output`, with the prompt's name before its suffix.
        """
        in_file = isinstance(rows, str | os.PathLike)
        if in_file != (output is not None) or (in_file and journal is not None):
            raise SetupError("A file needs an output and no journal, and a frame takes no output.")
        summary, found = options.pop("summary", None), {}
        for name, job in jobs_to_compare(
            path_of(rows) if in_file else _frame(rows), prompts, options, self._job
        ).items():
            log.info("Running %s", name)
            done = self._finish(
                job, output_for(path_of(output), name) if in_file else self._journal_of(job, journal)
            )
            assert done.evaluation
            found[name] = done.summary, done.evaluation.verdicts
        if summary:
            write_summary({name: each for name, (each, _) in found.items()}, Path(summary))
        return compared(found)

    def _job(self, input: Place | Frame, options: dict[str, Any]) -> Job:
        return job_of(input, self._service.model, None, options, self._options)

    def _journal_of(self, job: Job, folder: PathLike | None) -> Place:
        """Each question has its own, so that no call is refused for what an earlier one asked."""
        if folder is None and self._journals is None:
            self._journals = tempfile.mkdtemp(prefix="isobatch-")
            weakref.finalize(self, shutil.rmtree, self._journals, ignore_errors=True)
        if (place := path_of(self._journals if folder is None else folder)).filesystem:
            raise SetupError(f"journal is {place}, but must be a folder on this machine.")
        path = Path(place.path)
        with os_errors(f"journal is {path}, which cannot be used as a folder"):
            path.mkdir(parents=True, exist_ok=True)
        # What a release may change is left out, since a stored job keeps its own.
        parts = {"seed": job.seed} | (job.spec.parts() if job.spec else {}) | self._service.identity
        asked = {
            name: part
            for name, part in parts.items()
            if name not in ("max_tokens", "wording", "numerics", "grammar")
        }
        return Place(str(path / f"{hash_of(asked)}{JOURNAL}"))

    def _finish(self, job: Job, output: Place) -> Finished:
        service = self._service

        def open_executor(_name: str, _commit: str | None, parts: Json) -> Executor:
            precision = service.identity["precision"]
            if precision == "native" and parts.get("precision") == "bf16":  # What `auto` was in version 1.
                precision = "bf16"
            version = numerics_of(precision, parts.get("numerics")).version
            if version == service.identity["numerics"]:
                return executor_of(service)
            log.info("Loading %s again, with the numerics that the job began with", service.model)
            older = self._open(service.revision, replace(self._options, numerics_version=version))
            return executor_of(stack.enter_context(closing(older)))

        with ExitStack() as stack:
            done = run_job(job, output, open_executor)
        self.summary = done.summary
        return done

    def _open(self, revision: str | None, options: EngineOptions) -> Service:
        return open_service(self._model, revision, options, self._date)

    def _answer(self, url: str, field: str, bodies: Iterable[Json]) -> list[Result]:
        """A body's seed comes from its `field`, if it names none."""
        service = self._service
        outcomes: dict[object, Json | RequestError] = {}

        def submit(numbered: tuple[int, Json]) -> None:
            index, given = numbered
            try:
                body = _as_json(given)
                if body.get("model") not in (
                    None,
                    *(names := [service.model, *filter(None, service.served)]),
                ):
                    raise RequestError(f"model is not {' or '.join(names)}, which is loaded.", "model")
                service.submit(index, hash_of(body), parse_body(url, body), seed_for(0, body[field]))
            except RequestError as error:
                outcomes[index] = error

        with service.cleared_on_error():
            for index, respond in drain(service, enumerate(bodies), submit):
                outcomes[index] = respond()
        ordered = (outcomes[index] for index in range(len(outcomes)))
        return [Result(error_body(each) if isinstance(each, RequestError) else each) for each in ordered]


def _frame(data: object) -> Frame:
    from isobatch.files.frames import frame_of  # pyarrow is slow to load.

    return frame_of(data)


def _each(prompts: Iterable[object]) -> Iterable[object]:
    ids = isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], int)
    return [prompts] if ids or isinstance(prompts, str) else prompts


def _as_json(body: Json) -> Json:
    """What a file would hold for this body, so that both routes are checked alike."""
    try:
        if isinstance(kind := body.get("response_format"), type):
            named = {"name": kind.__name__, "schema": json_schema_of(kind)}
            body = body | {"response_format": {"type": "json_schema", "json_schema": named}}
        fields: Json = msgspec.json.decode(json.dumps(body, allow_nan=False, default=_as_list))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise RequestError(f"The request cannot be written as JSON: {error}.") from error
    if deeper_than(fields, MAX_DEPTH):
        raise RequestError(f"The request is nested more than {MAX_DEPTH} deep.")
    return fields


def _as_list(array: Any) -> Any:
    if not hasattr(array, "tolist"):
        raise TypeError(f"it holds a value of type {type(array).__name__}")
    return array.tolist()
