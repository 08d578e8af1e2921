"""CSV and TSV. Every cell is text."""

import csv
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import dropwhile, islice
from typing import NamedTuple

from isobatch.errors import SetupError, excerpt
from isobatch.files.header import HEAD_ROWS, Header, check_header, likeliest
from isobatch.files.reading import Reading
from isobatch.files.shard import BAD_TEXT, ENCODING_HINT, LINE_TOO_LONG, MAX_LINE, Shard
from isobatch.files.table import TableRow, missing_column

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
# For a table of one column, in which a comma is only text.
NO_DELIMITER = "\x1f"
# Each open quote reads on for its end. Without a limit, a file of them would take quadratic time.
MOST_REREADINGS = 16
MOST_NOTICES = 5


class _Record(NamedTuple):
    number: int
    """Of its first line."""
    cells: list[str]
    problem: str | None = None
    doubt: str | None = None
    """How its quotes were read, where another reading would give other rows."""


class _Form(NamedTuple):
    delimiter: str
    spaced: bool = True
    width: int | None = None
    widest: int = 0
    """The width with any unnamed last columns."""
    strict: bool = True

    def fits(self, cells: list[str]) -> bool:
        """In a row that is wider than the header's line, a cell past the names is a stray delimiter's."""
        extra = len(cells) > self.widest and "".join(cells[self.width :]).strip()
        return self.width is None or (len(cells) >= self.width and not extra)

    def is_whole_row(self, line: str) -> bool:
        return (self.width or 0) <= line.count(self.delimiter) + 1 <= self.widest


class Delimited:
    def __init__(self, shard: Shard, wanted: Sequence[str], reading: Reading) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        self.shard, delimiter, rules = shard, reading.delimiter, reading.rules
        self._bad_text = f"The text is not valid {shard.encoding}.{ENCODING_HINT}"
        self._advice = shard.encoding_advice(self._bad_text)
        with closing(shard.lines("")) as lines:  # type: ignore[type-var]
            head = [(number, line[: 1 << 20]) for number, line in islice(lines, HEAD_ROWS)]
        if not any(line.strip() for _, line in head):
            raise SetupError(f"{shard} has no rows.")
        tried = {
            each: [Header(record.number, record.cells, wanted) for record in _records(head, _Form(each))]
            for each in delimiter or DELIMITERS
        }
        fitting = [(header, each) for each, headers in tried.items() for header in headers if header.fits]
        header, found = min(
            fitting, key=lambda pair: (pair[0].number, -len(pair[0].cells)), default=(None, "")
        )
        # Beside valid text, bad bytes are damage, and cost only their row.
        has_valid = any(BAD_TEXT not in line and not line.isascii() for _, line in head)
        for number, line in head:
            if BAD_TEXT in line and not (has_valid and header and number != header.number):
                raise SetupError(f"{shard}, line {number}: {self._bad_text}{self._advice}")
        if not header:
            raise missing_column(shard, wanted, max(map(likeliest, tried.values()), key=len))
        rivals = [other for other, each in fitting if each != found and len(header.cells) == 1]
        check_header(shard, "line", header, tried[found] + rivals, rules.strict)
        text, width = dict(head)[header.number], len(header.cells)
        self._form = _Form(
            found if delimiter or found in text else NO_DELIMITER,
            found in text and text.count(found) == text.count(f"{found} "),
            width,
            header.padded if rules.salvages else width,
            rules.strict,
        )
        self._header, self._noticed = header, set[int]()
        self.columns = header.columns(shard, "line")
        self.is_ragged = self._form.widest > width

    def rows(self, only: Sequence[str] | None = None) -> Iterator[TableRow]:
        header, form, columns, width = self._header, self._form, self.columns, len(self.columns)
        names = dict(zip(header.cells, columns, strict=True))
        lines = dropwhile(lambda line: line[0] < header.number, self.shard.lines(""))
        for number, cells, problem, doubt in islice(_records(lines, form), 1, None):
            joined, hint = "".join(cells), ""
            if not (joined.strip() or problem):
                continue
            # Files that were joined together repeat the header, perhaps in another order.
            if (
                width > 1
                and not problem
                and cells[0] in names
                and sorted(cells[:width]) == sorted(header.cells)
            ):
                columns = [names[cell] for cell in cells[:width]] if len(names) == width else self.columns
                continue
            if doubt:
                self._notice(number, doubt)
            if BAD_TEXT in joined:
                cells = [cell.replace(BAD_TEXT, "\ufffd") for cell in cells]
                problem, hint = self._bad_text, self._advice
            if not problem and not form.fits(cells):
                extra = f" The rest is {excerpt(cells[width:], 1000)}." * (len(cells) > width)
                problem = f"The header has {width} cells, and this row has {len(cells)}.{extra}"
            named = dict(zip(columns, cells, strict=False))
            if self.is_ragged and not only:
                last = max(
                    (i for i in range(width, min(len(cells), form.widest)) if cells[i].strip()), default=0
                )
                named |= {header.unnamed(i): cells[i] for i in range(width, last + 1)}
            yield TableRow(f"line {number}", named, problem, hint)

    def _notice(self, number: int, doubt: str) -> None:
        """Each is given once, however often the file is read."""
        if number not in self._noticed and len(self._noticed) < MOST_NOTICES:
            self._noticed.add(number)
            more = " Any further ones are read alike, with no notice." * (len(self._noticed) == MOST_NOTICES)
            log.warning("%s: %s%s", self.shard, doubt, more)


