"""Tenants' files. Each is named by its id, and is whole on disk before the database lists it."""

import math
import re
import secrets
import sqlite3
import time
from pathlib import Path
from typing import BinaryIO

from isobatch.errors import RequestError, excerpt
from isobatch.protocol.responses import Json
from isobatch.server.storage.database import Database
from isobatch.server.storage.paging import number_after, page_of
from isobatch.server.tenants.keyring import Tenant
from isobatch.server.tenants.limits import storage_error

KEPT_SECONDS = 30 * 86_400
# A deleted file's id still works as `after` for this long, for clients that delete as they page.
REMEMBERED_SECONDS = 86_400
# What the smallest file counts for.
BLOCK_BYTES = 4096
# What a batch may need beyond its records, since each of its two files may be the smallest.
BATCH_BYTES = 2 * BLOCK_BYTES
_OURS = re.compile(r"\.?(file-[0-9a-f]{24})(\.partial)?")


def new_file_id() -> str:
    return f"file-{secrets.token_hex(12)}"


class FileStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        listed = {id for (id,) in database.all("SELECT id FROM files WHERE on_disk")}
        for path in database.files.iterdir():  # What a killed server was still writing.
            if _OURS.fullmatch(path.name) and path.name not in listed:
                path.unlink()

    def path(self, id: str) -> Path:
        return self._database.files / id

    def add(self, tenant: str, id: str, purpose: str, filename: str, seconds: int) -> Json:
        size, now = self.path(id).stat().st_size, int(time.time())
        with self._database.transaction() as db:
            db.execute(
                "INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 1)",
                (id, tenant, purpose, filename, size, now, now + seconds),
            )
            return self.get(tenant, id)

    def add_upload(self, tenant: Tenant, id: str, filename: str, seconds: int) -> Json:
        """Checks the limit again, since other uploads may have ended meanwhile."""
        try:
            with self._database.transaction():
                added = self.add(tenant.name, id, "batch", filename, seconds)
                limit = tenant.limits.storage_bytes
                if limit is not None and self.used(tenant.name) > limit:
                    raise storage_error(limit)
        except Exception:
            self.path(id).unlink()
            raise
        return added

    def open(self, tenant: str, id: str) -> tuple[int, BinaryIO]:
        """Its size and its bytes, which outlast a deletion."""
        with self._database.transaction():
            return self.get(tenant, id)["bytes"], self.path(id).open("rb")

    def get(self, tenant: str, id: str, param: str = "file_id") -> Json:
        """Another tenant's file is answered as one that never was."""
        query = "SELECT * FROM files WHERE tenant = ? AND id = ? AND expires_at > ? AND on_disk"
        if found := self._database.all(query, tenant, id, time.time()):
            return _describe(found[0])
        raise RequestError(f"There is no file {excerpt(id)}.", param, "file_not_found", 404)

    def page(
        self, tenant: str, after: str | None, limit: int, purpose: str | None, newest_first: bool
    ) -> Json:
        sign, order = ("<", "DESC") if newest_first else (">", "ASC")
        query = f"""SELECT * FROM files WHERE tenant = ? AND number {sign} ? AND expires_at > ? AND on_disk
                    AND purpose = coalesce(?, purpose) ORDER BY number {order} LIMIT ?"""
        start = number_after(self._database, "files", tenant, after, newest_first)
        return page_of(
            self._database.all(query, tenant, start, time.time(), purpose, limit + 1), limit, _describe
        )

    def delete(self, tenant: str, id: str) -> None:
        with self._database.transaction() as db:
            self.get(tenant, id)
            db.execute("UPDATE files SET expires_at = ? WHERE id = ?", (int(time.time()) - 1, id))
        self.sweep()

    def used(self, tenant: str) -> int:
        """Bytes of files, and of the records that unfinished batches have or have reserved."""
        query = """SELECT (SELECT total(max(bytes, ?2)) FROM files WHERE tenant = ?1 AND on_disk)
                        + (SELECT total(record_bytes + ?3) FROM batches
                           WHERE tenant = ?1 AND ended_at IS NULL)"""
        return int(self._database.all(query, tenant, BLOCK_BYTES, BATCH_BYTES)[0][0])

    def room(self, tenant: Tenant) -> float:
        limit = tenant.limits.storage_bytes
        return math.inf if limit is None else limit - self.used(tenant.name)

    def sweep(self) -> None:
        """Removes the files that are deleted or have expired, once no batch reads them."""
        query = """SELECT id FROM files WHERE on_disk = 1 AND expires_at <= ?
                   AND id NOT IN (SELECT input_file_id FROM batches WHERE ended_at IS NULL)"""
        with self._database.transaction() as db:
            for (id,) in self._database.all(query, time.time()):
                self.path(id).unlink(missing_ok=True)  # First, so that it frees a full disk.
                db.execute("UPDATE files SET on_disk = 0, filename = '' WHERE id = ?", (id,))
            db.execute(
                "DELETE FROM files WHERE on_disk = 0 AND expires_at < ?", (time.time() - REMEMBERED_SECONDS,)
            )


def _describe(row: sqlite3.Row) -> Json:
    fields = {name: row[name] for name in ("bytes", "created_at", "expires_at", "filename", "purpose")}
    return {"id": row["id"], "object": "file"} | fields | {"status": "processed"}
