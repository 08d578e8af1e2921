"""A job's time and memory, from running all of it but the model."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from isobatch.jobs.packing.pack_processor import row_processor_for
from isobatch.jobs.rows import Row, Task
from isobatch.loading import sizing
from isobatch.planning.job.dry import DryEngine
from isobatch.planning.job.pilot import Lengths
from isobatch.planning.job.sample import Sample
from isobatch.protocol.service import Service

# No further run of the sample is started after this.
SIMULATED_SECONDS = 15.0
# Python, the libraries and a tokeniser.
PROGRAM_BYTES = 200 << 20


@dataclass(kw_only=True)
class JobPlan:
    """What `isobatch plan INPUT` prints. Counts are for the whole job."""

    seconds: float
    """Without loading."""
    load_seconds: float
    memory_bytes: int
    """For each worker."""
    output_bytes: int
    rows: int
    failed: int
    workers: int
    prompt_tokens: int
    computed_prompt_tokens: int
    completion_tokens: int
    engine_seconds: float
    """If one engine did it all."""
    driver_seconds: float
    """For reading, planning and the journal, which more workers do not shorten."""
    simulated_rows: int
    model: str
    precision: str
    threads: int
    assumptions: list[str] = field(default_factory=list)


@dataclass
class _Run:
    rows: int = 0
    host_seconds: float = 0.0
    journal_seconds: float = 0.0
    tail_seconds: float = 0.0
    """What the last steps cost above the rate of full ones. It is paid once, however long the job."""


def plan_job(
    service: Service, task: Task, sample: Sample, lengths: Lengths, rows: int | None, workers: int
) -> JobPlan:
    ledger, rows = sample.ledger, rows or sample.total
    token = service.processor.tokenizer.encode_chat("q", service.processor.context)[-1]
    engine = DryEngine(service.engine, token, lengths.of)
    run = _simulate(service.on(engine), engine, task, sample)
    scale, tally, counters = rows / run.rows, ledger.tally, engine.counters
    steady = (counters.modelled_seconds + run.host_seconds - run.tail_seconds) * scale
    reading, journal = ledger.planning_seconds * rows / sample.read, run.journal_seconds * scale
    busy = min(workers, rows)
    return JobPlan(
        seconds=reading + run.tail_seconds + (max(steady / busy, journal) if busy > 1 else steady + journal),
        load_seconds=0.0,
        memory_bytes=_memory(service, engine),
        output_bytes=round(ledger.journal.size * scale),
        rows=rows,
        failed=round(tally.failed * scale),
        workers=workers,
        prompt_tokens=round(tally.prompt_tokens * scale),
        computed_prompt_tokens=round(counters.prompt_tokens * scale),
        completion_tokens=round(tally.completion_tokens * scale),
        engine_seconds=steady + run.tail_seconds,
        driver_seconds=reading + journal,
        simulated_rows=run.rows,
        model=service.model,
        precision=str(service.identity["precision"]),
        threads=service.loaded.threads,
        assumptions=[*filter(None, [lengths.assumption]), *_assumptions(sample, run, rows, workers)],
    )


def _simulate(service: Service, engine: DryEngine, task: Task, sample: Sample) -> _Run:
    run, row_processor = _Run(), row_processor_for(service, task)
    deadline, counters = time.monotonic() + SIMULATED_SECONDS, engine.counters

    def fed() -> Iterator[Row]:
        for number, rows in enumerate(sample.runs):
            if not number or time.monotonic() < deadline:
                run.rows += len(rows)
                yield from rows

    # The thread's own time, which other load does not change.
    started, before = time.thread_time(), (0, 0)
    for line, record in row_processor.answer(fed()):
        writing = time.thread_time()
        sample.ledger.write(line, record)
        run.journal_seconds += time.thread_time() - writing
        if run.rows > sample.ledger.tally.rows + engine.occupancy.running:
            before = counters.steps, counters.tokens
            engine.log.clear()
    run.host_seconds = time.thread_time() - started - run.journal_seconds
    usual = before[1] / before[0] if before[0] else engine.config.step_tokens
    for step in engine.log:
        times = max(usual / step[0], 1)
        run.tail_seconds += (
            engine.config.cost.seconds(*step) - engine.config.cost.seconds(*(n * times for n in step)) / times
        )
    return run


def _memory(service: Service, engine: DryEngine) -> int:
    workspace = engine.largest * sizing.token_workspace(engine.model)
    return service.loaded.weight_bytes + engine.touched_bytes + workspace + PROGRAM_BYTES


def _assumptions(sample: Sample, run: _Run, rows: int, workers: int) -> Iterator[str]:
    yield "The machine is as fast as when its steps were timed. --calibrate times them again."
    if sample.total > sample.read:
        yield f"The first {sample.read:,} rows were read, and the count is estimated from the input's size."
    if run.rows < rows:
        yield f"All {rows:,} rows are like the {run.rows:,} that were simulated, and share prefixes as much."
    if any(row.pack for row in sample.rows):
        yield "No packed answer is confident and no pack is flagged, so every round is asked."
    if workers > 1:
        yield (
            f"The {workers:,} workers are each like this machine, stay equally busy and never fail. "
            "Starting them and moving rows take no time."
        )
        yield (
            "One driver reads and sorts all the rows before any runs, at the rate seen here, and has the "
            "disk for them. To go faster than it can, split the input into several jobs."
        )
