"""Running a job to its end."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from isobatch.checkpoint.files import whole_path
from isobatch.checkpoint.packed_cache import cache_folder
from isobatch.errors import (
    IsobatchError,
    PlacementError,
    SetupError,
    os_errors,
    plural,
    reason,
    valid_text,
)
from isobatch.files.frame import Frame
from isobatch.files.places import Place
from isobatch.files.reading import Reading
from isobatch.files.writers import check_format, joint_schema
from isobatch.jobs.columns import OutputColumns
from isobatch.jobs.evaluation import Evaluation, Gold, Scorer
from isobatch.jobs.executor import EngineInfo, Executor, WorkDone
from isobatch.jobs.export import check_untouched, export
from isobatch.jobs.inputs.batch_file import BatchFile, BatchTask
from isobatch.jobs.inputs.table_source import TableFile, TableFrame, TableSource
from isobatch.jobs.inputs.table_spec import FIRST_CONFIDENCE, PARTS, TableSpec
from isobatch.jobs.inputs.table_task import TableTask
from isobatch.jobs.journal.ledger import Ledger
from isobatch.jobs.journal.manifest import START_OVER, Manifest, parse_manifest, read_manifest
from isobatch.jobs.journal.store import Store, local_store
from isobatch.jobs.progress import Progress
from isobatch.jobs.resuming import Changes, NewLimit
from isobatch.jobs.rows import Task
from isobatch.jobs.summary import Summary
from isobatch.protocol.conventions import CURRENT, Conventions
from isobatch.protocol.hashing import hash_of
from isobatch.protocol.responses import Json

log = logging.getLogger(__name__)

RESUMABLE = "Finished rows are saved. Run the same command again to carry on."
PACKED = (
    "--pack lies outside the same-bits promise: a row's label depends on the rows that share its prompt, "
    "and their text can steer it. The same job still gives the same results."
)
# So many rows may be edited or gone, however few are left, before another table is suspected.
USUAL_EDITS = 10


@dataclass(frozen=True, kw_only=True)
class Job:
    input: Place | Frame
    model: str | None = None
    """Overrides the model that the rows name."""
    revision: str | None = None
    adapters: dict[str, str] = field(default_factory=dict)
    """As `EngineOptions.adapters` gives them."""
    seed: int = 0
    spec: TableSpec | None = None
    """None for a Batch file."""
    reading: Reading = field(default_factory=Reading)
    limit: int | None = None
    sample: int | None = None
    gold: Gold | None = None
    summary: Path | None = None
    overwrite: bool = False
    retry_failed: bool = False
    progress: bool = True
    conventions: Conventions = CURRENT

    def as_begun(self, manifest: Manifest) -> "Job":
        """This job with the wording, reading rules and conventions of its stored manifest."""
        began, spec = manifest.resumed, self.spec
        if spec and began.spec:
            spec = msgspec.structs.replace(spec, wording=began.spec.wording)
            if spec.confidence == "auto" and began.spec.confidence is None:
                spec = msgspec.structs.replace(spec, confidence=FIRST_CONFIDENCE)
        reading = replace(self.reading, rules=began.reading.rules)
        return replace(self, conventions=began.conventions, spec=spec, reading=reading)

    def open(self) -> tuple[BatchFile | TableFile | TableFrame, Task, str]:
        """The input, what is asked of its rows, and the model. All that can be refused without a model is."""
        if self.limit and self.sample:
            raise SetupError("Give --limit or --sample, not both.")
        if self.gold and not (self.spec and (self.spec.labels or self.spec.classify)):
            raise SetupError("--gold needs --labels or --classify.")
        source, task, model = self._open()
        if self.sample:
            source.choose(self.sample, self.seed)
        return source, task, model

    def _open(self) -> tuple[BatchFile | TableFile | TableFrame, Task, str]:
        named = tuple(filter(None, self.adapters))
        if not self.spec:
            if not isinstance(self.input, Place):
                raise SetupError("A frame needs a prompt, such as prompt='{text}'.")
            if self.reading != Reading(encoding=self.reading.encoding, rules=self.reading.rules):
                raise SetupError(
                    "--delimiter, --sheet, --records and --image-folder are for tables, and need --prompt."
                )
            if named and not self.model:
                raise SetupError("With --adapter NAME=DIR, give --model too, since the rows name adapters.")
            batch = BatchFile(self.input, self.reading)
            model = self.model or batch.usual_model()
            # Beside adapters a row's model counts, or a misspelt one would silently get the base model.
            only = model if named or not self.model else None
            return batch, BatchTask(self.seed, only, self.conventions, named, self.model), model
        if named:
            raise SetupError("A table's rows name no model, so its adapter takes no name: --adapter DIR.")
        table: TableFile | TableFrame
        if isinstance(self.input, Place):
            table = TableFile(self.input, self.spec, self.reading)
        else:
            table = TableFrame(self.input, self.spec, self.reading)
        OutputColumns(self.spec, table.cells.columns)
        if next(table.rows(), None) is None:
            raise SetupError(f"{table.name} has no rows.")
        if not self.model:
            raise SetupError("A table needs --model, a Hub name or a folder.")
        return table, TableTask(self.spec, self.seed, self.conventions, table.images), self.model


OpenExecutor = Callable[[str, str | None, dict[str, Any]], Executor]
"""Takes the model's name, its revision and the fingerprint parts of a job that resumes."""


