"""What is asked of a table's rows: the request that each becomes, and the result that is kept."""

import json
import logging
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec

from isobatch.errors import TOO_LONG, RequestError, SetupError, excerpt, need_extra
from isobatch.files.table import binary_problem, cell_text
from isobatch.jobs.inputs.examples import Example
from isobatch.jobs.inputs.image_cells import ImageCell, ImageCells
from isobatch.jobs.inputs.table_spec import TableSpec
from isobatch.jobs.packing.probe import Probe
from isobatch.jobs.rows import Row
from isobatch.protocol.bodies import (
    Body,
    ImagePart,
    ImageUrl,
    Message,
    NamedSchema,
    ResponseFormat,
    RowBody,
    RowClassifyBody,
    RowEmbeddingBody,
    TableBody,
    TextPart,
)
from isobatch.protocol.conventions import CURRENT, Conventions
from isobatch.protocol.dialects.thinking import SWITCHES
from isobatch.protocol.hashing import hash_of, seed_for
from isobatch.protocol.origin import Origin
from isobatch.protocol.pooling_prompts import CUTTING
from isobatch.protocol.processor import Processor
from isobatch.protocol.prompts import DOES, prompts_of
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service

# Without --max-tokens, a row that never ends stops here rather than at the end of a long context.
LONGEST_ANSWER = 1024


OPTION_FOR = {"embed": "--embed", "classify": "--classify"}
Cell = str | list[ImageCell]
_CELLS = msgspec.json.Decoder(list[Cell])

log = logging.getLogger(__name__)


