"""Finding the header in a grid of cells, and naming its columns."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Sequence

from isobatch.errors import SetupError, excerpt
from isobatch.files.shard import Shard
from isobatch.files.table import missing_column

log = logging.getLogger(__name__)

# How far down a header may be.
HEAD_ROWS = 50


class Header:
    """The header of a grid of cells: the first row that names every column that the prompt uses."""

    def __init__(self, number: int, cells: Sequence[str], wanted: Sequence[str]) -> None:
        self.number = number
        self.cells, self.padded = list(cells), len(cells)
        while self.cells and not self.cells[-1].strip():  # Spreadsheets pad every row to the widest.
            self.cells.pop()
        self._keys = [cell.strip() if cell.strip() in wanted else cell for cell in self.cells]
        self.fits = bool(wanted) and set(wanted) <= set(self._keys)
        self.wanted = wanted
        self.names = {cell.strip() for cell in self.cells}
        self.filled = sum(bool(cell.strip()) for cell in self.cells)

    def unnamed(self, index: int) -> str:
        """For a column to the right of the last name."""
        name = f"column {index + 1}"
        while name in self.names:
            name += "_"
        return name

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


def check_header(shard: Shard, unit: str, header: Header, headers: Sequence[Header], strict: bool) -> None:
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
    above = [other for other in headers if other.cells and other.number < header.number]
    if strict and (first := _other_header(header, above, headers)):
        raise SetupError(
            f"{missing_column(shard, header.wanted, first.cells)} "
            f"If {unit} {header.number} is the header, and not a row of data, remove what is above it."
        )
    if above:
        log.info("%s: the header is on %s %d, and what is above it is left out.", shard, unit, header.number)


def _other_header(header: Header, above: Sequence[Header], headers: Sequence[Header]) -> Header | None:
    """A row above that is as full, unless it is the only one and a gap shows that it is a title or a note."""
    # pandas leaves the name of its index out.
    full = [other for other in above if other.filled + (not other.cells[0].strip()) >= header.filled]
    filled = {other.number for other in headers if other.cells}
    set_off = header.number - 1 not in filled and header.number + 1 in filled
    numbers = any(re.fullmatch(r"[0-9.]+", name) for name in header.names)
    is_title = set_off and not numbers and (len(full) == 1 or header.filled == 1)
    return full[0] if full and not is_title else None