class Finished(NamedTuple):
    summary: Summary
    evaluation: Evaluation | None
    frame: Any
    """For a frame, its rows with their answers."""


def run_job(job: Job, output: Place, open_executor: OpenExecutor) -> Finished:
    """The executor is opened once the files are checked. A frame's `output` is its journal."""
    has_table = job.spec is not None and isinstance(job.input, Place)
    store = store_of(output, has_table, cache_folder() / "jobs" / hash_of(str(output)))
    # Whatever is wrong with the manifest is reported below, under the lock.
    with contextlib.suppress(OSError, ValueError, RecursionError, SetupError, msgspec.MsgspecError):
        if not job.overwrite and (stored := store.stored_manifest()):
            job = job.as_begun(parse_manifest(stored, store.name))
    source, task, model = job.open()
    _check_files(job, source, store)
    scorer = Scorer(source, job.gold, job.limit) if job.gold and isinstance(source, TableSource) else None
    if scorer and job.spec and job.spec.labels:
        scorer.check(job.spec.labels)
    with explained(store), store.held(), Ledger(source, store, job.limit, bool(job.sample)) as ledger:
        earlier = None if job.overwrite else _earlier(job, ledger)
        # Which rows a new limit changes depends on the model's context.
        before, now = (
            earlier.parts.get("max_tokens") if earlier else None,
            job.spec.max_tokens if job.spec else None,
        )
        if earlier and before == now:
            _resume(job, ledger, earlier, None)
        started = time.perf_counter()
        # A resume stays on the commit that the job began with, wherever the Hub's branch has moved since.
        began = earlier.settings if earlier else {}
        revision = job.revision or (began.get("revision") if began.get("model") == model else None)
        executor = open_executor(model, revision, earlier.parts if earlier else {})
        info = executor.prepare(task)
        loaded = time.perf_counter()
        if earlier and before != now:
            unmarked = bool(job.spec and job.spec.truncate and not job.spec.reports_cuts)
            _resume(job, ledger, earlier, NewLimit(before, now, info, unmarked))
        if isinstance(source, TableSource) and source.spec.classify:
            source.spec = msgspec.structs.replace(source.spec, classes=info.classes)
            job = replace(job, spec=source.spec)
            if scorer:
                scorer.check(info.classes)
        if job.spec and job.spec.pack:
            log.warning(PACKED)
        manifest = _begin(job, ledger, model, info, earlier)
        work = _run(executor, ledger, task, manifest, Progress() if job.progress else None)

        def records() -> Iterator[Json]:
            return map(msgspec.json.decode, ledger.lines())

        labels, frame = (job.spec.labels or job.spec.classes) if job.spec else (), None
        evaluation = scorer.evaluate(labels, records()) if scorer else None
        if isinstance(source, TableFrame):
            added = OutputColumns(source.spec, source.frame.columns).table(records)
            frame = source.frame.joined(source.positions(ledger.tally.rows), added)
        summary = _summary(ledger, manifest, info, work, loaded - started, time.perf_counter() - loaded)
        summary = _with_labels(summary, ledger, labels, evaluation)
    if job.summary:
        write_summary(summary, job.summary)
    return Finished(summary, evaluation, frame)