class TableTask:
    def __init__(
        self, spec: TableSpec, seed: int, conventions: Conventions = CURRENT, images: ImageCells | None = None
    ) -> None:
        """Without `images`, every cell is text."""
        self.conventions, self._images = conventions, images
        self._labels = spec.wording.labels(spec.labels)
        self._templates = spec.templates()
        self.columns = self._templates[-1].columns
        self.spec = spec
        self.seed = seed
        self._format = ResponseFormat("text")
        if spec.schema:
            self._format = ResponseFormat("json_schema", NamedSchema(schema=json.loads(spec.schema)))

    def row(
        self, line: int, place: str, cells: Mapping[str, Any], problem: str | None = None, advice: str = ""
    ) -> Row:
        if not problem and (lacking := [name for name in self.columns if name not in cells]):
            problem = f"The row has no {excerpt(lacking[0])}."
        try:
            shown = [] if problem else [self._cell(name, cells[name]) for name in self.columns]
        except RequestError as error:
            shown, problem = [], str(error)
        if not problem and not "".join(texts := _texts(shown)).strip():
            problem = "Every cell that the prompt uses is empty."
        if problem:
            return Row(
                line,
                place,
                None,
                hash_of(problem),
                problem=RequestError(problem + advice, code="invalid_row"),
            )
        answer = (
            0 if self.spec.labels or self.spec.use != "generate" else self.spec.max_tokens or LONGEST_ANSWER
        )
        digests = [image.digest for cell in shown if not isinstance(cell, str) for image in cell]
        # Rows with the same images share their work, so they are planned side by side.
        prompt = "".join([*digests, *(template.fill(texts) for template in self._templates)])
        key = hash_of([texts, digests] if digests else texts)
        return Row(
            line,
            place,
            key,
            key,
            msgspec.json.encode(shown),
            outline={"prompt": prompt, "max_tokens": answer},
        )

    def _cell(self, name: str, value: object) -> Cell:
        if self._images:
            if images := self._images.read(name, value):
                if self.spec.pack or self.spec.use != "generate":
                    raise RequestError(
                        f"The column {excerpt(name)} has an image, and this job takes only text."
                    )
                return images
            if problem := binary_problem({name: value}):
                raise RequestError(problem)
        # A line break inside a cell is the same break however the file was saved.
        return cell_text(value).replace("\r\n", "\n")

    def check_model(self, model: str, processor: Processor) -> None:
        """What can be refused without the weights."""
        spec, uses, images = self.spec, processor.uses, self._images or ImageCells()
        if spec.use not in uses:
            needs = (
                f"needs {OPTION_FOR[uses[0]]}"
                if uses[0] in OPTION_FOR
                else f"cannot take {OPTION_FOR[spec.use]}"
            )
            raise SetupError(f"{model} {DOES[uses[0]]}, so it {needs}.")
        if spec.classify and spec.pair is None and processor.pooling and processor.pooling.verdict:
            raise SetupError(f"{model} scores a query and a document, so it needs --pair.")
        if spec.embed and spec.prompt_name is None and (pooling := processor.pooling):
            names = ", ".join(name for name, prompt in pooling.prompts.items() if prompt)
            if names and not pooling.default_prompt:
                log.warning("%s has prompts, and gets none without --prompt-name: %s.", model, names)
        for column in images.columns[:1]:
            holds = f"The column {excerpt(column)} holds images or other bytes"
            if not processor.vision:
                raise SetupError(f"{holds}, and {model} reads only text. {processor.no_vision}".strip())
            if spec.pack:
                raise SetupError(f"{holds}, which --pack cannot take.")
            need_extra("A column of images", "images", "PIL")
        for column in images.named if processor.vision else ():
            log.warning(
                "The model gets %s as text. To show it those files, give --image-folder.", excerpt(column)
            )

    def check(self, service: Service) -> None:
        self.check_model(service.model, service.processor)
        try:
            service.prepare(
                self.body(["a"] * len(self.columns)), Origin(None, 0, conventions=self.conventions)
            )
        except RequestError as error:
            hint = " Give fewer or shorter --examples." * (
                error.code == TOO_LONG and bool(self.spec.examples)
            )
            raise SetupError(str(error).replace("response_format", "The schema", 1) + hint) from error
        if self.spec.guard:
            Probe.of(self.spec.guard).check(service, self.spec.prompt)

    def request(self, row: Row, processor: Processor) -> tuple[Body, int]:
        return self.request_of(_CELLS.decode(row.data), processor)

    def request_of(self, cells: Sequence[Cell], processor: Processor) -> tuple[Body, int]:
        fit = self._fit if self.spec.use == "generate" else self._fit_pooled
        body, spec = fit(cells, processor), self.spec
        if isinstance(body, RowBody) and processor.dialect.think and spec.thinking and not spec.labels:
            body.notes["thinks"] = True
        return body, seed_for(self.seed, self._templates[0].fill(_texts(cells)))

    def result(self, row: Row, outcome: Json | RequestError) -> Json | RequestError:
        if isinstance(outcome, RequestError):
            hint = " --truncate cuts the cells to fit." * (
                outcome.code == TOO_LONG and not self.spec.truncate
            )
            return RequestError(
                f"{str(outcome).removesuffix(CUTTING)}{hint}", outcome.param, outcome.code, outcome.status
            )
        if self.spec.embed:
            answer = {"output": outcome["data"][0]["embedding"], "finish_reason": "stop"}
        elif self.spec.classify:
            answer = self._class_of(outcome["data"][0]) | {"finish_reason": "stop"}
        elif shares := outcome.get("shares"):
            answer = {"output": shares.label, "finish_reason": "stop", "probabilities": shares.probabilities}
            answer |= {"label_mass": shares.mass} if self.spec.reports_mass else {}
        else:
            choices, texts = outcome["choices"], [each["message"]["content"] for each in outcome["choices"]]
            cut = [each["message"] for each in choices if each["finish_reason"] == "length"]
            if self.conventions.dialects and any("reasoning_content" in m and not m["content"] for m in cut):
                problem = "The thought left no room for an answer. Raise --max-tokens, or give --no-thinking."
                return RequestError(problem, code="invalid_output")
            answer = {
                "output": texts if texts[1:] else texts[0],
                "finish_reason": "length" if cut else "stop",
            }
        answer |= {name: outcome[name] for name in ("flagged", "truncated") if name in outcome}
        usage = {name: outcome["usage"].get(name, 0) for name in ("prompt_tokens", "completion_tokens")}
        # A later run with other limits goes by these.
        notes = {"cramped": True} if "cramped" in outcome else {}
        if "thinks" in outcome:
            usage["reasoning_tokens"] = outcome["usage"]["completion_tokens_details"]["reasoning_tokens"]
        return {"place": row.place, "choices": [answer], "usage": usage} | notes

    def _class_of(self, item: Json) -> Json:
        """The scores are in the order of the classes, which give them their names when they are written."""
        if item["num_classes"] == 1:
            return {"output": item["probs"][0]}
        return {"output": item["label"], "scores": item["probs"]}

    def _content(self, cells: Sequence[Cell], opens: bool) -> str | list[TextPart | ImagePart]:
        """Only the turn that `opens` the chat has the lines before the first cell's."""
        pieces = [self.spec.wording.instruction * opens, *self._templates[0].pieces(cells)]
        if not opens:
            pieces[1] = self._templates[0].texts[0].rpartition("\n")[2]
        if all(isinstance(cell, str) for cell in cells):
            return "".join(_texts(pieces))
        parts: list[TextPart | ImagePart] = []
        for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
            if is_text:
                parts.append(TextPart("".join(_texts(list(run)))))
            else:
                images = (image for cell in run if not isinstance(cell, str) for image in cell)
                parts += [ImagePart(ImageUrl(image.data_url(), self.spec.image_detail)) for image in images]
        return parts

    def body(self, cells: Sequence[Cell], earlier: Sequence[Example] = ()) -> TableBody:
        """`earlier` rows follow the examples."""
        spec = self.spec
        if spec.use != "generate":
            text, *pair = (template.fill(_texts(cells)) for template in self._templates)
            shared: Json = {"input": text, "prompt_name": spec.prompt_name, "instruction": spec.system}
            shared["truncate_prompt_tokens"] = -1 if spec.truncate else None
            if spec.embed:
                return RowEmbeddingBody(encoding_format="base64", **shared)
            return RowClassifyBody(text_pair=pair[0] if pair else None, **shared)
        system = [] if spec.system is None else [Message("system", spec.system)]
        turns: list[Message] = []
        for shown, answer in (*spec.examples, *earlier):
            turns += Message("user", self._content(shown, not turns)), Message("assistant", answer)
        return RowBody(
            messages=[*system, *turns, Message("user", self._content(cells, not turns))],
            labels=self._labels,
            response_format=self._format,
            max_tokens=spec.max_tokens,
            longest_answer=LONGEST_ANSWER,
            temperature=spec.temperature,
            top_p=spec.top_p,
            top_k=spec.top_k,
            n=spec.n,
            repetition_penalty=spec.repetition_penalty,
            stop=list(spec.stop),
            chat_template_kwargs={} if spec.thinking and not spec.labels else dict.fromkeys(SWITCHES, False),
        )

    def _fit_pooled(self, cells: Sequence[Cell], processor: Processor) -> Body:
        body = self.body(cells)
        body.prompts = prompts_of(body, processor)
        body.notes = {"truncated": True} if self.spec.reports_cuts and body.prompts[0].cut else {}
        return body

    def _fit(self, cells: Sequence[Cell], processor: Processor) -> Body:
        """--truncate takes from the ends of the longest cells, so that the prompt's own words stay."""
        spec = self.spec

        def within(characters: int) -> tuple[RowBody, int]:
            """The body with cells cut to that length, and the room that it leaves for the answer."""
            body = self.body([cell[:characters] if isinstance(cell, str) else cell for cell in cells])
            assert isinstance(body, RowBody)
            try:
                body.prompts = prompts_of(body, processor)
            except RequestError as error:
                if error.code != TOO_LONG:
                    raise
                return body, 0
            return body, body.prompts[0].max_tokens

        needed = 1 if spec.max_tokens or spec.labels else least_answer(processor.context)
        longest = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
        low, high = 0, longest
        whole, room = within(high)
        if room < needed and spec.wording.reserves_answer and (bare := within(1)[0].prompts):
            # Where the prompt's own words leave little, the cells get half of that.
            needed = min(needed, max((processor.context - len(bare[0].tokens)) // 2, 1))
        if room >= (needed if spec.wording.reserves_answer else 1):
            return whole
        if not spec.truncate:
            whole.notes = {"cramped": True}  # If --truncate is added later, the row must run again.
            return whole
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if within(middle)[1] >= needed else (low, middle)
        body, _ = within(max(low, 1))
        body.notes = {"truncated": True} if spec.reports_cuts and longest > 1 else {}
        return body


def least_answer(context: int) -> int:
    """The room that a row must leave without --max-tokens."""
    return min(LONGEST_ANSWER, context // 4)


def _texts(cells: Sequence[Cell]) -> list[str]:
    """With digests in place of images."""
    return [cell if isinstance(cell, str) else " ".join(image.digest for image in cell) for cell in cells]
