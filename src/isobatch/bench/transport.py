"""Timing the transport by the experiments of Baydamirli et al. (2026), with all ranks in this process.

Proxies and receivers sleep when idle, so the times include waking them.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from isobatch.transport.endpoint import NO_SIGNAL, Endpoint, Path
from isobatch.transport.rendezvous import Listener, Mesh, gather, join

LINKS = {"shared memory": None, "TCP": "127.0.0.1"}
MESSAGE_BYTES = 8
BULK_BYTES, BULK_DEPTH = 256 << 10, 64
USUAL = {"batch": 16, "queues": 1, "peers": 1}
SWEEPS = {"batch": (1, 4, 64), "queues": (2, 4), "peers": (2, 4)}


@dataclass(frozen=True)
class Latency:
    """Medians, for one message in flight."""

    link: str
    path: str
    issue_seconds: float
    completion_seconds: float


@dataclass(frozen=True)
class Rate:
    link: str
    path: str
    batch: int
    queues: int
    peers: int
    messages_per_second: float


@dataclass(frozen=True)
class Probe:
    """How long a signal takes to arrive while bulk is being sent."""

    link: str
    queue: str
    median_seconds: float
    p99_seconds: float
    bulk_bytes_per_second: float


@dataclass
class TransportReport:
    latencies: list[Latency] = field(default_factory=list)
    rates: list[Rate] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)


def measure_transport(scale: float) -> TransportReport:
    report, samples = TransportReport(), max(round(1000 * scale), 10)
    for link in LINKS:
        for path in Path:
            report.latencies.append(_latency(link, path, 5 * samples))
            for change in [{}, *({name: value} for name, values in SWEEPS.items() for value in values)]:
                report.rates.append(_rate(link, path, min(200 * samples, 1 << 20), **USUAL | change))
        report.probes += [_probe(link, reserved, samples) for reserved in (False, True)]
    return report


def local_meshes(ranks: int, queues: int, host: str | None) -> list[Mesh]:
    listener, secret = Listener(host), secrets.token_bytes(32)
    with ThreadPoolExecutor(ranks) as pool:
        others = pool.map(lambda rank: join(listener.address, rank, ranks, queues, secret), range(1, ranks))
        return [gather(listener, ranks, queues, secret), *others]


@contextmanager
def local_endpoints(
    ranks: int, queues: int, host: str | None, size: int, batch: int = 16
) -> Iterator[list[Endpoint]]:
    with ThreadPoolExecutor(ranks) as pool:
        ends = list(
            pool.map(lambda mesh: Endpoint(mesh, size, size, batch), local_meshes(ranks, queues, host))
        )
    try:
        yield ends
    finally:
        for end in ends:
            end.close()


def _latency(link: str, path: Path, samples: int) -> Latency:
    puts = np.tile([1, 0, 0, MESSAGE_BYTES, NO_SIGNAL], (samples, 1))
    with local_endpoints(2, 1, LINKS[link], MESSAGE_BYTES) as (sender, _):
        return Latency(link, path.name, *np.median(sender.native.time_puts(0, puts, path), 0).tolist())


def _rate(link: str, path: Path, messages: int, batch: int, queues: int, peers: int) -> Rate:
    """Each queue has a thread that posts to it, a batch to each peer in turn."""
    puts = np.tile([0, 0, 0, MESSAGE_BYTES, NO_SIGNAL], (messages // queues, 1))
    puts[:, 0] = 1 + np.arange(len(puts)) // batch % peers
    with local_endpoints(1 + peers, queues, LINKS[link], MESSAGE_BYTES, batch) as (sender, *_):

        def post(queue: int) -> None:
            sender.put(queue, puts, path)
            sender.flush(queue)

        times = []
        with ThreadPoolExecutor(queues) as pool:
            for _trial in range(5):
                start = time.perf_counter()
                list(pool.map(post, range(queues)))
                times.append(time.perf_counter() - start)
    return Rate(link, path.name, batch, queues, peers, len(puts) * queues / float(np.median(times)))


def _probe(link: str, reserved: bool, samples: int) -> Probe:
    done, times = threading.Event(), []
    with local_endpoints(2, 2, LINKS[link], BULK_BYTES) as (sender, receiver), ThreadPoolExecutor(1) as pool:

        def load() -> None:
            while not done.is_set():
                sender.put(0, [(1, 0, 0, BULK_BYTES, NO_SIGNAL)] * BULK_DEPTH)
                sender.flush(0)

        loading, began = pool.submit(load), time.perf_counter()
        try:
            for count in range(1, samples + 1):
                time.sleep(0.001)
                start = time.perf_counter()
                sender.put(int(reserved), [(1, 0, 0, 0, 0)])
                receiver.wait(0, 0, count)
                times.append(time.perf_counter() - start)
            carried = receiver.native.bytes_received / (time.perf_counter() - began)
        finally:
            done.set()
        loading.result()
    median, p99 = np.percentile(times, [50, 99]).tolist()
    return Probe(link, "reserved" if reserved else "shared", median, p99, carried)