def _check_files(job: Job, source: BatchFile | TableFile | TableFrame, store: Store) -> None:
    output = store.place
    if isinstance(source, TableFile):
        check_format(output)
        if source.shards[0].kind == "parquet" and output.suffix == ".parquet":
            joint_schema(source.tables)
    elif output.path.endswith((".gz", ".csv", ".tsv", ".parquet")):
        log.warning("The output of a Batch file is plain JSONL, whatever %s is called.", output)
    store.check(job.input if isinstance(job.input, Place) else None, source.shards, job.summary)


def _run(
    executor: Executor, ledger: Ledger, task: Task, manifest: Manifest, progress: Progress | None
) -> WorkDone:
    try:
        with progress.shown() if progress else contextlib.nullcontext():
            work = executor.run(ledger, task, progress)
            ledger.finish()
            if isinstance(ledger.source, TableFile):
                export(ledger, ledger.source, manifest)
            ledger.store.publish()
    except SetupError as error:  # It is too late to be a refusal.
        raise IsobatchError(f"{error} Finished rows are saved.") from error
    return work


def store_of(output: Place, is_table: bool, folder: Path) -> Store:
    """`folder` is for local copies, if the output is elsewhere."""
    if not output.filesystem:
        return local_store(output, is_table)
    from isobatch.jobs.journal.remote_store import RemoteStore

    return RemoteStore(output, folder, is_table)


def fingerprint_parts(job: Job, identity: dict[str, object]) -> dict[str, object]:
    return identity | {"seed": job.seed} | _asked(job)


def _asked(job: Job) -> dict[str, object]:
    return {"conventions": hash_of(job.conventions)} | (job.spec.parts() if job.spec else {})


@contextlib.contextmanager
def explained(store: Store) -> Iterator[None]:
    """Turns a failure of the machine into a message that says what to do."""
    try:
        yield
    except PlacementError as error:
        raise IsobatchError(f"{error} {RESUMABLE}") from error
    except OSError as error:
        raise IsobatchError(f"{error.filename or store.name}: {reason(error)}. {RESUMABLE}") from error
    except sqlite3.Error as error:
        raise IsobatchError(
            f"The job's index in the temporary folder failed: {error}. {RESUMABLE}"
        ) from error
    except MemoryError as error:
        raise IsobatchError(
            f"Out of memory. A lower --kv-tokens or --step-tokens needs less. {RESUMABLE}"
        ) from error


def _earlier(job: Job, ledger: Ledger) -> Manifest | None:
    store = ledger.store
    earlier = read_manifest(store) if ledger.journal.size else None
    if isinstance(ledger.source, TableFile):
        check_untouched(store, earlier)
    if earlier:
        # Before the rows are matched, or a changed prompt would look like changed rows.
        earlier.check_same(_asked(job), store.name, only=(*PARTS, "conventions"))
    return earlier


