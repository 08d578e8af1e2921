"""The load on experts: exact for the operator, and with differential privacy for tenants."""

from collections import deque

import numpy as np

from isobatch.privacy.load import Budget, ExpertLoad, Shape
from isobatch.server.database import Database
from isobatch.server.ticket import Ticket
from isobatch.step import Ints

DELTA = 1e-6
# While the disk is full nothing can be published, and requests beyond these go uncounted.
MOST_WAITING = 1 << 14


class Statistics:
    def __init__(self, database: Database, shape: Shape, epsilon: float, horizon: int, identity: str) -> None:
        self._database = database
        saved = database.all("SELECT state FROM statistics")
        self._private = ExpertLoad(
            shape, Budget(epsilon, DELTA, horizon), saved[0][0] if saved else None, identity
        )
        self._waiting: deque[Ints] = deque(maxlen=MOST_WAITING)
        self._unsaved = False
        self.exact = np.zeros((shape.layers, shape.experts), np.int64)
        self.published = self._private.published

    def add(self, ticket: Ticket) -> None:
        if (load := ticket.load()) is not None:
            self._waiting.append(load)

    def update(self, stopping: bool) -> None:
        """For one thread. Noise is on disk before anyone sees it, so that no restart can draw it twice."""
        if self._unsaved:
            self._save()
        for _ in range(len(self._waiting)):
            load = self._waiting.popleft()
            self.exact += load
            self._unsaved |= self._private.add(load)
        if self._unsaved or stopping:
            self._save()

    def _save(self) -> None:
        with self._database.transaction() as db:
            db.execute("REPLACE INTO statistics VALUES (1, ?)", (self._private.save(),))
        self._unsaved, self.published = False, self._private.published
