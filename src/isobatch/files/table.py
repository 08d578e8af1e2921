"""What the readers of tables have in common: rows, cells and headers."""

import base64
import datetime
import difflib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from isobatch.errors import SetupError, excerpt
from isobatch.files.shard import Shard

log = logging.getLogger(__name__)

# How far down a header may be.
HEAD_ROWS = 50
JSON = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


class TableRow(NamedTuple):
    place: str
    cells: dict[str, Any]
    problem: str | None = None


class Table(Protocol):
    """A reader is made for the columns that a prompt uses, and refuses a file that lacks one."""

    shard: Shard
    columns: list[str]
    """In JSON, those of the first rows."""

    def rows(self, only: Sequence[str] | None = None) -> Iterator[TableRow]:
        """Every row that is not empty. Columns outside `only` may be left out."""


def cell_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for a gap.
        return ""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | float):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return msgspec.json.format(JSON.encode(value), indent=0).decode()


def missing_column(shard: Shard, wanted: Iterable[str], columns: Sequence[str]) -> SetupError:
    listed = ", ".join(excerpt(column, 60) for column in columns[:40]) + ", ..." * (len(columns) > 40)
    name = next((name for name in wanted if name not in columns), None)
    if name is None:
        return SetupError(f"{shard} is a table, so it needs --prompt. Its columns are {listed}.")
    folded = {column.casefold(): column for column in columns}
    close = difflib.get_close_matches(name.casefold(), folded, 1)
    hint = f" Did you mean {{{folded[close[0]]}}}?" if close else ""
    if not hint and not name.replace(" ", "_").isidentifier():
        hint = " Write {{ and }} for literal braces."
    return SetupError(f"{shard} has no column {excerpt(name)}. Its columns are {listed}.{hint}")


class Header:
    """The header of a grid of cells: the first row that names every column that the prompt uses."""

    def __init__(self, number: int, cells: Sequence[str], wanted: Sequence[str]) -> None:
        self.number = number
        self.cells = list(cells)
        while self.cells and not self.cells[-1].strip():  # Spreadsheets pad every row to the widest.
            self.cells.pop()
        self._keys = [cell.strip() if cell.strip() in wanted else cell for cell in self.cells]
        self.fits = bool(wanted) and set(wanted) <= set(self._keys)
        self.wanted = wanted
        self.names = {cell.strip() for cell in self.cells}

    def columns(self, shard: Shard, unit: str) -> list[str]:
        """Repeated names are numbered, as pandas numbers them."""
        counts = Counter(self._keys)
        if twice := [name for name in self.wanted if counts[name] > 1]:
            raise SetupError(f"{shard}, {unit} {self.number}: two columns are called {excerpt(twice[0])}.")
        names: dict[str, None] = {}
        copies: Counter[str] = Counter()
        for key in self._keys:
            name = key
            while name in names or (name != key and name in counts):
                copies[key] += 1
                name = f"{key}.{copies[key]}"
            names[name] = None
        return list(names)


def likeliest(headers: Sequence[Header]) -> list[str]:
    """The columns to list when no row fits: those of the first row of the usual width or more."""
    widths = Counter(len(header.cells) for header in headers if header.cells)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    return next(([c.strip() for c in h.cells] for h in headers if h.cells and len(h.cells) >= usual), [])


def check_header(shard: Shard, unit: str, header: Header, headers: Sequence[Header]) -> None:
    """Refuses a header that may be a title, or a row of data that happens to hold the columns' names."""
    for other in headers:
        if other.number < header.number and len(other.cells) >= len(header.cells):
            folded = [name.casefold() for name in other.names]
            if all(difflib.get_close_matches(name.casefold(), folded, 1, 0.75) for name in header.wanted):
                raise missing_column(shard, header.wanted, [cell.strip() for cell in other.cells])
        rival = other.fits and other.number > header.number and other.names != header.names
        if rival and (len(header.cells) == 1 or len(other.names & header.names) > len(header.wanted)):
            raise SetupError(
                f"{shard}: {unit} {header.number} or {unit} {other.number} may be the header. Remove one."
            )
    if any(other.cells and other.number < header.number for other in headers):
        log.info("%s: the header is on %s %d, and what is above it is left out.", shard, unit, header.number)
