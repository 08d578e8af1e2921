"""One sheet of an Excel workbook. A formula counts as the value that was saved with it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import openpyxl

from isobatch.errors import SetupError, excerpt
from isobatch.files.places import reason
from isobatch.files.shard import Shard
from isobatch.files.table import (
    HEAD_ROWS,
    Header,
    TableRow,
    cell_text,
    check_header,
    likeliest,
    missing_column,
)

MAX_UNPACKED_BYTES = 2 << 30


class Workbook:
    def __init__(self, shard: Shard, wanted: Sequence[str], sheet: str | None) -> None:
        self.shard = shard
        with self._opened() as book:
            if sheet is not None and sheet not in book.sheetnames:
                names = ", ".join(map(excerpt, book.sheetnames))
                raise SetupError(f"{shard} has no sheet {excerpt(sheet)}. Its sheets are {names}.")
            shown = [each for each in book.worksheets if each.sheet_state == "visible"]
            tried = {
                each.title: [
                    Header(number, list(map(cell_text, values)), wanted)
                    for number, values in islice(_values(each), HEAD_ROWS)
                ]
                for each in (shown if sheet is None else [book[sheet]])
            }
        fitting = [name for name, headers in tried.items() if any(header.fits for header in headers)]
        if not fitting:
            raise missing_column(shard, wanted, max(map(likeliest, tried.values()), key=len, default=[]))
        if len(fitting) > 1:
            names = ", ".join(map(excerpt, fitting))
            raise SetupError(f"{shard} has these columns on the sheets {names}. Choose one with --sheet.")
        self._sheet = fitting[0]
        self._header = next(header for header in tried[self._sheet] if header.fits)
        check_header(shard, "row", self._header, tried[self._sheet])
        self.columns = self._header.columns(shard, "row")

    def rows(self, only: Sequence[str] | None = None) -> Iterator[TableRow]:
        with self._opened() as book:
            for number, values in _values(book[self._sheet]):
                if number > self._header.number and any(cell_text(value).strip() for value in values):
                    cells = dict.fromkeys(self.columns) | dict(zip(self.columns, values, strict=False))
                    # A note beside the table gets a column too, so that it is not lost.
                    for i, value in list(enumerate(values, 1))[len(self.columns) :]:
                        name = f"column {i}"
                        while name in self.columns:
                            name += "_"
                        cells |= {} if value is None else {name: value}
                    yield TableRow(f"row {number}", cells)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with self.shard.open() as file:
            try:
                if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
                    raise SetupError(
                        f"{self.shard} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV."
                    )
                with warnings.catch_warnings(action="ignore"):  # They are about styles and charts.
                    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
                with closing(book):
                    yield book
            except (SetupError, MemoryError):
                raise
            except Exception as error:  # The library lets the errors of zip, XML and numbers through.
                raise SetupError(
                    f"{self.shard} is a zip archive, but no readable .xlsx: {reason(error)}"
                ) from error


def _values(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # Some programs declare a wrong size.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, list(map(_value, cells))


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # A code that is shown as 007.
        return str(value).zfill(len(cell.number_format))
    if (
        isinstance(value, datetime.datetime)
        and value.time() == datetime.time()
        and "h" not in cell.number_format
    ):
        return value.date()
    return value