def _records(numbered: Iterable[tuple[int, str]], form: _Form) -> Iterator[_Record]:
    """A stray quote costs its own line, and none that follow."""
    delimiter, spaced = form.delimiter, form.spaced
    lines, ahead = iter(numbered), deque[tuple[int, str]]()
    rereadings = 0

    def take() -> tuple[int, str] | None:
        return ahead.popleft() if ahead else next(lines, None)

    def continued(line: str, taken: list[tuple[int, str]]) -> Iterator[str]:
        size = len(line)
        yield line
        while size <= MAX_LINE and rereadings <= MOST_REREADINGS and (more := take()):
            taken.append(more)
            size += len(more[1])
            yield more[1]

    while found := take():
        number, line = found
        rereadings *= bool(ahead)
        if len(line) > MAX_LINE:
            yield _Record(number, [], LINE_TOO_LONG)
            continue
        plain = line.rstrip("\r\n").split(delimiter)
        if spaced:
            plain = [cell.lstrip(" ") for cell in plain]
        if '"' not in line:
            yield _Record(number, plain)
            continue
        taken: list[tuple[int, str]] = []
        try:
            cells = next(
                csv.reader(continued(line, taken), delimiter=delimiter, skipinitialspace=spaced, strict=True)
            )
        except csv.Error:
            cells = []
        # TSV is often written without any quoting, so that a quote is only text.
        literal, doubt = delimiter in ("\t", NO_DELIMITER) and form.fits(plain), None
        if cells and taken and form.fits(plain):
            span = f"lines {number} to {taken[-1][0]}"
            whole = [form.is_whole_row(text) for _, text in taken if text.strip() or not form.strict]
            if literal and (form.width or 0) > 1 and all(whole):  # Two stray quotes, with rows between them.
                if form.fits(cells):
                    doubt = (
                        f"{span} are read as rows, and their quotes as text. If they are one row, use CSV."
                    )
                cells = []
            elif 2 * sum(whole) >= len(whole) or whole[-1]:
                doubt = (
                    f"{span} are read as one row, since quotes enclose them. If they are several, quote each."
                )
        if cells and (form.fits(cells) or not (taken or literal)):
            yield _Record(number, cells, None, doubt)
        else:
            rereadings += len(taken) > MOST_REREADINGS
            ahead.extendleft(reversed(taken))
            problem = None if literal else "A quote is not closed, or one inside a cell is not doubled."
            yield _Record(number, plain, problem, None if cells else doubt)
