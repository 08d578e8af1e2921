"""The rows of unfinished batches. A row gets its outcome once, in the same transaction as the counts."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from isobatch.jobs import records
from isobatch.jobs.rows import Row
from isobatch.protocol.responses import Json
from isobatch.server.batch_input import Entry
from isobatch.server.database import Database
from isobatch.server.usage import Meter, Usage

# Other threads wait while the database is in use, so long jobs take it for this many rows at a time.
AT_ONCE = 256


class Outcome(NamedTuple):
    line: int
    record: Json
    usage: Usage = Usage()


class BatchRows:
    def __init__(self, database: Database, meter: Meter) -> None:
        self._database, self._meter = database, meter

    def insert(self, batch: sqlite3.Row, entries: list[Entry]) -> None:
        with self._database.transaction() as db:
            db.executemany(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL)",
                (
                    (batch["number"], e.row.line, e.turn, e.row.custom_id, e.row.key, e.start, e.size)
                    for e in entries
                ),
            )
            db.execute("UPDATE batches SET total = ? WHERE number = ?", (len(entries), batch["number"]))
            self.settle(batch, (Outcome(entry.row.line, entry.record) for entry in entries if entry.record))

    def unsettled(self, batch: sqlite3.Row, from_turn: int = 0) -> list[Entry]:
        """The next few, in the planned order."""
        query = "SELECT * FROM rows WHERE batch = ? AND succeeded IS NULL AND turn >= ? ORDER BY turn LIMIT ?"
        return [
            Entry(
                Row(r["line"], f"line {r['line']}", r["custom_id"], r["key"]),
                r["start"],
                r["size"],
                r["turn"],
            )
            for r in self._database.all(query, batch["number"], from_turn, AT_ONCE)
        ]

    def settle(self, batch: sqlite3.Row, outcomes: Iterable[Outcome]) -> None:
        """A row that has an outcome keeps it."""
        counts, size, usage = [0, 0], 0, Usage()
        query = "UPDATE rows SET succeeded = ?, record = ? WHERE batch = ? AND line = ? AND succeeded IS NULL"
        with self._database.transaction() as db:
            for line, record, used in outcomes:
                succeeded, data = not records.error_of(record), msgspec.json.encode(record) + b"\n"
                if db.execute(query, (succeeded, data, batch["number"], line)).rowcount:
                    counts[succeeded] += 1
                    size, usage = size + len(data), usage.plus(used)
            names = ("failed", "completed", "record_bytes", *Usage._fields[1:])
            sums = ", ".join(f"{name} = {name} + ?" for name in names)
            db.execute(
                f"UPDATE batches SET {sums} WHERE number = ?", (*counts, size, *usage[1:], batch["number"])
            )
            if usage.requests:
                self._meter.write(batch["tenant"], "batch", usage)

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
