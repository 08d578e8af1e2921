"""The server's handle on its engine. Interactive requests and batch rows both enter through it."""

import datetime
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from isobatch.errors import valid_text
from isobatch.kernels.numerics import numerics_of
from isobatch.loading.options import EngineOptions
from isobatch.loading.serving import for_serving
from isobatch.privacy.load import Shape
from isobatch.protocol.bodies import Body
from isobatch.protocol.conventions import CURRENT, Conventions
from isobatch.protocol.origin import Origin
from isobatch.protocol.service import Service
from isobatch.server.engine_loop import EngineLoop
from isobatch.server.request_state import RequestState
from isobatch.server.settings import Settings
from isobatch.server.storage.database import Database
from isobatch.server.tenants.keyring import Tenant
from isobatch.server.tenants.memory import LONGEST_TEXT, Claim
from isobatch.server.tenants.statistics import Statistics
from isobatch.step import SharingKey

log = logging.getLogger(__name__)

OpenService = Callable[[str, str | None, EngineOptions, datetime.date], Service]


class EngineClient:
    def __init__(self, settings: Settings, database: Database, open_service: OpenService) -> None:
        self.names = list(dict.fromkeys(map(valid_text, [settings.model, *settings.aliases])))
        options = replace(
            settings.engine,
            # Bursts of draft tokens tell an observer something of an answer, so they must be asked for.
            draft_tokens=settings.engine.draft_tokens or 0,
            multi_tenant=bool(settings.tenants),
            numerics_version=_numerics_version(database),
        )
        service = open_service(settings.model, settings.revision, options, settings.date)
        used = service.engine.model.kernels.numerics
        if used != numerics_of(used.precision, device=service.identity["device"]):
            log.warning("Keeping numerics version %d until a start finds no batch unfinished.", used.version)
        gap = settings.token_gap or settings.pace
        self.service = service.on(engine := for_serving(service.engine, gap and gap / 1000))
        self.service.processor.tokenizer.longest_text = LONGEST_TEXT
        self.identity = self.service.system_fingerprint
        self.loop = EngineLoop(self.service)
        self.statistics = None
        self._shares_cache = settings.shares_cache
        if engine.config.counts_load:
            shape = Shape(*engine.model.expert_shape)
            self.statistics = Statistics(
                database, shape, settings.privacy_epsilon, settings.privacy_horizon, self.identity
            )

    def prepare(
        self,
        tenant: Tenant,
        body: Body,
        name: str,
        seed: int,
        memory: Claim,
        background: bool = False,
        conventions: Conventions = CURRENT,
    ) -> RequestState:
        """The only way in, so that no route can forget whose cache a request uses."""
        key = SharingKey("" if self._shares_cache else tenant.name)
        origin = Origin(None, seed, key, False, background, tenant.limits.answer_tokens, conventions)
        return RequestState(self.service, body, name, origin, memory)

    def arrival(self, is_batch: bool) -> AbstractContextManager[int | None]:
        return self.statistics.arrival(is_batch) if self.statistics else nullcontext()


def _numerics_version(database: Database) -> int | None:
    """That of the oldest unfinished batch, which could not otherwise go on."""
    oldest = database.all("SELECT numerics FROM batches WHERE ended_at IS NULL ORDER BY number LIMIT 1")
    return oldest[0]["numerics"] if oldest else None
