"""Where both kinds of traffic meet the model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from isobatch.cluster.expert_parallel.leader import open_service
from isobatch.errors import valid_text
from isobatch.loading.serving import profiled_target
from isobatch.loading.sizing import expert_shape
from isobatch.privacy.load import Shape
from isobatch.protocol.bodies import Body
from isobatch.protocol.choice import Origin
from isobatch.protocol.conventions import CURRENT, Conventions
from isobatch.server.engine_loop import EngineLoop
from isobatch.server.request_state import RequestState
from isobatch.server.settings import Settings
from isobatch.server.storage.database import Database
from isobatch.server.tenants.keyring import Tenant
from isobatch.server.tenants.memory import LONGEST_TEXT, Claim
from isobatch.server.tenants.statistics import Statistics


class EngineClient:
    def __init__(self, settings: Settings, database: Database) -> None:
        # Bursts of guessed tokens tell an observer something of an answer, so they must be asked for.
        options = replace(settings.engine, draft_tokens=settings.engine.draft_tokens or 0)
        options = replace(options, multi_tenant=bool(settings.tenants))
        self.service = open_service(settings.model, settings.revision, options, settings.date)
        self.service.processor.tokenizer.longest_text = LONGEST_TEXT
        self.names = list(dict.fromkeys(map(valid_text, [settings.model, *settings.aliases])))
        self.identity = self.service.system_fingerprint
        self.loop = EngineLoop(self.service)
        self.statistics = None
        self._shares_cache = settings.shares_cache
        engine, gap = self.service.engine, settings.token_gap or settings.pace
        if not self.service.processor.embeds:
            engine.scheduler.target = profiled_target(engine, gap and gap / 1000)
        if (shape := Shape(*expert_shape(engine.model))).layers:
            engine.counts_load = True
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
        cache, longest = "" if self._shares_cache else tenant.name, tenant.limits.answer_tokens
        origin = Origin(None, seed, cache, False, background, longest, conventions)
        return RequestState(self.service, body, name, origin, memory)

    def arrival(self, is_batch: bool) -> AbstractContextManager[int | None]:
        return self.statistics.arrival(is_batch) if self.statistics else nullcontext()
