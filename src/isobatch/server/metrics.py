"""Prometheus metrics. They are exact, so they are for the operator alone."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from isobatch.server.batches.store import BatchStore
from isobatch.server.engine_client import EngineClient
from isobatch.server.tenants.usage import Meter, Usage

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, client: EngineClient, meter: Meter, batches: BatchStore) -> None:
        self._client, self._meter, self._batches = client, meter, batches
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"isobatch_{name}", meaning, buckets=SECONDS, registry=registry)

        self.responses = Counter(
            "isobatch_responses", "HTTP responses.", ["route", "status"], registry=registry
        )
        self.disconnects = Counter("isobatch_disconnects", "Requests whose clients left.", registry=registry)
        self.overruns = Counter(
            "isobatch_pace_overruns", "Tokens that missed their slots.", registry=registry
        )
        self.first_token = histogram("first_token_seconds", "From a streamed request to its first token.")
        self.token_gap = histogram("token_gap_seconds", "Between the tokens of a stream.")
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        engine, now = self._client.service.engine, self._client.loop.occupancy
        unfinished = self._batches.unfinished()
        left = sum((batch["total"] or 0) - batch["completed"] - batch["failed"] for batch in unfinished)
        target = engine.config.latency_target
        for name, meaning, value in (
            ("running_sequences", "Sequences that hold KV pages.", now.running),
            ("waiting_sequences", "Sequences in the engine that have yet to start.", now.waiting),
            ("kv_pages", "Pages in the KV pool.", engine.config.capacity.pages),
            ("kv_pages_used", "Pages that sequences hold. Cached prefixes count as free.", now.used_pages),
            ("unfinished_batches", "Batches that have not ended.", len(unfinished)),
            ("unfinished_batch_rows", "Their rows that have no outcome.", left),
            ("token_gap_target_seconds", "The target time between tokens.", target.seconds if target else 0),
        ):
            yield GaugeMetricFamily(f"isobatch_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Passes through the model.", engine.counters.steps),
            ("computed_tokens", "Tokens that passed through the model.", engine.counters.tokens),
            ("preemptions", "Sequences that had to give up their place.", engine.counters.preemptions),
        ):
            yield CounterMetricFamily(f"isobatch_{name}", meaning, value)
        reports = {tenant: self._meter.report(tenant) for tenant in self._meter.tenants()}
        for name in Usage._fields:
            family = CounterMetricFamily(f"isobatch_{name}", "Each tenant's usage.", labels=["tenant"])
            for tenant, report in reports.items():
                family.add_metric([tenant], report[name])
            yield family
        if self._client.statistics:
            meaning = "Tokens routed to each expert, from the last of each prompt on."
            family = CounterMetricFamily("isobatch_expert_tokens", meaning, labels=["layer", "expert"])
            for layer, counts in enumerate(self._client.statistics.exact.tolist()):
                for expert, count in enumerate(counts):
                    family.add_metric([str(layer), str(expert)], count)
            yield family
