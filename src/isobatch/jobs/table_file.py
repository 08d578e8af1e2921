"""Tables as a job's input: their rows, and the request that each becomes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from isobatch.errors import RequestError, SetupError, excerpt
from isobatch.files.places import Place
from isobatch.files.table import cell_text
from isobatch.files.tables import Reading, Tables
from isobatch.jobs.answers import answers_it
from isobatch.jobs.packing.probe import Probe
from isobatch.jobs.packing.rows import packed
from isobatch.jobs.question import Question
from isobatch.jobs.records import is_intact
from isobatch.jobs.rows import Row
from isobatch.jobs.template import Template
from isobatch.protocol.bodies import Body, EmbeddingBody, Message, NamedSchema, ResponseFormat, RowBody
from isobatch.protocol.language import Language
from isobatch.protocol.prompts import TOO_LONG, prompts_of
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service, hash_of, seed_for
from isobatch.protocol.thinking import SWITCHES

# Without --max-tokens, a row that never ends stops here rather than at the end of a long context.
LONGEST_ANSWER = 1024


def wrong_kind(model: str, language: Language) -> SetupError:
    if language.embeds:
        return SetupError(f"{model} is an embedding model, so it needs --embed.")
    return SetupError(f"{model} is not an embedding model, which --embed needs.")


class TableTask:
    def __init__(self, question: Question, seed: int) -> None:
        self.template = Template(question.prompt)
        self.question = question
        self.seed = seed
        self._format = ResponseFormat("text")
        if question.schema:
            self._format = ResponseFormat("json_schema", NamedSchema(schema=json.loads(question.schema)))

    def row(self, line: int, place: str, cells: Mapping[str, Any], problem: str | None = None) -> Row:
        # A line break inside a cell is the same break however the file was saved.
        texts = [cell_text(cells.get(name)).replace("\r\n", "\n") for name in self.template.columns]
        if not problem and (lacking := [name for name in self.template.columns if name not in cells]):
            problem = f"The row has no {excerpt(lacking[0])}."
        if not problem and not "".join(texts).strip():
            problem = "Every cell that the prompt uses is empty."
        if problem:
            return Row(line, place, None, hash_of(problem), problem=RequestError(problem, code="invalid_row"))
        answer = (
            0 if self.question.labels or self.question.embed else self.question.max_tokens or LONGEST_ANSWER
        )
        key, outline = hash_of(texts), {"prompt": self.template.fill(texts), "max_tokens": answer}
        return Row(line, place, key, key, msgspec.json.encode(texts), outline=outline)

    def check(self, service: Service) -> None:
        if service.language.embeds != self.question.embed:
            raise wrong_kind(service.model, service.language)
        try:
            service.check(self._body(self.template.fill(["a"] * len(self.template.columns))))
        except RequestError as error:
            raise SetupError(str(error).replace("response_format", "The schema", 1)) from error
        if self.question.guard:
            Probe.of(self.question.guard).check(service, self.question.prompt)

    def request(self, row: Row, language: Language) -> tuple[Body, int]:
        return self.request_of(msgspec.json.decode(row.data), language)

    def request_of(self, cells: list[str], language: Language) -> tuple[Body, int]:
        text = self.template.fill(cells)
        cut = self.question.truncate and not self.question.embed
        return self._cut(cells, language) if cut else self._body(text), seed_for(self.seed, text)

    def result(self, row: Row, outcome: Json | RequestError) -> Json | RequestError:
        if isinstance(outcome, RequestError):
            hint = " --truncate cuts the cells to fit." * (
                outcome.code == TOO_LONG and not self.question.truncate
            )
            return RequestError(f"{outcome}{hint}", outcome.param, outcome.code, outcome.status)
        if self.question.embed:
            answer = {"output": outcome["data"][0]["embedding"], "finish_reason": "stop"}
        else:
            (choice,) = outcome["choices"]
            answer = {"output": choice["message"]["content"], "finish_reason": choice["finish_reason"]}
            answer |= {name: choice[name] for name in ("probabilities", "flagged") if name in choice}
        usage = {name: outcome["usage"].get(name, 0) for name in ("prompt_tokens", "completion_tokens")}
        return {"place": row.place, "choices": [answer], "usage": usage}

    def _body(self, text: str) -> Body:
        question = self.question
        if question.embed:
            cut = -1 if question.truncate else None
            return EmbeddingBody(input=text, encoding_format="base64", truncate_prompt_tokens=cut)
        system = [] if question.system is None else [Message("system", question.system)]
        return RowBody(
            messages=[*system, Message("user", text)],
            labels=question.labels,
            response_format=self._format,
            max_tokens=question.max_tokens,
            longest_answer=LONGEST_ANSWER,
            temperature=question.temperature,
            stop=list(question.stop),
            chat_template_kwargs={}
            if question.thinking and not question.labels
            else dict.fromkeys(SWITCHES, False),
        )

    def _cut(self, cells: list[str], language: Language) -> Body:
        """Takes from the ends of the longest cells, so that the prompt's own words all stay."""

        def within(characters: int) -> Body:
            return self._body(self.template.fill([cell[:characters] for cell in cells]))

        def room(body: Body) -> int:
            assert isinstance(body, RowBody)
            try:
                body.prompts = prompts = prompts_of(body, language)
                return prompts[0].max_tokens
            except RequestError as error:
                if error.code != TOO_LONG:
                    raise
                return 0

        low, high = 0, max(map(len, cells))
        if room(whole := within(high)):
            return whole
        fixed = self.question.max_tokens or self.question.labels
        needed = 1 if fixed else min(LONGEST_ANSWER, language.context // 4)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if room(within(middle)) >= needed else (low, middle)
        return within(max(low, 1))


class TableFile:
    is_table = True

    def __init__(self, place: Place, question: Question, reading: Reading) -> None:
        self.name, self.question = str(place), question
        self._task = TableTask(question, 0)
        self.tables = Tables(place, self._task.template.columns, reading)
        self.shards = self.tables.shards
        self.constrained = question.schema is not None

    def trusts(self, record: bytes) -> bool:
        """The journal is ours, so a change is damage."""
        return is_intact(record) and answers_it(self.question, msgspec.json.decode(record))

    def rows(self) -> Iterator[Row]:
        task, size = self._task, self.question.pack
        read = enumerate(self.tables.rows(task.template.columns), 1)
        rows = (task.row(line, row.place, row.cells, row.problem) for line, row in read)
        return packed(rows, size) if size else rows
