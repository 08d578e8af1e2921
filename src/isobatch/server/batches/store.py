"""Batches as clients see them: creating, reading, listing, cancelling and expiring."""

import math
import secrets
import sqlite3
import time
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from isobatch.errors import LimitError, RequestError, excerpt, plural
from isobatch.protocol.bodies import Strict
from isobatch.protocol.conventions import CURRENT
from isobatch.protocol.responses import Json
from isobatch.server.storage.database import Database
from isobatch.server.storage.file_store import BATCH_BYTES, KEPT_SECONDS, FileStore
from isobatch.server.storage.paging import number_after, page_of
from isobatch.server.tenants.keyring import Tenant
from isobatch.server.tenants.limits import storage_error

CANCELLED, EXPIRED, NO_STORAGE = "batch_cancelled", "batch_expired", "storage_limit_exceeded"
BATCH_RETRY_SECONDS = 10
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class Expiry(Strict):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=KEPT_SECONDS)]


class NewBatch(Strict):
    input_file_id: str
    endpoint: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/embeddings",
        "/v1/responses",
        "/v1/classify",
        "/v1/rerank",
    ]
    completion_window: Literal["24h"]
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class BatchStore:
    def __init__(
        self,
        database: Database,
        files: FileStore,
        numerics: int,
        hours: float,
    ) -> None:
        self._database, self._files = database, files
        self._numerics, self._seconds = numerics, math.ceil(hours * 3600)

    def create(self, tenant: Tenant, asked: NewBatch, arrival: int | None, model: str, identity: str) -> Json:
        """It will run only under the fingerprints of that `identity`."""
        id, now, limits = f"batch_{secrets.token_hex(12)}", int(time.time()), tenant.limits
        with self._database.transaction() as db:
            if self._files.get(tenant.name, asked.input_file_id, "input_file_id")["purpose"] != "batch":
                raise RequestError("The input file must have the purpose batch.", "input_file_id")
            unfinished = sum(batch["tenant"] == tenant.name for batch in self.unfinished())
            if limits.batches is not None and unfinished >= limits.batches:
                message = f"You have {plural(unfinished, 'unfinished batch')}, which is your limit."
                raise LimitError(message, "queue_full", BATCH_RETRY_SECONDS)
            if limits.storage_bytes is not None and self._files.room(tenant) < BATCH_BYTES:
                raise storage_error(limits.storage_bytes)
            fields = {
                "id": id,
                "tenant": tenant.name,
                "endpoint": asked.endpoint,
                "input_file_id": asked.input_file_id,
                "metadata": msgspec.json.encode(asked.metadata),
                "output_seconds": kept.seconds if (kept := asked.output_expires_after) else KEPT_SECONDS,
                "model": model,
                "identity": identity,
                "numerics": self._numerics,
                "conventions": msgspec.json.encode(CURRENT),
                "arrival": arrival,
                "status": "validating",
                "created_at": now,
                "expires_at": now + self._seconds,
            }
            db.execute(f"INSERT INTO batches ({', '.join(fields)}) VALUES (:{', :'.join(fields)})", fields)
            return self.get(tenant.name, id)

    def get(self, tenant: str, id: str) -> Json:
        if found := self._database.all("SELECT * FROM batches WHERE tenant = ? AND id = ?", tenant, id):
            return _describe(found[0])
        raise RequestError(f"There is no batch {excerpt(id)}.", "batch_id", "batch_not_found", 404)

    def page(self, tenant: str, after: str | None, limit: int) -> Json:
        query = "SELECT * FROM batches WHERE tenant = ? AND number < ? ORDER BY number DESC LIMIT ?"
        start = number_after(self._database, "batches", tenant, after, newest_first=True)
        return page_of(self._database.all(query, tenant, start, limit + 1), limit, _describe)

    def cancel(self, tenant: str, id: str) -> Json:
        with self._database.transaction() as db:
            status = self.get(tenant, id)["status"]
            if status in ("validating", "in_progress"):
                query = "UPDATE batches SET status = 'cancelling', reason = ?, cancelling_at = ? WHERE id = ?"
                db.execute(query, (CANCELLED, int(time.time()), id))
            elif status not in ("cancelling", "cancelled"):
                message = f"The batch cannot be cancelled, because its status is {status}."
                raise RequestError(message, "batch_id", "batch_not_cancellable", 409)
            return self.get(tenant, id)

    def unfinished(self) -> list[sqlite3.Row]:
        return self._database.all("SELECT * FROM batches WHERE ended_at IS NULL ORDER BY number")

    def wind_up(self, number: int, reason: str | None) -> None:
        """No more of its rows will run."""
        query = """UPDATE batches SET status = 'finalizing', reason = ?, finalizing_at = ?
                   WHERE number = ? AND status IN ('validating', 'in_progress')"""
        with self._database.transaction() as db:
            db.execute(query, (reason, int(time.time()), number))

    def sweep(self) -> None:
        with self._database.transaction() as db:
            for batch in self.unfinished():
                if batch["expires_at"] <= time.time():
                    self.wind_up(batch["number"], EXPIRED)
            db.execute("DELETE FROM batches WHERE ended_at < ?", (time.time() - KEPT_SECONDS,))


def _describe(row: sqlite3.Row) -> Json:
    plain = ("endpoint", "model", "input_file_id", "status", "output_file_id", "error_file_id")
    times = ("created_at", "expires_at", "in_progress_at", "finalizing_at", "cancelling_at")
    endings = ("completed", "failed", "expired", "cancelled")
    return {
        "id": row["id"],
        "object": "batch",
        "completion_window": "24h",
        **{name: row[name] for name in plain + times},
        **{f"{ending}_at": row["ended_at"] if row["status"] == ending else None for ending in endings},
        "errors": row["errors"] and {"object": "list", "data": msgspec.json.decode(row["errors"])},
        "request_counts": {
            "total": row["total"] or 0,
            "completed": row["completed"],
            "failed": row["failed"],
        },
        "usage": {
            "input_tokens": row["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": row["cached_tokens"]},
            "output_tokens": row["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": row["reasoning_tokens"]},
            "total_tokens": row["prompt_tokens"] + row["completion_tokens"],
        },
        "metadata": msgspec.json.decode(row["metadata"]),
    }
