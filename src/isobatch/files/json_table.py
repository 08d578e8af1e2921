"""Tables in JSON: an object on each line, or the objects of a list in one document."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from itertools import islice
from typing import Any

import msgspec

from isobatch.errors import RequestError, SetupError, excerpt
from isobatch.files.json_lines import MAX_DEPTH, deeper_than, line_bytes, parse_object
from isobatch.files.reading import Reading
from isobatch.files.shard import BAD_TEXT, MARK_ERRORS, Shard
from isobatch.files.table import TableRow, missing_column

SAMPLED_ROWS = 1000
MAX_DOCUMENT_BYTES = 256 << 20
# Numbers keep the digits that they were written with.
_DECODER = msgspec.json.Decoder(float_hook=Decimal)
_ESCAPE = re.compile(r"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w)|.)", re.IGNORECASE)


class JsonTable:
    def __init__(self, shard: Shard, wanted: Sequence[str], reading: Reading) -> None:
        self.shard, self.is_ragged, self._salvages = shard, True, reading.rules.salvages
        records, opening = reading.records, shard.opening
        self._path = records.split(".") if records else []
        first_line = opening.partition("\n")[0].strip()
        self._is_document = bool(records) or opening.startswith("[") or first_line[-1:] in ("{", "[")
        with closing(self.rows()) as rows:  # type: ignore[type-var]
            head = list(islice(rows, SAMPLED_ROWS))
        if not head:
            raise SetupError(f"{shard} has no rows.")
        if all(row.problem for row in head):
            place, _, problem, advice = head[0]
            raise SetupError(f"{shard} is not a table in JSON. {place.capitalize()}: {problem}{advice}")
        self.columns = list(dict.fromkeys(name for row in head for name in row.cells))
        self.is_batch = any(
            "custom_id" in row.cells and isinstance(row.cells.get("body"), dict) for row in head
        )
        if not self.is_batch and not (wanted and set(wanted) <= set(self.columns)):
            error = missing_column(shard, wanted, self.columns)
            lists = [".".join([*self._path, *path]) for path in _lists_in(head[0].cells)]
            raise (
                SetupError(f"{error} --records can take the rows from {' or '.join(lists)}.")
                if lists
                else error
            )

    def rows(self, only: Sequence[str] | None = None) -> Iterator[TableRow]:
        if self._is_document:
            for number, item in enumerate(self._descend(self._document(), self._path, {}), 1):
                if not isinstance(item, dict):
                    yield TableRow(f"record {number}", {}, f"{excerpt(item)} is not a JSON object.")
                elif item or self._salvages:
                    yield TableRow(f"record {number}", item)
            return
        for number, line in self.shard.lines("\n"):
            if line.strip():
                yield TableRow(f"line {number}", *self._parse(line))

    def _parse(self, line: str) -> tuple[dict[str, Any], str | None, str]:
        try:
            return parse_object(line_bytes(self._mended(line)), _DECODER), None, ""
        except RequestError as error:
            if BAD_TEXT not in line:
                return {}, str(error), ""
            cells = self._parse(line.replace(BAD_TEXT, "\ufffd"))[0] if self._salvages else {}
            return cells, str(error), self.shard.encoding_advice(str(error))

    def _mended(self, text: str) -> str:
        return _without_half_characters(_strict(text)) if self._salvages else _strict(text)

    def _document(self) -> Any:
        with self.shard.open() as file:
            data = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(data) > MAX_DOCUMENT_BYTES:
            limit = MAX_DOCUMENT_BYTES >> 20
            raise SetupError(f"{self.shard} is one JSON document of over {limit} MiB. Save it as JSONL.")
        text = data.decode(self.shard.encoding, MARK_ERRORS).removeprefix("\ufeff")
        if (bad := text.find(BAD_TEXT)) >= 0:
            line = text.count("\n", 0, bad) + 1
            problem = f"{self.shard}, line {line}: The text is not valid {self.shard.encoding}."
            raise SetupError(problem + self.shard.encoding_advice(problem))
        try:
            document = _DECODER.decode(self._mended(text))
            if not deeper_than(document, MAX_DEPTH):
                return document
        except (msgspec.MsgspecError, UnicodeError, ArithmeticError) as error:
            raise SetupError(
                f"{self.shard} is neither one JSON document nor an object on each line: {error}."
            ) from error
        except RecursionError:
            pass
        raise SetupError(f"{self.shard} is nested more than {MAX_DEPTH} deep.")

    def _descend(self, value: Any, path: list[str], outer: dict[str, Any]) -> Iterator[Any]:
        """A record also gets the plain fields of the objects around it."""
        for item in value if isinstance(value, list) else [value]:
            if not path:
                yield outer | item if isinstance(item, dict) else item
            elif isinstance(item, dict) and path[0] in item:
                plain = {name: cell for name, cell in item.items() if not isinstance(cell, dict | list)}
                yield from self._descend(item[path[0]], path[1:], outer | plain)
            else:
                keys = ", ".join(map(excerpt, islice(item, 20))) if isinstance(item, dict) else "no keys"
                raise SetupError(f"--records names {excerpt(path[0])}, but {self.shard} has {keys} there.")


def _strict(text: str) -> str:
    """Python writes NaN and Infinity, which JSON lacks. They become null."""
    if "NaN" not in text and "Infinity" not in text:
        return text
    return re.sub(r'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity', lambda found: found[1] or "null", text)


def _without_half_characters(text: str) -> str:
    """Text that was cut inside an emoji ends in a lone surrogate. It becomes U+FFFD, as on a screen."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPE.sub(lambda found: "\\ufffd" if found[1] else found[0], text)


def _lists_in(cells: dict[str, Any]) -> Iterator[list[str]]:
    for name, cell in islice(cells.items(), 20):
        if isinstance(cell, list) and cell and isinstance(cell[0], dict):
            yield [name]
            yield from ([name, *path] for path in _lists_in(cell[0]))
