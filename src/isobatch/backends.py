"""Choosing where a model runs: in this process, or on expert-parallel ranks."""

import datetime

from isobatch.cluster.expert_parallel.leader import ExpertParallelExecutor, Leader
from isobatch.jobs.executor import Executor, LocalExecutor
from isobatch.loading.devices import chosen
from isobatch.loading.options import EngineOptions
from isobatch.protocol.service import Service


def open_service(
    model: str,
    revision: str | None,
    options: EngineOptions,
    date: datetime.date,
    ray_address: str | None = None,
) -> Service:
    if options.ranks > 1:
        return Leader(model, revision, chosen(options), date, ray_address)
    return Service(model, revision, options, date)


def executor_of(service: Service) -> Executor:
    return ExpertParallelExecutor(service) if isinstance(service, Leader) else LocalExecutor(service)
