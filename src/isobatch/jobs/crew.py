"""Who answers a job's rows: an engine in this process, or workers elsewhere."""

import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from isobatch.jobs.answerer import Answerer
from isobatch.jobs.forecast import Forecast, RowRate
from isobatch.jobs.ledger import Ledger
from isobatch.jobs.packing.answerer import PackAnswerer, answerer_of
from isobatch.jobs.progress import REFRESH_SECONDS, Progress
from isobatch.jobs.rows import Task
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service

# The input is indexed in slices between steps, so that the first results do not wait for a huge file.
SCAN_SECONDS = 0.2
# Duplicates and refused rows never fill a step, so feeding also has to end by the clock.
FEED_SECONDS = 0.5


class Facts(NamedTuple):
    """What a job records of the engine."""

    revision: str | None
    identity: Json
    isa: str
    threads: int
    step_tokens: int
    kv_tokens: int


class Work(NamedTuple):
    prompt_tokens: int = 0
    preemptions: int = 0
    expert_bytes_read: int = 0

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*parts, strict=True)))


class Crew(Protocol):
    def prepare(self, task: Task) -> Facts:
        """Raises SetupError if the model cannot be loaded, or cannot do the task."""

    def run(self, ledger: Ledger, task: Task, progress: Progress | None) -> Work:
        """Gives every row of the ledger an outcome."""


def work_so_far(service: Service, before: Work = Work()) -> Work:  # noqa: B008
    engine, read = service.engine, service.offload.stream.bytes_read if service.offload else 0
    return Work(
        engine.counters.prompt_tokens - before.prompt_tokens,
        engine.scheduler.preemptions - before.preemptions,
        read - before.expert_bytes_read,
    )


class LocalCrew:
    def __init__(self, service: Service) -> None:
        self._service = service

    def prepare(self, task: Task) -> Facts:
        service, engine = self._service, self._service.engine
        task.check(service)
        return Facts(
            service.revision,
            service.identity,
            engine.model.kernels.isa,
            service.threads,
            engine.scheduler.step_tokens,
            engine.kv_tokens,
        )

    def run(self, ledger: Ledger, task: Task, progress: Progress | None) -> Work:
        service, before = self._service, work_so_far(self._service)
        answerer, reported = answerer_of(service, task), float("-inf")
        forecast, rate = Forecast(service.engine, ledger), RowRate(ledger)
        with service.cleared_on_error():
            while self._feed(ledger, answerer):
                if progress and time.monotonic() > reported + REFRESH_SECONDS:
                    # The engine does not hold a pack's later rounds, so only finished rows tell the pace.
                    packs = isinstance(answerer, PackAnswerer)
                    progress.status = rate.status() if packs else forecast.status(len(answerer.open))
                    reported = time.monotonic()
                for line, record in answerer.step():
                    ledger.write(line, record)
                ledger.sync()
        return work_so_far(service, before)

    def _feed(self, ledger: Ledger, answerer: Answerer) -> bool:
        """Says whether there may be anything left to do."""
        if not ledger.scanned:
            ledger.scan(SCAN_SECONDS)
        before = ledger.tally.rows
        for line, record in answerer.feed(ledger.waiting(), FEED_SECONDS):
            ledger.write(line, record)
        return answerer.busy or ledger.tally.rows > before or not ledger.scanned
