"""Reading an OpenAI Batch file, a line at a time."""

import codecs
import re
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from isobatch.errors import RequestError, SetupError, excerpt
from isobatch.protocol.bodies import ChatBody, CompletionBody, parse_body
from isobatch.protocol.service import hash_of

MAX_LINE_BYTES = 16 << 20
MAX_ID_CHARACTERS = 1024
MAX_DEPTH = 64
SAMPLED_ROWS = 1000
FIELDS = {"custom_id", "method", "url", "body"}
FOREIGN = {
    codecs.BOM_UTF16_LE: "is UTF-16. Save it as UTF-8",
    codecs.BOM_UTF16_BE: "is UTF-16. Save it as UTF-8",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"PK\x03\x04": "is a zip archive or a spreadsheet, not a Batch file",
    b"PAR1": "is a Parquet file, not a Batch file",
}


class Line(NamedTuple):
    number: int
    offset: int
    data: bytes
    """Cut off just past MAX_LINE_BYTES."""


@dataclass(frozen=True)
class Row:
    custom_id: str | None
    key: str
    """A hash of what the row asks, which does not follow its spacing or its place in the file."""
    fields: dict[str, Any]
    problem: RequestError | None = None
    """Why the line is not a request at all."""

    @property
    def model(self) -> str | None:
        body = self.fields.get("body")
        model = body.get("model") if isinstance(body, dict) else None
        return model if isinstance(model, str) and model else None

    def request(self) -> ChatBody | CompletionBody:
        if unknown := self.fields.keys() - FIELDS:
            name = min(unknown)[:80]
            raise RequestError(f"{name} is not a field of a batch line.", name, "unsupported_parameter")
        for name in ("url", "body"):
            if name not in self.fields:
                raise RequestError(f"{name} is required.", name, "missing_required_parameter")
        if (method := self.fields.get("method", "POST")) != "POST":
            raise RequestError(f"method is {excerpt(method)}, but must be POST.", "method")
        return parse_body(self.fields["url"], self.fields["body"])


class BatchFile:
    def __init__(self, path: Path) -> None:
        """Refuses a file that is plainly something else."""
        self.path = path
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise SetupError(f"{path} is not a regular file. A job must be able to read its input again.")
            with path.open("rb") as file:
                start = file.read(4)
            for mark, complaint in FOREIGN.items():
                if start.startswith(mark):
                    raise SetupError(f"{path} {complaint}.")
            self.size = status.st_size
            self._models = self._sample()
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from error

    def usual_model(self) -> str:
        """The model that most of the first rows name, so that one misspelt row fails alone."""
        if not self._models:
            raise SetupError(f"The rows of {self.path} name no model. Give one with --model.")
        return min(self._models, key=lambda model: (-self._models[model], model))

    def lines(self) -> Iterator[Line]:
        """Every line that is not blank."""
        with self.path.open("rb") as file:
            offset = number = 0
            while data := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                size = len(data) + (0 if data.endswith(b"\n") else _skip_line(file))
                # Files that were joined together have a byte order mark at the start of any line.
                if len(data) > MAX_LINE_BYTES or data.removeprefix(codecs.BOM_UTF8).strip():
                    yield Line(number, offset, data)
                offset += size

    def _sample(self) -> Counter[str]:
        models: Counter[str] = Counter()
        first: tuple[Line, Row] | None = None
        recognised = False
        for line in islice(self.lines(), SAMPLED_ROWS):
            row = parse_row(line.data)
            first = first or (line, row)
            recognised |= bool(row.fields.keys() & {"custom_id", "body"})
            models.update([row.model] if row.model else [])
        if first is None:
            raise SetupError(f"{self.path} has no rows.")
        if not recognised:
            raise SetupError(
                f"{self.path} is not an OpenAI Batch file, in which each line is a JSON object with "
                f"custom_id, url and body. Line {first[0].number}: {first[1].problem}"
            )
        return models


def parse_row(data: bytes) -> Row:
    def unreadable(message: str, code: str = "invalid_json_line") -> Row:
        # The error's record should still carry the id, if one can be made out.
        return Row(_find_id(data), hash_of(data.strip()), {}, RequestError(message, code=code))

    if len(data) > MAX_LINE_BYTES:
        return unreadable(
            f"The line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.", "line_too_long"
        )
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
        too_deep = _deeper_than(fields, MAX_DEPTH)
    except UnicodeError:
        return unreadable("The line is not valid UTF-8.")
    except msgspec.MsgspecError as error:
        if re.search(rb"}\r{", data):
            return unreadable("Lines end in a bare carriage return. Save the file with LF or CRLF.")
        return unreadable(f"The line is not valid JSON: {str(error).removeprefix('JSON is malformed: ')}.")
    except RecursionError:
        too_deep = True
    if too_deep:
        return unreadable(f"The line is nested more than {MAX_DEPTH} deep.")
    if not isinstance(fields, dict):
        return unreadable("The line is not a JSON object.")
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_CHARACTERS:
        found = f"is {excerpt(custom_id)}" if "custom_id" in fields else "is missing"
        message = f"custom_id {found}, but must be a string of 1 to {MAX_ID_CHARACTERS:,} characters."
        return Row(None, hash_of(fields), fields, RequestError(message, "custom_id", "invalid_custom_id"))
    return Row(custom_id, hash_of(fields), fields)


def _deeper_than(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return True


def _find_id(data: bytes) -> str | None:
    found = re.search(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,%d}")' % MAX_ID_CHARACTERS, data)
    try:
        return msgspec.json.decode(found[1], type=str) if found else None
    except (msgspec.MsgspecError, UnicodeError):
        return None


def _skip_line(file: BinaryIO) -> int:
    size = 0
    while piece := file.readline(1 << 20):
        size += len(piece)
        if piece.endswith(b"\n"):
            break
    return size
