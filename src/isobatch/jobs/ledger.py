"""Which rows have an outcome. It keeps the input, the output and their index in step."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

import msgspec

from isobatch.errors import IsobatchError, RequestError, SetupError, excerpt
from isobatch.jobs import records
from isobatch.jobs.batch_file import BatchFile, Line, Row, parse_row
from isobatch.jobs.index import Entry, Index
from isobatch.jobs.manifest import START_OVER, Manifest, manifest_path, read_manifest
from isobatch.jobs.output_file import OutputFile
from isobatch.jobs.planner import Planner
from isobatch.jobs.summary import Tally
from isobatch.protocol.responses import Json
from isobatch.protocol.service import OUT_OF_PAGES, hash_of

log = logging.getLogger(__name__)

MODEL_MISMATCH = "model_mismatch"
# These failures follow from how the job was started, not from the row, so a resume tries again.
RETRIED = {OUT_OF_PAGES, MODEL_MISMATCH}
REPORTED_FAILURES = 10
REPORT_SECONDS = 3.0


class Ledger:
    """Nothing on disk changes until `begin`, so a refusal loses nothing."""

    def __init__(self, source: BatchFile, output: Path, overwrite: bool) -> None:
        self.source = source
        self.tally = Tally()
        self.scanned = False
        self.planning_seconds = 0.0
        self._scanned_bytes = 0
        self._lines = source.lines()
        self._begun = False
        self._planned = False
        self.earlier: Manifest | None = None
        with ExitStack() as stack:
            self._output = stack.enter_context(closing(OutputFile(output)))
            self._index = stack.enter_context(closing(Index()))
            self._planner = stack.enter_context(closing(Planner()))
            self._input = stack.enter_context(source.path.open("rb"))
            if self._output.size and not overwrite:
                self.earlier = read_manifest(output)
                log.info("Checking the results in %s against %s", output, source.path)
                while not self.scanned:
                    self.scan(REPORT_SECONDS)
                    if not self.scanned:
                        log.info(f"Read {self._index.rows:,} of about {self.expected_rows:,} rows")
                self._match_records()
            self._resources = stack.pop_all()
        self.resumed = self.tally.rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def expected_rows(self) -> int:
        """An estimate until the whole input is scanned."""
        scale = 1 if self.scanned else self.source.size / max(self._scanned_bytes, 1)
        return round(self._index.rows * max(scale, 1))

    def begin(self, manifest: Manifest) -> None:
        if self.earlier and self.resumed:
            manifest.check_continues(self.earlier, self._output.path)
        if self._tidy():
            self._index.forget_records()
            self.tally = Tally()
            self._match_records()
        # Only now, or a crash could leave old results under the new fingerprint.
        manifest.write(manifest_path(self._output.path))
        self._begun = True

    def scan(self, seconds: float) -> None:
        """Indexes more of the input. A broken line or a repeated id is reported now, not in its turn."""
        deadline = time.monotonic() + seconds
        with self._timed():
            for line in self._lines:
                self._note(line)
                if time.monotonic() > deadline:
                    return
        self.scanned, self._planned = True, False

    def waiting(self) -> Iterator[tuple[Entry, Row]]:
        """Rows that need an outcome, each given once. Lines that are no request get theirs here.

        A huge file starts on the rows of its first scan. All others wait until they can be planned together.
        """
        if not self._planned:
            with self._timed():
                self._planner.plan()
            self._planned = True
        while entry := self._index.by_line(self._planner.take()):
            row = self._read(entry)
            if row.problem or entry.repeats:
                self._reject(entry, row)
            else:
                yield entry, row

    def write(self, entry: Entry, record: Json) -> None:
        data = msgspec.json.encode(record) + b"\n"
        self._index.set_record(entry.line, self._output.append(data), len(data))
        outcome = records.outcome_of(record)
        self.tally.add(outcome)
        if outcome.error_code and self.tally.failed <= REPORTED_FAILURES:
            log.warning("%s, %s", self.source.path, records.error_of(record)["message"])

    def sync(self) -> None:
        self._output.sync()

    def finish(self) -> None:
        if self.tally.rows != self._index.rows:
            raise IsobatchError(f"Only {self.tally.rows:,} of {self._index.rows:,} rows have an outcome.")
        self._tidy()
        self._output.sync(now=True)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.planning_seconds += time.perf_counter() - started

    def _note(self, line: Line) -> None:
        row = parse_row(line.data)
        first = self._index.by_id(row.custom_id)
        repeats = first.line if first else None
        entry = Entry(line.number, line.offset, len(line.data), _key(row, repeats), repeats)
        # A broken line does not use up its id: the whole row may follow it.
        self._index.add(entry, None if first or row.problem else row.custom_id)
        self._scanned_bytes = line.offset + len(line.data)
        if (first or row.problem) and self._begun:
            self._reject(entry, row)
        else:
            self._planner.add(line.number, None if first else row.fields.get("body"))

    def _reject(self, entry: Entry, row: Row) -> None:
        message = f"custom_id {excerpt(row.custom_id)} was already used on line {entry.repeats}."
        error = row.problem or RequestError(message, code="duplicate_custom_id")
        # A repeat goes without its id, so that a reader who joins on ids cannot lose the first row's result.
        self.write(
            entry, records.not_run(entry.key, None if entry.repeats else row.custom_id, entry.line, error)
        )

    def _read(self, entry: Entry) -> Row:
        self._input.seek(entry.offset)
        row = parse_row(self._input.read(entry.size))
        if entry.key != _key(row, entry.repeats):
            raise IsobatchError(f"{self.source.path} changed at line {entry.line} while the job was running.")
        return row

    def _match_records(self) -> None:
        """Keeps each earlier record that still answers a row. Failures of rows since mended are dropped."""
        for offset, size, outcome in self._earlier_records():
            entry = (
                self._index.by_line(outcome.line) if outcome.line else self._index.by_id(outcome.custom_id)
            )
            if entry and entry.key == outcome.key:
                if entry.record_offset is None and outcome.error_code not in RETRIED:
                    self._index.set_record(entry.line, offset, size)
                    self._planner.drop(entry.line)
                    self.tally.add(outcome)
            elif outcome.error_code is None:
                fate = f"has changed (line {entry.line})" if entry else "is gone"
                raise SetupError(
                    f"{self._output.path} holds a result for {excerpt(outcome.custom_id)}, "
                    f"but that row of {self.source.path} {fate}. {START_OVER}"
                )

    def _earlier_records(self) -> Iterator[tuple[int, int, records.Outcome]]:
        """Passes over what a crash can leave. Anything else is somebody's work, and must not be dropped."""
        path, damaged = self._output.path, 0
        for number, (offset, data) in enumerate(self._output.lines(), 1):
            if outcome := records.read_outcome(data):
                yield offset, len(data), outcome
            elif not records.is_torn(data):
                raise SetupError(f"Line {number} of {path} is not a result that isobatch wrote. {START_OVER}")
            else:
                damaged += data.endswith(b"\n") and not data.isspace()
        if damaged:
            log.warning("%d lines of %s are damaged. Their rows will run again.", damaged, path)

    def _tidy(self) -> bool:
        """Leaves only the indexed records in the output, in the input's order. Says whether any moved."""
        end = 0
        for offset, size in self._index.records():
            if offset != end:
                break
            end += size
        else:
            self._output.truncate(end)
            return False
        self._output.keep(self._index.records())
        return True


def _key(row: Row, repeats: int | None) -> str:
    return row.key if repeats is None else hash_of([row.key, repeats])
