"""Parquet, read a little at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from isobatch.errors import SetupError, excerpt, reason
from isobatch.files.reading import Rules
from isobatch.files.shard import Shard
from isobatch.files.table import TableRow, binary_problem, missing_column

BATCH_ROWS = 1024


class Parquet:
    def __init__(self, shard: Shard, wanted: Sequence[str], rules: Rules) -> None:
        self.shard, self.is_ragged, self._rules = shard, False, rules
        with self._opened() as file:
            self.schema = file.schema_arrow
        self.columns: list[str] = self.schema.names
        if not (wanted and set(wanted) <= set(self.columns)):
            raise missing_column(shard, wanted, self.columns)
        if twice := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise SetupError(f"{shard}: two columns are called {excerpt(twice[0])}.")
        with closing(self.rows(wanted)) as rows:  # type: ignore[type-var]
            if (first := next(rows, None)) and first.problem:
                raise SetupError(f"{self.shard}, {first.place}: {first.problem}")

    def batches(self, only: Sequence[str] | None = None) -> Iterator[Any]:
        with self._opened() as file:
            # By group, since a reader of the whole file holds on to what it has read.
            for group in range(file.num_row_groups):
                yield from file.iter_batches(BATCH_ROWS, [group], only, use_threads=False)

    def rows(self, only: Sequence[str] | None = None) -> Iterator[TableRow]:
        numbers = count(1)
        for batch in self.batches(only):
            with self._explained():
                columns = [plain_values(column) for column in batch.columns]
            names = batch.schema.names
            for values in zip(*columns, strict=True):
                cells = dict(zip(names, values, strict=True))
                problem = binary_problem(cells) if only and self._rules.as_shown else None
                yield TableRow(f"row {next(numbers)}", cells, problem)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with self.shard.open() as file, self._explained():
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise SetupError(f"Cannot read {self.shard} as Parquet: {reason(error)}") from error


def plain_values(column: Any) -> list[Any]:
    """Times become text, since Python's own hold neither nanoseconds nor far years."""
    is_time = any(test(column.type) for test in (pa.types.is_timestamp, pa.types.is_time, pa.types.is_date))
    values: list[Any] = (column.cast(pa.string()) if is_time else column).to_pylist()
    return values
