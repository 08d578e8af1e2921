"""All the parts of a running server, and the order in which they start and stop."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from isobatch.machine import return_freed_memory
from isobatch.server.batch_rows import BatchRows
from isobatch.server.batch_store import BatchStore
from isobatch.server.chore import Chore
from isobatch.server.clerk import Clerk
from isobatch.server.database import Database
from isobatch.server.desk import Desk
from isobatch.server.feeder import Feeder
from isobatch.server.file_store import FileStore
from isobatch.server.limits import Gate
from isobatch.server.metrics import Metrics
from isobatch.server.pacing import Pace
from isobatch.server.settings import Settings
from isobatch.server.tenants import Keyring
from isobatch.server.usage import Meter

log = logging.getLogger(__name__)


class State:
    def __init__(self, settings: Settings, keyring: Keyring, database: Database) -> None:
        self.settings, self.keyring, self.started = settings, keyring, int(time.time())
        self.pace = Pace(settings.pace / 1000, settings.pace_prompt) if settings.pace else None
        self.gates: defaultdict[str, Gate] = defaultdict(Gate)
        self.desk = desk = Desk(settings, database)
        self.meter = Meter(database)
        self.files = FileStore(database)
        self.batches = BatchStore(database, self.files, desk.names[0], desk.identity, settings.batch_hours)
        self.metrics = Metrics(desk, self.meter, self.batches)
        rows = BatchRows(database, self.meter, keyring, self.files, desk.statistics)
        self.clerk = Clerk(database, self.files, self.batches, rows)
        self.feeder = Feeder(desk, keyring, self.files, self.batches, rows)
        self.clerk.on_change, self.feeder.on_change = self.feeder.chore.nudge, self.clerk.chore.nudge
        self._accounts = Chore("saving usage", self._save)

    @contextmanager
    def running(self) -> Iterator[None]:
        for batch in self.batches.unfinished():
            if batch["identity"] != self.desk.identity:
                log.warning(
                    "%s was created on %s with other weights, precision or date, or by another version. "
                    "It waits for that server to return, or for its expiry.",
                    batch["id"],
                    batch["model"],
                )
        with ExitStack() as stack:
            for part in (self.desk.loop, self._accounts, self.clerk.chore, self.feeder.chore):
                part.start()
                stack.callback(part.stop)
            yield

    def _save(self) -> bool:
        return_freed_memory()
        self.meter.save()
        return bool(self.desk.statistics and self.desk.statistics.update())