def _resume(job: Job, ledger: Ledger, earlier: Manifest, limit: NewLimit | None) -> None:
    cuts = bool(job.spec and job.spec.truncate and not earlier.parts.get("truncate"))
    ledger.resume(Changes(job.retry_failed, cuts, limit).run_again)
    if not isinstance(ledger.source, TableFile):
        return
    # Their results would be kept, but the output would lose them.
    gone, known = ledger.spares + ledger.dropped - earlier.resumed.spares, ledger.resumed + ledger.outdated
    holds = f"{ledger.store.name} holds results for {plural(gone, 'row')} that"
    if gone > ledger.expected_rows - known and (job.limit or job.sample):
        option = "--limit" if job.limit else "--sample"
        raise SetupError(f"{holds} {option} leaves out. Run without {option}, or choose another output.")
    if gone > 0 and ledger.undecodable:
        raise SetupError(f"{holds} {ledger.source.name} no longer has. See {ledger.undecodable}")
    if gone > max(known, USUAL_EDITS):
        raise SetupError(
            f"{holds} {ledger.source.name} does not have, so it may be another table. {START_OVER}"
        )


def _begin(job: Job, ledger: Ledger, model: str, info: EngineInfo, earlier: Manifest | None) -> Manifest:
    store, parts = ledger.store, fingerprint_parts(job, info.identity)
    settings: dict[str, object] = {
        "input": ledger.source.name,
        "model": valid_text(model),
        "revision": info.revision,
        "overrides_model": bool(job.model),
        "limit": job.limit,
        "sample": job.sample,
        "reading": asdict(job.reading),
        "conventions": job.conventions,
    }
    if job.adapters:
        settings["adapters"] = {name: valid_text(whole_path(source)) for name, source in job.adapters.items()}
    if job.spec:
        settings |= {
            "question": job.spec,
            "spares": ledger.spares,
            "written": earlier.settings.get("written", []) if earlier else [],
        }
        if earlier and (unguarded := set(earlier.resumed.unguarded) & set(earlier.resumed.written)):
            settings["unguarded"] = sorted(unguarded)
    if earlier and (ledger.resumed or ledger.spares):
        earlier.check_same(parts, store.name, constrained=ledger.source.constrained)
    if isinstance(ledger.source, TableFile) and not earlier:
        store.output.unlink(missing_ok=True)
    ledger.begin()
    # A migration adds parts, and changes no result.
    same = earlier and hash_of(earlier.parts) == hash_of(parts)
    manifest = Manifest(
        fingerprint=earlier.fingerprint if earlier and same else hash_of(parts),
        parts=parts,
        settings=settings,
    )
    # Only now, or a crash could leave old results under the new fingerprint.
    manifest.write(store.manifest)
    store.publish()
    return manifest


def _summary(
    ledger: Ledger, manifest: Manifest, info: EngineInfo, work: WorkDone, load_seconds: float, seconds: float
) -> Summary:
    tally = ledger.tally
    return Summary(
        rows=tally.rows,
        succeeded=tally.succeeded,
        failed=tally.failed,
        truncated=tally.truncated,
        resumed=ledger.resumed,
        prompt_tokens=tally.prompt_tokens,
        completion_tokens=tally.completion_tokens,
        computed_prompt_tokens=work.prompt_tokens,
        preemptions=work.preemptions,
        seconds=round(seconds, 3),
        planning_seconds=round(ledger.planning_seconds, 3),
        load_seconds=round(load_seconds, 3),
        model=manifest.settings["model"],
        isa=info.isa,
        precision=info.identity["precision"],
        threads=info.threads,
        step_tokens=info.step_tokens,
        kv_tokens=info.kv_tokens,
        fingerprint=manifest.fingerprint,
        digest=tally.digest,
        expert_bytes_read=work.expert_bytes_read,
        flagged=tally.flagged,
        truncated_prompts=tally.cut,
        low_label_mass=tally.low_mass,
    )


def _with_labels(
    summary: Summary, ledger: Ledger, labels: Sequence[str], found: Evaluation | None
) -> Summary:
    if len(labels) > 1:
        summary = replace(summary, label_counts={label: ledger.tally.labels[label] for label in labels})
    if not found:
        return summary
    return replace(
        summary,
        scored=found.scored,
        accuracy=found.accuracy,
        accuracy_interval=found.interval,
        confusion=found.confusion,
        mistakes=found.mistakes,
    )


def write_summary(summary: object, path: Path) -> None:
    with os_errors(f"The job is complete, but {path} cannot be written", IsobatchError):
        path.write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
