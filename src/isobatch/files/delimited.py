"""CSV and TSV. Every cell is text."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import dropwhile, islice

from isobatch.errors import SetupError, excerpt
from isobatch.files.shard import BAD_TEXT, LINE_TOO_LONG, MAX_LINE, Shard
from isobatch.files.table import HEAD_ROWS, Header, TableRow, check_header, likeliest, missing_column

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
# For a table of one column, in which a comma is only text.
NO_DELIMITER = "\x1f"
# How far to look for the first byte that is not ASCII.
SNIFFED_MIB = 256
# Each open quote reads on for its end. Without a limit, a file of them would take quadratic time.
MOST_REREADINGS = 16


class Delimited:
    def __init__(self, shard: Shard, wanted: Sequence[str], delimiter: str | None) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        self.shard = shard
        self._encoding = shard.declared_encoding or _guess_encoding(shard)
        with closing(shard.lines(self._encoding, "")) as lines:  # type: ignore[type-var]
            head = [(number, line[: 1 << 20]) for number, line in islice(lines, HEAD_ROWS)]
        if not any(line.strip() for _, line in head):
            raise SetupError(f"{shard} has no rows.")
        tried = {
            each: [Header(n, cells, wanted) for n, cells, _ in _records(head, each, spaced=True)]
            for each in delimiter or DELIMITERS
        }
        fitting = [(header, each) for each, headers in tried.items() for header in headers if header.fits]
        if not fitting:
            raise missing_column(shard, wanted, max(map(likeliest, tried.values()), key=len))
        header, found = min(fitting, key=lambda pair: (pair[0].number, -len(pair[0].cells)))
        rivals = [other for other, each in fitting if each != found and len(header.cells) == 1]
        check_header(shard, "line", header, tried[found] + rivals)
        text = dict(head)[header.number]
        self._delimiter = found if delimiter or found in text else NO_DELIMITER
        self._spaced = found in text and text.count(found) == text.count(f"{found} ")
        self._header = header
        self.columns = header.columns(shard, "line")
        if BAD_TEXT in "".join(self.columns):
            raise SetupError(f"{shard}, line {header.number}: {self._bad_text}")

    @property
    def _bad_text(self) -> str:
        return f"The text is not valid {self._encoding}. --encoding names another encoding."

    def rows(self, only: Sequence[str] | None = None) -> Iterator[TableRow]:
        columns, width = self.columns, len(self.columns)
        lines = dropwhile(lambda line: line[0] < self._header.number, self.shard.lines(self._encoding, ""))
        for number, cells, problem in islice(_records(lines, self._delimiter, self._spaced, width), 1, None):
            joined = "".join(cells)
            if not (joined.strip() or problem):
                continue
            # Files that were joined together repeat the header, perhaps in another order.
            if (
                width > 1
                and not problem
                and cells[0] in self._header.cells
                and sorted(cells[:width]) == sorted(self._header.cells)
            ):
                order = [self.columns[self._header.cells.index(cell)] for cell in cells[:width]]
                columns = order if len(set(order)) == width else self.columns
                continue
            if BAD_TEXT in joined:
                cells, problem = [cell.replace(BAD_TEXT, "\ufffd") for cell in cells], self._bad_text
            if not problem and not _fits(cells, width):
                extra = f" The rest is {excerpt(cells[width:], 1000)}." * (len(cells) > width)
                problem = f"The header has {width} cells, and this row has {len(cells)}.{extra}"
            yield TableRow(f"line {number}", dict(zip(columns, cells, strict=False)), problem)


def _fits(cells: list[str], width: int | None) -> bool:
    return width is None or len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip())


def _records(
    numbered: Iterable[tuple[int, str]], delimiter: str, spaced: bool, width: int | None = None
) -> Iterator[tuple[int, list[str], str | None]]:
    """Each record's first line, cells and problem. A stray quote costs its own line, and none that follow."""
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
            yield number, [], LINE_TOO_LONG
            continue
        plain = line.rstrip("\r\n").split(delimiter)
        if spaced:
            plain = [cell.lstrip(" ") for cell in plain]
        if '"' not in line:
            yield number, plain, None
            continue
        taken: list[tuple[int, str]] = []
        try:
            cells = next(
                csv.reader(continued(line, taken), delimiter=delimiter, skipinitialspace=spaced, strict=True)
            )
        except csv.Error:
            cells = []
        # TSV is often written without any quoting, so that a quote is only text.
        literal = delimiter in ("\t", NO_DELIMITER) and _fits(plain, width)
        if literal and taken and (width or 0) > 1 and all(t.count("\t") + 1 == width for _, t in taken):
            cells = []  # Two stray quotes, with whole rows between them.
        if cells and (_fits(cells, width) or not (taken or literal)):
            yield number, cells, None
        else:
            rereadings += len(taken) > MOST_REREADINGS
            ahead.extendleft(reversed(taken))
            yield (
                number,
                plain,
                None if literal else "A quote is not closed, or one inside a cell is not doubled.",
            )


def _guess_encoding(shard: Shard) -> str:
    """UTF-8, or else Windows-1252, which is what Excel saves in the West."""
    with shard.open() as file:
        pieces = islice(iter(lambda: file.read(1 << 20), b""), SNIFFED_MIB)
        sample = next((piece for piece in pieces if not piece.isascii()), b"") + file.read(1 << 20)
    if b"\0\0\0" in shard.start:
        raise SetupError(f"{shard} is not a table in CSV, TSV, JSON, Parquet or xlsx.")
    text = sample.decode(errors="isobatch.mark")
    bad = text.count(
        BAD_TEXT, 0, len(text) - (len(sample) >= 1 << 20)
    )  # The sample may end inside a character.
    good = len(re.findall(r"[^\0-\x7f\udcff]", text))
    if bad <= good:
        return "utf-8"
    # Western text has a letter with an accent here and there. Other scripts have whole words of them.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if 4 * sum(len(run) for run in runs if len(run) > 3) > sum(map(len, runs)):
        raise SetupError(f"{shard} is neither UTF-8 nor Windows-1252. Name its encoding with --encoding.")
    if 20 * good > bad:  # Too much valid UTF-8 to be chance: the file is a mixture.
        return "utf-8"
    log.warning("%s is not UTF-8, and is read as Windows-1252. --encoding names another encoding.", shard)
    return "cp1252"
