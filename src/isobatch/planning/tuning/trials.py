"""Timing some rows under one choice of settings, in this process or on a Ray worker."""

import gc
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from isobatch.checkpoint.files import ModelFiles
from isobatch.checkpoint.tensors import Tensors
from isobatch.cluster.recipe import Recipe
from isobatch.jobs.journal import records
from isobatch.jobs.packing.pack_processor import row_processor_for
from isobatch.jobs.rows import Row, Task
from isobatch.jobs.summary import Tally
from isobatch.jobs.tuned import Settings
from isobatch.loading import sizing
from isobatch.loading.loader import precision_of
from isobatch.loading.options import EngineOptions


class Defaults(NamedTuple):
    step_tokens: int
    most_step_tokens: int
    threads: int
    precisions: list[str]
    """The values of --precision that mean the one in use."""
    load_seconds: float


class Trial(NamedTuple):
    seconds: float
    tokens: int
    widest: int
    """The most sequences that ran at once."""
    tally: Tally | None
    """None if it was given up."""


class Trials:
    def __init__(self, recipe: Recipe, task: Task) -> None:
        self._recipe, self._task = recipe, task
        self._threads: int | None = None

    def load(self) -> Defaults:
        started, recipe = time.perf_counter(), self._recipe
        self._service = service = recipe.service()
        self._task.check(service)
        scheduler, precision = service.engine.scheduler, service.identity["precision"]
        self._usual = scheduler.step_tokens, recipe.options.max_running or 1 << 31
        files = ModelFiles(recipe.location, service.revision)
        usual = precision_of(Tensors(files.name, files.weight_files()), EngineOptions())
        return Defaults(
            scheduler.step_tokens,
            max(sizing.most_step_tokens(service.engine.model), scheduler.step_tokens),
            service.threads,
            [precision, "auto"] if precision == usual else [precision],
            time.perf_counter() - started,
        )

    def run(self, settings: Settings, rows: Sequence[Row], most_seconds: float) -> Trial:
        if settings.threads != self._threads:
            self._reload(settings.threads)
        service, engine, tally, widest = self._service, self._service.engine, Tally(), 0
        engine.scheduler.step_tokens = settings.step_tokens or self._usual[0]
        engine.scheduler.max_running = settings.max_running or self._usual[1]
        service.clear()  # The new scheduler takes those, and has nothing cached.
        row_processor, waiting = row_processor_for(service, self._task), iter(rows)
        tokens, started = engine.counters.tokens, time.perf_counter()
        while (seconds := time.perf_counter() - started) < most_seconds and tally.rows < len(rows):
            for _, record in row_processor.feed(waiting):
                tally.add(records.outcome_of(record))
            ended = [records.outcome_of(record) for _, record in row_processor.step()]
            widest = max(widest, len(engine.scheduler.running) + len(ended))
            for outcome in ended:
                tally.add(outcome)
        return Trial(
            seconds, engine.counters.tokens - tokens, widest, tally if tally.rows == len(rows) else None
        )

    def _reload(self, threads: int | None) -> None:
        del self._service
        gc.collect()
        options = replace(self._recipe.options, threads=threads or self._recipe.options.threads)
        self._service, self._threads = replace(self._recipe, options=options).service(), threads
