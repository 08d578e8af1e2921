"""A log of requests, as Azure's LLM inference traces have it."""

import datetime
import re
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isobatch.errors import SetupError, excerpt
from isobatch.files.places import Place
from isobatch.files.reading import Reading
from isobatch.files.table import cell_text
from isobatch.files.tables import Tables

COLUMNS, TIME = ["ContextTokens", "GeneratedTokens"], "TIMESTAMP"
MOST_ROWS = 200_000
# How spreadsheets label a row of sums, which would pass for one huge request.
TOTAL = re.compile("(grand |sub)?totals?:?", re.IGNORECASE)
Counts = NDArray[np.int64]


class Trace(NamedTuple):
    prompts: Counts
    answers: Counts
    rate: float | None
    """Its own requests a second, if it has times."""


def read_trace(place: Place) -> Trace:
    """The first MOST_ROWS rows. A count of 0 is taken as 1."""
    tables, counts, times = Tables(place, COLUMNS, Reading()), [], []
    for row in islice(tables.rows(), MOST_ROWS):
        if row.problem:
            raise SetupError(f"{place}, {row.place}: {row.problem}")
        if any(TOTAL.fullmatch(cell.strip()) for cell in row.cells.values() if isinstance(cell, str)):
            raise SetupError(f"{place}, {row.place}: This is a total, not a request. Delete the row.")
        for name in COLUMNS:
            text = cell_text(row.cells.get(name)).strip().removesuffix(".0")
            if not (text.isascii() and text.isdigit() and len(text) < 10):
                raise SetupError(
                    f"{place}, {row.place}: {name} is {excerpt(text)}, but must be a count of tokens."
                )
            counts.append(max(int(text), 1))
        times.append(cell_text(row.cells.get(TIME)))
    if not counts:
        raise SetupError(f"{place} has no requests.")
    return Trace(np.array(counts[::2]), np.array(counts[1::2]), _rate(times))


def _rate(times: list[str]) -> float | None:
    try:
        moments = [datetime.datetime.fromisoformat(time.strip()) for time in times]
        return (len(times) - 1) / (max(moments) - min(moments)).total_seconds()
    except (ValueError, TypeError, ZeroDivisionError):
        return None
