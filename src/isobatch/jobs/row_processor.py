"""Turns rows into requests, and responses into journal records, for every executor and for `verify`."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from isobatch.engine.feeding import drain
from isobatch.errors import RequestError
from isobatch.jobs.journal import records
from isobatch.jobs.rows import Row, Task
from isobatch.protocol.origin import Origin
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service

# So many rows may show what the model would write in place of a label.
SAMPLES = 3
LineRecord = tuple[int, Json]


class RowProcessor:
    def __init__(self, service: Service, task: Task) -> None:
        self._service = service
        self._task = task
        self._processor = service.processor.under(task.conventions)
        self._origin = Origin(None, 0, conventions=task.conventions)
        self._samples = itertools.repeat(True, SAMPLES)
        self.open: dict[Hashable, Row] = {}

    @property
    def busy(self) -> bool:
        return self._service.busy

    @property
    def wants_more(self) -> bool:
        return self._service.wants_more

    def size_of(self, row: Row) -> int:
        """The bytes of text that a row brings, for balancing queues."""
        return len(row.data)

    def submit(self, row: Row) -> LineRecord | None:
        """The record of a row that fails at once. A later step gives any other's."""
        if row.problem:
            return row.line, records.not_run(row, row.problem)
        try:
            body, seed = self._task.request(row, self._processor)
            origin = replace(
                self._origin, key=row.line, default_seed=seed, planned=True, samples=self._samples
            )
            self._service.start(row.line, row.key, self._service.prepare(body, origin))
        except RequestError as error:
            return row.line, self._record(row, error)
        self.open[row.line] = row._replace(data=b"", outline=None)
        return None

    def step(self) -> Iterator[LineRecord]:
        for line, respond in self._service.step():
            row = self.open.pop(line)
            yield row.line, self._record(row, respond())

    def answer(self, rows: Iterable[Row]) -> Iterator[LineRecord]:
        with self._service.cleared_on_error():
            yield from drain(self, rows, self.submit)

    def _record(self, row: Row, outcome: Json | RequestError) -> Json:
        result = self._task.result(row, outcome)
        if isinstance(result, RequestError):
            return records.refusal(row, result)
        # Which rows have it follows the batch, so it is for `LowMass` alone, and never in the journal.
        wanted = {"wanted": outcome["wanted"]} if isinstance(outcome, dict) and "wanted" in outcome else {}
        return records.success(row, result) | wanted
