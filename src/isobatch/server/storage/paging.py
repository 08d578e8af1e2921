"""OpenAI's lists."""

import sqlite3
from collections.abc import Callable

from isobatch.errors import RequestError, excerpt
from isobatch.protocol.responses import Json
from isobatch.server.storage.database import Database


def number_after(database: Database, table: str, tenant: str, after: str | None, newest_first: bool) -> int:
    """The number from which a page starts, exclusive."""
    if not after:
        return 2**62 if newest_first else 0
    if found := database.all(f"SELECT number FROM {table} WHERE tenant = ? AND id = ?", tenant, after):
        return int(found[0][0])
    raise RequestError(f"after is {excerpt(after)}, which is not among your {table}.", "after")


def page_of(rows: list[sqlite3.Row], limit: int, describe: Callable[[sqlite3.Row], Json]) -> Json:
    """`rows` has one more than `limit` if there are more."""
    data = [describe(row) for row in rows[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(rows) > limit}
