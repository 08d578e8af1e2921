"""Validates each batch's input, and writes its output files. Either can be cut off and done again."""

import sqlite3
import time
from collections.abc import Callable
from itertools import chain

import msgspec

from isobatch.durable import replacing
from isobatch.errors import RequestError, plural
from isobatch.server.batches import scanning
from isobatch.server.batches.rows import BatchRows
from isobatch.server.batches.store import CANCELLED, EXPIRED, NO_STORAGE, BatchStore
from isobatch.server.periodic import PeriodicWorker, each_in_turn
from isobatch.server.storage.database import Database
from isobatch.server.storage.file_store import FileStore, new_file_id

ENDINGS = {
    CANCELLED: ("cancelled", "The batch was cancelled before this request finished."),
    EXPIRED: ("expired", "The batch expired before this request finished."),
    NO_STORAGE: ("failed", "Your storage limit was reached before this request finished."),
    None: ("completed", ""),
}


class BatchFileWorker:
    def __init__(self, database: Database, files: FileStore, batches: BatchStore, rows: BatchRows) -> None:
        self._database, self._files, self._batches, self._rows = database, files, batches, rows
        self.worker = PeriodicWorker("keeping batches", self._work)
        self.on_change: Callable[[], None] = lambda: None

    def _work(self) -> bool:
        """Takes one batch of each tenant, so that nobody's backlog holds up the others."""
        if self.worker.stopping.is_set():
            return False
        self._files.sweep()
        self._batches.sweep()
        dropped = self._rows.drop_ended()
        due = {b["tenant"]: b for b in reversed(self._batches.unfinished()) if b["status"] != "in_progress"}
        if due:
            self.on_change()
        each_in_turn(self._advance, reversed(due.values()))
        return dropped or bool(due)

    def _advance(self, batch: sqlite3.Row) -> None:
        self._read(batch) if batch["total"] is None else self._finish(batch)
        self.on_change()

    def _read(self, batch: sqlite3.Row) -> None:
        try:
            path = self._files.path(batch["input_file_id"])
            if entries := scanning.scan(path, batch["endpoint"], self.worker.stopping):
                query = """UPDATE batches SET status = 'in_progress', in_progress_at = ?
                           WHERE number = ? AND status = 'validating'"""
                with self._database.transaction() as db:
                    self._rows.insert(batch, entries)
                    db.execute(query, (int(time.time()), batch["number"]))
        except FileNotFoundError:
            self._fail(batch, RequestError("The server has lost the input file.", code="file_not_found"))
        except RequestError as error:
            self._fail(batch, error)

    def _fail(self, batch: sqlite3.Row, error: RequestError) -> None:
        with self._database.transaction() as db:
            query = """UPDATE batches SET errors = ?, ended_at = ?,
                       status = CASE status WHEN 'cancelling' THEN 'cancelled' ELSE 'failed' END
                       WHERE number = ?"""
            db.execute(query, (_errors(str(error), error.code), int(time.time()), batch["number"]))

    def _finish(self, batch: sqlite3.Row) -> None:
        (status, message), errors = ENDINGS[batch["reason"]], None
        if batch["reason"]:
            done = self._rows.abandon(batch, RequestError(message, code=batch["reason"]))
        if batch["reason"] == NO_STORAGE:
            errors = _errors(
                f"Your storage limit was reached after {done:,} of {plural(batch['total'], 'request')} had "
                "succeeded. The output file has those, and the error file lists the rest.",
                NO_STORAGE,
            )
        ids: dict[str, str] = {}
        try:
            for kind in ("output", "error"):
                lines = self._rows.lines(batch, succeeded=kind == "output")
                if first := next(lines, None):
                    ids[kind] = new_file_id()
                    with replacing(self._files.path(ids[kind])) as file:
                        file.writelines(chain([first], lines))
            with self._database.transaction() as db:
                for kind, id in ids.items():
                    name = f"{batch['id']}_{kind}.jsonl"
                    self._files.add(batch["tenant"], id, "batch_output", name, batch["output_seconds"])
                db.execute(
                    """UPDATE batches SET status = ?, output_file_id = ?, error_file_id = ?, errors = ?,
                       ended_at = ? WHERE id = ?""",
                    (status, ids.get("output"), ids.get("error"), errors, int(time.time()), batch["id"]),
                )
        except Exception:
            for id in ids.values():
                self._files.path(id).unlink(missing_ok=True)
            raise


def _errors(message: str, code: str) -> bytes:
    return msgspec.json.encode([{"code": code, "line": None, "message": message, "param": None}])
