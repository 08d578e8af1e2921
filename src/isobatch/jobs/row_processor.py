"""Rows in, records out. A job, a Ray worker, a pipeline's stage and `verify` all answer rows this way."""

import itertools
import math
import time
from collections.abc import Hashable, Iterable, Iterator

from isobatch.errors import RequestError
from isobatch.jobs.journal import records
from isobatch.jobs.rows import Row, Task
from isobatch.protocol.choice import Origin
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service

# So many rows may show what the model would write in place of a label.
SAMPLES = 3


class RowProcessor:
    def __init__(self, service: Service, task: Task) -> None:
        self._service = service
        self._task = task
        self._processor = service.processor.under(task.conventions)
        self._samples = itertools.repeat(True, SAMPLES)
        self.open: dict[Hashable, Row] = {}

    @property
    def busy(self) -> bool:
        return self._service.busy

    @property
    def wants_more(self) -> bool:
        return self._service.wants_more

    def submit(self, row: Row) -> Json | None:
        """The record of a row that fails at once. A later step gives any other's."""
        if row.problem:
            return records.not_run(row, row.problem)
        try:
            body, seed = self._task.request(row, self._processor)
            origin = Origin(
                row.line, seed, planned=True, conventions=self._task.conventions, samples=self._samples
            )
            self._service.start(row.line, row.key, self._service.prepare(body, origin))
        except RequestError as error:
            return self._record(row, error)
        self.open[row.line] = row._replace(data=b"", outline=None)
        return None

    def feed(self, rows: Iterator[Row], seconds: float = math.inf) -> Iterator[tuple[int, Json]]:
        """Submits rows until the next step can be full, or the time is up. Gives those that end at once."""
        deadline = time.monotonic() + seconds
        while self.wants_more and (row := next(rows, None)):
            if record := self.submit(row):
                yield row.line, record
            if time.monotonic() > deadline:
                return

    def step(self) -> Iterator[tuple[int, Json]]:
        """The line and record of each row that ends."""
        for line, outcome in self._service.step():
            row = self.open.pop(line)
            yield row.line, self._record(row, outcome)

    def answer(self, rows: Iterable[Row]) -> Iterator[tuple[int, Json]]:
        waiting = iter(rows)
        with self._service.cleared_on_error():
            while True:
                yield from self.feed(waiting)
                if not self.busy:
                    return
                yield from self.step()

    def _record(self, row: Row, outcome: Json | RequestError) -> Json:
        result = self._task.result(row, outcome)
        if isinstance(result, RequestError):
            return records.refusal(row, result)
        # Which rows have it follows the batch, so it is for `LowMass` alone, and never in the journal.
        wanted = {"wanted": outcome["wanted"]} if isinstance(outcome, dict) and "wanted" in outcome else {}
        return records.success(row, result) | wanted
