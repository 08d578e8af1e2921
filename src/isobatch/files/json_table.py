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
from isobatch.files.shard import Shard
from isobatch.files.table import TableRow, missing_column

SAMPLED_ROWS = 1000
MAX_DOCUMENT_BYTES = 256 << 20
# Numbers keep the digits that they were written with.
_DECODER = msgspec.json.Decoder(float_hook=Decimal)


class JsonTable:
    def __init__(self, shard: Shard, wanted: Sequence[str], records: str | None) -> None:
        self.shard = shard
        self._encoding = shard.declared_encoding or "utf-8"
        self._path = records.split(".") if records else []
        opening = shard.start.decode(self._encoding, "ignore").lstrip("\ufeff \t\r\n")
        first_line = opening.partition("\n")[0].strip()
        self._is_document = bool(records) or opening.startswith("[") or first_line[-1:] in ("{", "[")
        with closing(self.rows()) as rows:  # type: ignore[type-var]
            head = list(islice(rows, SAMPLED_ROWS))
        if not head:
            raise SetupError(f"{shard} has no rows.")
        if all(row.problem for row in head):
            raise SetupError(
                f"{shard} is not a table in JSON. {head[0].place.capitalize()}: {head[0].problem}"
            )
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
                elif item:
                    yield TableRow(f"record {number}", item)
            return
        for number, line in self.shard.lines(self._encoding, "\n"):
            if line.strip():
                try:
                    row = TableRow(f"line {number}", parse_object(line_bytes(_strict(line)), _DECODER))
                except RequestError as error:
                    row = TableRow(f"line {number}", {}, str(error))
                yield row

    def _document(self) -> Any:
        with self.shard.open() as file:
            data = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(data) > MAX_DOCUMENT_BYTES:
            limit = MAX_DOCUMENT_BYTES >> 20
            raise SetupError(f"{self.shard} is one JSON document of over {limit} MiB. Save it as JSONL.")
        try:
            document = _DECODER.decode(_strict(data.decode(self._encoding).removeprefix("\ufeff")))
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


def _lists_in(cells: dict[str, Any]) -> Iterator[list[str]]:
    for name, cell in islice(cells.items(), 20):
        if isinstance(cell, list) and cell and isinstance(cell[0], dict):
            yield [name]
            yield from ([name, *path] for path in _lists_in(cell[0]))
