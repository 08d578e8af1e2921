"""The rows of unfinished batches. A row gets its outcome once, in the same transaction as the counts.

Storage is reserved for each row's error record, so that a batch can always end within its tenant's limit.
"""

import math
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from isobatch.errors import RequestError, plural
from isobatch.jobs.journal import records
from isobatch.jobs.rows import Row
from isobatch.protocol.responses import Json
from isobatch.server.batches.scanning import BatchLine
from isobatch.server.batches.store import NO_STORAGE
from isobatch.server.storage.database import Database
from isobatch.server.storage.file_store import FileStore
from isobatch.server.tenants.keyring import Keyring
from isobatch.server.tenants.statistics import Statistics
from isobatch.server.tenants.usage import Meter, Usage, token_details
from isobatch.step import Ints

# Other threads wait while the database is in use, so long jobs take it for this many rows at a time.
AT_ONCE = 256
# The record of a row that its batch left unfinished, apart from the custom_id.
RESERVED_BYTES = 320


class RowResult(NamedTuple):
    line: int
    record: Json
    usage: Usage = Usage()
    load: Ints | None = None


class BatchRows:
    def __init__(
        self,
        database: Database,
        meter: Meter,
        keyring: Keyring,
        files: FileStore,
        statistics: Statistics | None,
    ) -> None:
        self._database, self._meter, self._keyring = database, meter, keyring
        self._files, self._statistics = files, statistics

    def insert(self, batch: sqlite3.Row, entries: list[BatchLine]) -> None:
        """Raises RequestError, and inserts nothing, if the tenant's storage has no room for them."""
        reserved = [RESERVED_BYTES + len(msgspec.json.encode(entry.row.custom_id)) for entry in entries]
        with self._database.transaction() as db:
            db.executemany(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, ?)",
                (
                    (batch["number"], e.row.line, e.turn, e.row.custom_id, e.row.key, e.start, e.size, size)
                    for e, size in zip(entries, reserved, strict=True)
                ),
            )
            query = "UPDATE batches SET total = ?, record_bytes = ? WHERE number = ?"
            db.execute(query, (len(entries), sum(reserved), batch["number"]))
            self._write(batch, (RowResult(e.row.line, e.record) for e in entries if e.record), math.inf)
            if (room := self._room(batch)) < 0:
                raise RequestError(
                    f"The records of {plural(len(entries), 'request')} would pass your storage limit by "
                    f"{-room:,} bytes or more. Delete files, or send fewer.",
                    code=NO_STORAGE,
                )

    def unsettled(self, batch: sqlite3.Row, from_turn: int = 0) -> list[BatchLine]:
        """The next few, in the planned order."""
        query = "SELECT * FROM rows WHERE batch = ? AND succeeded IS NULL AND turn >= ? ORDER BY turn LIMIT ?"
        return [
            BatchLine(
                Row(r["line"], f"line {r['line']}", r["custom_id"], r["key"]),
                r["start"],
                r["size"],
                r["turn"],
            )
            for r in self._database.all(query, batch["number"], from_turn, AT_ONCE)
        ]

    def settle(self, batch: sqlite3.Row, outcomes: Iterable[RowResult]) -> bool:
        """False if some did not fit the tenant's storage. Their rows are left without an outcome."""
        with self._database.transaction():
            return self._write(batch, outcomes, self._room(batch))

    def abandon(self, batch: sqlite3.Row, error: RequestError) -> int:
        """Fails the rows that are left. Returns how many succeeded."""
        while left := self.unsettled(batch):
            self._write(batch, [RowResult(e.row.line, records.not_run(e.row, error)) for e in left], math.inf)
        if self._statistics:
            self._statistics.blank(batch)
        return int(
            self._database.all("SELECT completed FROM batches WHERE number = ?", batch["number"])[0][0]
        )

    def _room(self, batch: sqlite3.Row) -> float:
        return self._files.room(self._keyring.tenant(batch["tenant"]))

    def _write(self, batch: sqlite3.Row, outcomes: Iterable[RowResult], room: float) -> bool:
        """A row that has an outcome keeps it."""
        counts, size, thought, usage, fit = [0, 0], 0, 0, Usage(), True
        where = "WHERE batch = ? AND line = ? AND succeeded IS NULL"
        with self._database.transaction() as db:
            for line, record, used, load in outcomes:
                key = batch["number"], line
                if not (found := db.execute(f"SELECT reserved FROM rows {where}", key).fetchone()):
                    continue
                succeeded, data = not records.error_of(record), msgspec.json.encode(record) + b"\n"
                if size + (growth := len(data) - found["reserved"]) > room:
                    fit = False
                    continue
                db.execute(f"UPDATE rows SET succeeded = ?, record = ? {where}", (succeeded, data, *key))
                counts[succeeded] += 1
                size, usage = size + growth, usage.plus(used)
                if succeeded:
                    thought += token_details(record["response"]["body"]).get("reasoning_tokens", 0)
                if self._statistics:
                    self._statistics.count_row(batch, line, load)
            names = ("failed", "completed", "record_bytes", "reasoning_tokens", *Usage._fields[1:])
            sums = ", ".join(f"{name} = {name} + ?" for name in names)
            added = (*counts, size, thought, *usage[1:])
            db.execute(f"UPDATE batches SET {sums} WHERE number = ?", (*added, batch["number"]))
            if usage.requests:
                self._meter.write(batch["tenant"], "batch", usage)
        return fit

    def lines(self, batch: sqlite3.Row, succeeded: bool) -> Iterator[bytes]:
        """The records of one kind, in the input's order."""
        query = """SELECT line, record FROM rows WHERE batch = ? AND line > ? AND succeeded = ?
                   ORDER BY line LIMIT 16"""
        line = 0
        while found := self._database.all(query, batch["number"], line, succeeded):
            line = found[-1]["line"]
            yield from (row["record"] for row in found)

    def drop_ended(self) -> bool:
        """Deletes a few rows whose batches have their files. Returns whether there were any."""
        # Skipping through the index from batch to batch is quick, however many rows each has.
        number = -1
        while (
            number := self._database.all("SELECT min(batch) FROM rows WHERE batch > ?", number)[0][0]
        ) is not None:
            with self._database.transaction() as db:
                if not self._database.all(
                    "SELECT 1 FROM batches WHERE number = ? AND ended_at IS NULL", number
                ):
                    query = "DELETE FROM rows WHERE rowid IN (SELECT rowid FROM rows WHERE batch = ? LIMIT ?)"
                    db.execute(query, (number, AT_ONCE))
                    return True
        return False
