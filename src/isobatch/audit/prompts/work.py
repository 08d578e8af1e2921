"""Running the audit's many conversations, and saying how far it has come."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from isobatch.protocol.multi_step import MultiStep, finish
from isobatch.protocol.service import Service

log = logging.getLogger(__name__)
T = TypeVar("T")
AT_ONCE = 32
LINE_SECONDS = 30


@dataclass(frozen=True)
class AuditRunner:
    service: Service

    def all(self, name: str, requests: Sequence[MultiStep[T]]) -> list[T]:
        """It starts with an empty cache, so no result is one that an earlier call computed."""
        self.service.engine.clear()
        return list(counted(name, finish(self.service, requests, AT_ONCE), len(requests)))


def counted(name: str, things: Iterable[T], total: int) -> Iterator[T]:
    log.info(f"{name}: {total:,} prompts")
    shown = time.monotonic()
    for done, thing in enumerate(things, 1):
        yield thing
        if time.monotonic() - shown > LINE_SECONDS and done < total:
            log.info(f"{name}: {done:,} of {total:,}")
            shown = time.monotonic()
