"""The load on experts: exact for the operator, and with differential privacy for tenants.

Records enter the mechanisms in the order in which their requests arrived, and a batch's rows by line. The
order in which they end follows their content: there, replacing one request would move others from one of the
tree's intervals to the next. For the same reason a request that fails keeps its place, as zeros.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from isobatch.privacy.load import Budget, ExpertLoad, Shape
from isobatch.server.storage.database import Database
from isobatch.step import Ints

DELTA = 1e-6
# While the disk is full nothing can be stored, and requests that arrive beyond these go uncounted.
MOST_UNSAVED = 1 << 14
# So many records enter between two saves.
AT_ONCE = 1024


class Statistics:
    def __init__(self, database: Database, shape: Shape, epsilon: float, horizon: int, identity: str) -> None:
        self._database, self._identity = database, identity
        saved = database.all("SELECT state FROM statistics")
        self._private = ExpertLoad(
            shape, Budget(epsilon, DELTA, horizon), saved[0][0] if saved else None, identity
        )
        self._mutex = threading.Lock()
        self._open: set[int] = set()
        self._unsaved: dict[int, bytes | None] = {}
        self._entered: list[tuple[int, int]] = []
        """The keys of records that are in the mechanisms, and not yet in their saved state."""
        last = "SELECT max(arrival) FROM (SELECT arrival FROM loads UNION ALL SELECT arrival FROM batches)"
        self._next = (database.all(last)[0][0] or 0) + 1
        self.exact = np.zeros((shape.layers, shape.experts), np.int64)
        self._zeros = bytes(self.exact.size)
        if not self._private.resumed:
            with database.transaction() as db:
                # They may be of another model. And how many rows a batch has left follows their content.
                db.execute("DELETE FROM loads")
                db.execute("UPDATE batches SET arrival = NULL")
                self._save()
        self.published = self._private.published

    @contextmanager
    def arrival(self, is_batch: bool) -> Iterator[int | None]:
        """Gives a place in the order. Nothing behind it enters until this ends, or the batch does."""
        number = None
        with self._mutex:
            if len(self._unsaved) < MOST_UNSAVED:
                number, self._next = self._next, self._next + 1
                self._open.add(number)
                self._unsaved |= {} if is_batch else {number: None}
        try:
            yield number
        finally:
            with self._mutex:
                self._open -= {number}

    def count_request(self, arrival: int, load: Ints | None) -> None:
        record = self._record_of(load)
        with self._mutex:
            self._unsaved[arrival] = record
            self._open.discard(arrival)

    def count_row(self, batch: sqlite3.Row, line: int, load: Ints | None) -> None:
        """For the transaction in which the row gets its outcome."""
        if batch["arrival"] is not None and batch["identity"] == self._identity:
            with self._database.transaction() as db:
                db.execute(
                    "REPLACE INTO loads VALUES (?, ?, ?)", (batch["arrival"], line, self._record_of(load))
                )

    def blank(self, batch: sqlite3.Row) -> None:
        """For a batch that was cut short, since which of its rows had run depends on them all."""
        with self._database.transaction() as db:
            db.execute("UPDATE loads SET record = NULL WHERE arrival = ?", (batch["arrival"],))

    def update(self) -> bool:
        """For one thread. Says whether more records are ready."""
        self._commit()
        with self._mutex:
            unsaved, first_open = dict(self._unsaved), min(self._open, default=self._next)
        with self._database.transaction() as db:
            db.executemany("REPLACE INTO loads VALUES (?, 0, ?)", unsaved.items())
        with self._mutex:
            self._unsaved = dict(self._unsaved.items() - unsaved.items())
        ready = self._database.all(
            """SELECT * FROM loads WHERE arrival < min(?1, (SELECT coalesce(min(arrival), ?1) FROM batches
                                                            WHERE ended_at IS NULL AND identity = ?2))
               ORDER BY arrival, line LIMIT ?3""",
            first_open,
            self._identity,
            AT_ONCE,
        )
        for arrival, line, record in ready:
            self._private.add(np.frombuffer(record or self._zeros, np.uint8))
            self._entered.append((arrival, line))
        self._commit()
        return len(ready) == AT_ONCE

    def _record_of(self, load: Ints | None) -> bytes | None:
        if load is None:
            return None
        with self._mutex:
            self.exact += load
        return self._private.record_of(load).tobytes()

    def _commit(self) -> None:
        """Noise is on disk before anyone sees it, so that no restart can draw it twice."""
        if self._entered:
            with self._database.transaction() as db:
                db.executemany("DELETE FROM loads WHERE arrival = ? AND line = ?", self._entered)
                self._save()
            self._entered, self.published = [], self._private.published

    def _save(self) -> None:
        with self._database.transaction() as db:
            db.execute("REPLACE INTO statistics VALUES (1, ?)", (self._private.save(),))
