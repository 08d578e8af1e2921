"""Timing whole jobs, from the input file to the output file, without loading."""

import logging
import statistics
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import cast

from isobatch.backends import executor_of, open_service
from isobatch.bench import transformers_peer
from isobatch.bench.workloads import write_workloads
from isobatch.engine.cost import operations
from isobatch.engine.sequence import shared_length
from isobatch.errors import SetupError, plural
from isobatch.files.places import place_of
from isobatch.jobs.inputs.batch_file import BatchFile
from isobatch.jobs.job import Job, run_job
from isobatch.jobs.journal.records import read_outcome
from isobatch.kernels.cpu import CpuKernels
from isobatch.loading.options import EngineOptions
from isobatch.models.model import Model
from isobatch.protocol.dialects.chat_template import DEFAULT_DATE
from isobatch.protocol.prompts import prompts_of
from isobatch.protocol.service import Service

log = logging.getLogger(__name__)

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
Rows = list[tuple[list[int], int]]  # Each sequence's prompt, and the length of its answer.


@dataclass
class Timing:
    name: str
    rows: int
    prompt_tokens: int
    unique_prompt_tokens: int
    computed_prompt_tokens: int
    completion_tokens: int
    seconds: float
    planning_seconds: float
    peak_operations_per_second: float
    """The best of the measurements before and after each run. Clocks and neighbours move it."""
    ceiling_seconds: float
    """The products of each unique token, and the head for each sampled one, at the peak rate."""
    digest: str
    transformers_seconds: float | None = None


@dataclass
class Report:
    model: str
    isa: str
    precision: str
    threads: int
    workloads: list[Timing] = field(default_factory=list)


def measure(
    files: list[Path],
    model: str | None,
    revision: str | None,
    options: EngineOptions,
    *,
    scale: float = 1.0,
    repeat: int = 1,
    with_transformers: bool = False,
) -> Report:
    """Each time is the median of `repeat` runs from an empty cache. `scale` sizes the built-in workloads."""
    if with_transformers:
        transformers_peer.check_installed()
    sources = [BatchFile(place_of(file)) for file in files]
    service = open_service(
        model or (sources[0].usual_model() if files else DEFAULT_MODEL),
        revision,
        options,
        DEFAULT_DATE,
    )
    kernels, threads = cast(CpuKernels, service.engine.model.kernels), service.loaded.threads * options.ranks
    if options.ranks > 1:  # The ceiling is that of all their threads.
        kernels = CpuKernels(kernels.numerics, threads)
    report = Report(service.model, kernels.isa, kernels.numerics.precision, threads)
    work = []
    with tempfile.TemporaryDirectory() as folder:
        for file in files or write_workloads(Path(folder), service.engine.model.vocab, scale):
            log.info("Timing %s", file.stem)
            timing, rows = _time_job(service, kernels, file, Path(folder, "out"), repeat, options)
            report.workloads.append(timing)
            work.append(rows)
    if with_transformers:
        peer = transformers_peer.TransformersPeer(
            service.model, revision, kernels.numerics.precision, threads
        )
        for timing, rows in zip(report.workloads, work, strict=True):
            log.info("Timing %s in transformers", timing.name)
            times = []
            for _ in range(repeat):
                start = time.perf_counter()
                peer.generate(rows)
                times.append(time.perf_counter() - start)
            timing.transformers_seconds = statistics.median(times)
    return report


def unique_tokens(prompts: Iterable[list[int]]) -> int:
    """The size of the prompts' prefix tree: what perfect sharing would compute."""
    return sum(len(b) - shared_length(a, b) for a, b in pairwise([[], *sorted(prompts)]))


def _least_operations(model: Model, tokens: int, outputs: int) -> float:
    """The last feed-forward block runs only for the tokens that are followed by an output."""
    last = model.layers[-1].feed_forward if model.head.task == "generate" and not model.stack else None
    spared = 2 * last.work.weights * max(tokens - outputs, 0) if last else 0
    return operations(model).seconds(tokens, 0, outputs) - spared


def _time_job(
    service: Service, kernels: CpuKernels, file: Path, output: Path, repeat: int, options: EngineOptions
) -> tuple[Timing, Rows]:
    job = Job(
        input=place_of(file), model=service.model, adapters=options.adapters(), overwrite=True, progress=False
    )
    times, peak = [], kernels.peak_rate(seconds=0.04, trials=5)
    for _ in range(repeat):
        service.clear()
        summary = run_job(job, place_of(output), lambda *_: executor_of(service)).summary
        if summary.failed:
            raise SetupError(f"{plural(summary.failed, 'row')} of {file.name} failed, so it cannot be timed.")
        times.append(summary.seconds)
        peak = max(peak, kernels.peak_rate(seconds=0.04, trials=5))
    rows = _rows_of(service, job, output)
    unique = unique_tokens(prompt for prompt, _ in rows)
    decoded = sum(max(answer - 1, 0) for _, answer in rows)
    ceiling = _least_operations(service.engine.model, unique + decoded, summary.completion_tokens) / peak
    timing = Timing(
        name=file.stem,
        rows=summary.rows,
        prompt_tokens=summary.prompt_tokens,
        unique_prompt_tokens=unique,
        computed_prompt_tokens=summary.computed_prompt_tokens,
        completion_tokens=summary.completion_tokens,
        seconds=max(statistics.median(times), 1e-3),
        peak_operations_per_second=peak,
        planning_seconds=summary.planning_seconds,
        ceiling_seconds=ceiling,
        digest=summary.digest,
    )
    return timing, rows


def _rows_of(service: Service, job: Job, output: Path) -> Rows:
    (source, task, _), rows = job.open(), Rows()
    with output.open("rb") as records:
        for row, outcome in zip(source.rows(), map(read_outcome, records), strict=True):
            assert outcome is not None
            body, _ = task.request(row, service.processor)
            prompts = prompts_of(body, service.processor) * getattr(body, "n", 1)
            rows += [(prompt.tokens, outcome.completion_tokens // len(prompts)) for prompt in prompts]
    return rows
