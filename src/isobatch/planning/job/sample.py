"""A job's rows in the order in which they would run, from as much of its input as can be read quickly."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from isobatch.errors import SetupError
from isobatch.files.places import Place
from isobatch.jobs.job import explained
from isobatch.jobs.journal.ledger import Ledger
from isobatch.jobs.journal.store import local_store
from isobatch.jobs.rows import Row, Source

READING_SECONDS = 10.0
# Of a larger job, runs of neighbours are kept, since it is neighbours that share prefixes.
RUNS, RUN_ROWS, RUN_BYTES = 16, 128, 1 << 20


class _Start:
    """A source that ends when the time is up."""

    def __init__(self, source: Source) -> None:
        self.name, self.is_table = source.name, source.is_table
        self.trusts, self.share_read, self.changed = source.trusts, source.share_read, source.changed
        self._source, self.constrained, self.share = source, False, 1.0

    def rows(self) -> Iterator[Row]:
        deadline = time.monotonic() + READING_SECONDS
        for row in self._source.rows():
            yield row
            if time.monotonic() > deadline:
                self.share = min(max(self.share_read(), 1e-9), 1)
                return


class Sample:
    def __init__(self, ledger: Ledger, start: _Start, limit: int | None) -> None:
        self.ledger = ledger
        """Its journal is a temporary file."""
        ledger.scan(float("inf"))
        ordered = (row for _, row in ledger.grouped())
        self.read = read = ledger.expected_rows
        if not read:
            raise SetupError(f"{start.name} has no rows.")
        self.total = min(round(read / start.share), limit or 1 << 62)
        """An estimate if it is more than was read."""
        gap = -(-read // (RUNS if read > RUNS * RUN_ROWS else 1))
        self.runs = [
            _first_of(islice(ordered, gap), RUNS if gap == read else 1) for _ in range(-(-read // gap))
        ]
        random.Random(0).shuffle(self.runs)
        self.rows = [row for run in self.runs for row in run]


@contextmanager
def sampled(source: Source, limit: int | None) -> Iterator[Sample]:
    with tempfile.TemporaryDirectory() as folder:
        store, start = local_store(Place(str(Path(folder, "plan.jsonl"))), source.is_table), _Start(source)
        with explained(store), Ledger(start, store, limit) as ledger:
            yield Sample(ledger, start, limit)


def _first_of(rows: Iterator[Row], runs: int) -> list[Row]:
    """The first rows that fit so many runs. It consumes the rest too."""
    kept, size = list[Row](), 0
    for row in rows:
        if len(kept) < runs * RUN_ROWS and size < runs * RUN_BYTES:
            kept.append(row)
            size += len(row.data)
    return kept
