"""Where each row lies in the input, and where its record lies in the output.

It is a temporary SQLite file, so that memory does not follow the size of the job. Every run builds it afresh.
"""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -8000;
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, offset INTEGER, size INTEGER, key TEXT, repeats INTEGER, custom_id TEXT UNIQUE,
    record_offset INTEGER, record_size INTEGER
);
"""
COLUMNS = "line, offset, size, key, repeats, record_offset"


class Entry(NamedTuple):
    line: int
    offset: int
    size: int
    key: str
    repeats: int | None = None
    """The earlier line that has the same custom_id."""
    record_offset: int | None = None


class Index:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(SCHEMA)
        self.rows = 0

    def close(self) -> None:
        self._db.close()

    def add(self, entry: Entry, custom_id: str | None) -> None:
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)", (*entry[:5], custom_id))
        self.rows += 1

    def by_id(self, custom_id: str | None) -> Entry | None:
        return self._find("custom_id = ?", custom_id)

    def by_line(self, line: int | None) -> Entry | None:
        return self._find("line = ?", line)

    def set_record(self, line: int, offset: int, size: int) -> None:
        self._db.execute(
            "UPDATE rows SET record_offset = ?, record_size = ? WHERE line = ?", (offset, size, line)
        )

    def forget_records(self) -> None:
        self._db.execute("UPDATE rows SET record_offset = NULL")

    def records(self) -> Iterator[tuple[int, int]]:
        """The offset and size of each record, in the order of the input."""
        return self._db.execute(
            "SELECT record_offset, record_size FROM rows WHERE record_offset IS NOT NULL ORDER BY line"
        )

    def _find(self, condition: str, value: object) -> Entry | None:
        found = self._db.execute(f"SELECT {COLUMNS} FROM rows WHERE {condition} LIMIT 1", (value,)).fetchone()
        return found and Entry(*found)
