"""What each tenant has used, by day."""

import datetime
import threading
from typing import NamedTuple

from isobatch.protocol.responses import Json
from isobatch.server.storage.database import Database


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(self, other, strict=True)))


def token_details(body: Json) -> dict[str, int]:
    """Such as `cached_tokens` and `reasoning_tokens`, under the names of a chat or of a response."""
    groups = (
        body["usage"].get(f"{name}_tokens_details") for name in ("prompt", "input", "completion", "output")
    )
    return {name: count for group in groups if group for name, count in group.items()}


class Meter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._mutex = threading.Lock()
        self._unsaved: dict[str, Usage] = {}

    def add(self, tenant: str, usage: Usage) -> None:
        """For interactive requests, which should not wait for the disk. `save` follows within a second."""
        with self._mutex:
            self._unsaved[tenant] = self._unsaved.get(tenant, Usage()).plus(usage)

    def save(self) -> None:
        unsaved: dict[str, Usage] = {}
        try:
            with self._database.transaction():
                with self._mutex:
                    unsaved, self._unsaved = self._unsaved, {}
                for tenant, usage in unsaved.items():
                    self.write(tenant, "interactive", usage)
        except Exception:
            for tenant, usage in unsaved.items():
                self.add(tenant, usage)
            raise

    def write(self, tenant: str, kind: str, usage: Usage) -> None:
        sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in Usage._fields)
        with self._database.transaction() as db:
            db.execute(
                f"INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET {sums}",
                (tenant, _today(), kind, *usage),
            )

    def tenants(self) -> set[str]:
        return {name for (name,) in self._database.all("SELECT DISTINCT tenant FROM usage")} | {
            *self._unsaved
        }

    def report(self, tenant: str) -> Json:
        """It writes nothing, so it works on a full disk."""
        with self._database.transaction():
            rows = self._database.all("SELECT * FROM usage WHERE tenant = ?", tenant)
            unsaved = self._unsaved.get(tenant)
        days = {(row["day"], row["kind"]): Usage(*row[3:]) for row in rows}
        if unsaved:
            days[_today(), "interactive"] = days.get((_today(), "interactive"), Usage()).plus(unsaved)
        total = Usage(*map(sum, zip(*days.values(), strict=True)))
        listed = [{"day": day, "kind": kind} | usage._asdict() for (day, kind), usage in sorted(days.items())]
        return total._asdict() | {"days": listed}


def _today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()
