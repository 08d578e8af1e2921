"""Running a Batch file to its end."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from isobatch.errors import IsobatchError, RequestError, SetupError, excerpt, valid_text
from isobatch.jobs import records
from isobatch.jobs.batch_file import BatchFile, Row
from isobatch.jobs.forecast import Forecast
from isobatch.jobs.index import Entry
from isobatch.jobs.ledger import MODEL_MISMATCH, Ledger
from isobatch.jobs.manifest import Manifest
from isobatch.jobs.paths import check_paths
from isobatch.jobs.progress import REFRESH_SECONDS, Progress
from isobatch.jobs.summary import Summary
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service, hash_of, seed_for

# The input is indexed in slices between steps, so that the first results do not wait for a huge file.
SCAN_SECONDS = 0.2
# Duplicates and refused rows never fill a step, so feeding also has to end by the clock.
FEED_SECONDS = 0.5
RESUMABLE = "Finished rows are saved. Run the same command again to carry on."


@dataclass(frozen=True, kw_only=True)
class Job:
    input: Path
    output: Path
    model: str | None = None
    """Overrides the model that the rows name."""
    revision: str | None = None
    seed: int = 0
    summary: Path | None = None
    overwrite: bool = False
    progress: bool = True


def run_job(job: Job, load: Callable[[str, str | None], Service]) -> Summary:
    """`load` gives the service for a model's name and revision. It is called once the files are checked."""
    source = BatchFile(job.input)
    output = check_paths(job.input, job.output, job.summary)
    model = job.model or source.usual_model()
    with _explained(job), Ledger(source, output, job.overwrite) as ledger:
        started = time.perf_counter()
        # A resume stays on the commit that the job began with, wherever the Hub's branch has moved since.
        began = ledger.earlier.settings if ledger.earlier else {}
        service = load(
            model, job.revision or (began.get("revision") if began.get("model") == model else None)
        )
        load_seconds = time.perf_counter() - started
        parts = service.identity | {"seed": job.seed}
        settings = {"input": valid_text(job.input), "model": valid_text(model), "revision": service.revision}
        manifest = Manifest(fingerprint=hash_of(parts), parts=parts, settings=settings)
        ledger.begin(manifest)
        summary = _Run(job, ledger, service).to_end(manifest.fingerprint, load_seconds)
        if job.summary:
            _write_summary(summary, job.summary)
        return summary


def _write_summary(summary: Summary, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    except OSError as error:
        raise IsobatchError(
            f"The job is complete, but {path} cannot be written: {error.strerror}."
        ) from error


class _Run:
    def __init__(self, job: Job, ledger: Ledger, service: Service) -> None:
        self._job = job
        self._ledger = ledger
        self._service = service
        self._open: dict[Hashable, tuple[Entry, str | None]] = {}

    def to_end(self, fingerprint: str, load_seconds: float) -> Summary:
        service, engine, progress = self._service, self._service.engine, Progress()
        started, preemptions = time.perf_counter(), engine.scheduler.preemptions
        forecast = Forecast(engine, self._ledger)
        with service.cleared_on_error(), progress.shown() if self._job.progress else contextlib.nullcontext():
            reported = float("-inf")
            while self._feed():
                if self._job.progress and time.monotonic() > reported + REFRESH_SECONDS:
                    progress.status, reported = forecast.status(len(self._open)), time.monotonic()
                for line, outcome in service.step():
                    self._close(*self._open.pop(line), outcome)
                self._ledger.sync()
            self._ledger.finish()
        tally = self._ledger.tally
        return Summary(
            rows=tally.rows,
            succeeded=tally.succeeded,
            failed=tally.failed,
            truncated=tally.truncated,
            resumed=self._ledger.resumed,
            prompt_tokens=tally.prompt_tokens,
            completion_tokens=tally.completion_tokens,
            computed_prompt_tokens=engine.counters.prompt_tokens - forecast.before.prompt_tokens,
            preemptions=engine.scheduler.preemptions - preemptions,
            seconds=round(time.perf_counter() - started, 3),
            planning_seconds=round(self._ledger.planning_seconds, 3),
            load_seconds=round(load_seconds, 3),
            model=valid_text(service.model),
            isa=engine.model.kernels.isa,
            precision=engine.model.kernels.precision,
            threads=service.threads,
            step_tokens=engine.scheduler.step_tokens,
            kv_tokens=engine.kv_tokens,
            fingerprint=fingerprint,
            digest=tally.digest,
        )

    def _feed(self) -> bool:
        """Submits rows until the next step can be full. Says whether there is anything left to do."""
        if not self._ledger.scanned:
            self._ledger.scan(SCAN_SECONDS)
        waiting, deadline = self._ledger.waiting(), time.monotonic() + FEED_SECONDS
        while self._service.hungry and (found := next(waiting, None)):
            entry, row = found
            try:
                self._submit(entry, row)
            except RequestError as error:
                self._close(entry, row.custom_id, error)
            if time.monotonic() > deadline:
                return True
        return self._service.busy or not self._ledger.scanned

    def _submit(self, entry: Entry, row: Row) -> None:
        body = row.request()
        if not self._job.model and row.model not in (None, self._service.model):
            raise RequestError(
                f"model is {excerpt(row.model)}, but this job runs {self._service.model}. "
                "Give --model to run every row on one model.",
                "model",
                MODEL_MISMATCH,
            )
        self._service.submit(
            entry.line, entry.key, body, seed_for(self._job.seed, row.custom_id), planned=True
        )
        self._open[entry.line] = entry, row.custom_id

    def _close(self, entry: Entry, custom_id: str | None, outcome: Json | RequestError) -> None:
        if isinstance(outcome, RequestError):
            self._ledger.write(entry, records.refusal(entry.key, custom_id, entry.line, outcome))
        else:
            self._ledger.write(entry, records.success(entry.key, custom_id, outcome))


@contextlib.contextmanager
def _explained(job: Job) -> Iterator[None]:
    """Turns a failure of the machine into a message that says what to do."""
    try:
        yield
    except SetupError:
        raise
    except OSError as error:
        raise IsobatchError(f"{error.filename or job.output}: {error.strerror}. {RESUMABLE}") from error
    except sqlite3.Error as error:
        raise IsobatchError(
            f"The job's index in the temporary folder failed: {error}. {RESUMABLE}"
        ) from error
    except MemoryError as error:
        raise IsobatchError(
            f"Out of memory. A lower --kv-tokens or --step-tokens needs less. {RESUMABLE}"
        ) from error
