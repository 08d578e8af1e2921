"""Files behind a URI. `file://` takes the same path through the code as an object store."""

import subprocess
import sys
import time

import pytest

import isobatch
from isobatch.checkpoint.packed_cache import cache_folder
from isobatch.files.places import place_of
from isobatch.jobs.job import store_of
from isobatch.jobs.journal.ledger import Ledger
from isobatch.jobs.journal.remote_store import RemoteStore
from isobatch.protocol.hashing import hash_of
from support.batches import choices_by_id, varied_rows
from support.tables import numbered, read_table

HASTY = (
    "from isobatch.jobs.journal import remote_store as r; r.PIECE_SECONDS = 0;"
    "from isobatch.cli import main; main()"
)


def test_a_batch_file(job):
    digest = job.run(varied_rows(9)).digest
    remote = job.output.with_name("remote.jsonl")
    assert isobatch.run(job.input.as_uri(), remote.as_uri(), model=job.model).digest == digest
    assert choices_by_id(remote) == choices_by_id(job.output)
    assert not isobatch.verify(job.input.as_uri(), remote.as_uri()).wrong
    with pytest.raises(isobatch.SetupError, match="both the input and the output"):
        isobatch.run(job.input, job.input.as_uri(), model=job.model, overwrite=True)


def test_verify_downloads_each_file_once(job, monkeypatch):
    job.run(varied_rows(2))
    download, seen = RemoteStore._download, []
    monkeypatch.setattr(RemoteStore, "_download", lambda *given: seen.append(given[1]) or download(*given))
    assert not isobatch.verify(job.input, job.output.as_uri()).wrong
    assert seen == [f"{job.output}.manifest.json", str(job.output)]


def test_a_killed_job_resumes_on_another_machine(table, tmp_path_factory, monkeypatch):
    digest = table.run(numbered(400)).digest
    (folder := table.folder / "remote").mkdir()
    arguments = [*table.arguments, "-o", (folder / "out.parquet").as_uri(), "--max-running", 1]
    with subprocess.Popen([sys.executable, "-c", HASTY, *map(str, arguments)]) as process:
        while process.poll() is None and len(list(folder.glob("*.pieces/*"))) < 4:
            time.sleep(0.001)
        process.kill()

    def resume():
        return isobatch.run(
            table.folder.as_uri() + "/in*.csv", (folder / "out.parquet").as_uri(), **table.options
        )

    monkeypatch.setenv("ISOBATCH_CACHE", str(tmp_path_factory.mktemp("elsewhere")))
    with pytest.raises(isobatch.SetupError, match="Another run"):
        resume()
    monkeypatch.setattr("isobatch.jobs.journal.lease.LEASE_SECONDS", 0.2)
    time.sleep(0.2)
    again = resume()
    assert 0 < again.resumed < 400 and again.digest == digest
    assert read_table(folder / "out.parquet") == table.rows()
    assert {path.name for path in folder.iterdir()} == {
        f"out.parquet{end}" for end in ("", ".journal", ".manifest.json")
    }


def test_credentials_in_a_uri_are_never_shown():
    assert (
        str(place_of("s3://key:secret@bucket/a.csv?region=x&endpoint_override=127.0.0.1:9"))
        == "s3://bucket/a.csv"
    )
    with pytest.raises(isobatch.SetupError) as refusal:
        place_of("nosuch://key:secret@bucket/a.csv")
    assert "secret" not in str(refusal.value)


def test_a_job_that_dies_while_it_writes_its_lease_resumes_at_once(job):
    digest, remote = job.run(varied_rows(2)).digest, job.output.with_name("remote.jsonl").as_uri()

    class Dying:
        """The file has been opened, and so emptied, when the process ends."""

        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            return getattr(self.real, name)

        def open_output_stream(self, path):
            self.real.open_output_stream(path).close()
            raise SystemExit

    store = store_of(place_of(remote), False, cache_folder() / "jobs" / hash_of(str(place_of(remote))))
    store._lease._fs = Dying(store._fs)
    with pytest.raises(SystemExit), store.held():
        pass
    assert isobatch.run(job.input, remote, model=job.model).digest == digest
    assert not list(job.output.parent.glob("*.lease*"))


@pytest.mark.parametrize("fate", ["taken", "released"])
def test_a_job_that_has_lost_its_lease_stops_and_changes_nothing(table, monkeypatch, fate):
    (folder := table.folder / "remote").mkdir()
    write, lease, seen = Ledger.write, folder / "out.csv.lease", {}

    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def suspended(ledger, *given):
        if ledger.tally.rows == 3:
            lease.write_bytes(b"elsewhere:/cache\n1") if fate == "taken" else lease.unlink()
            seen.update(files())
        write(ledger, *given)

    table.write(numbered(9))
    monkeypatch.setattr("isobatch.jobs.journal.remote_store.PIECE_SECONDS", 0)
    with (
        monkeypatch.context() as patch,
        pytest.raises(isobatch.IsobatchError, match=r"lost .*out\.csv\.lease"),
    ):
        patch.setattr(Ledger, "write", suspended)
        isobatch.run(table.input, (folder / "out.csv").as_uri(), max_running=1, **table.options)
    assert files() == seen
    lease.unlink(missing_ok=True)
    assert isobatch.run(table.input, (folder / "out.csv").as_uri(), **table.options).succeeded == 9


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((each, each) for each in ("run#2.jsonl", "a b é.jsonl", "100%.jsonl", "why?a=b.jsonl")),
        ("a%20b.jsonl", "a b.jsonl"),
    ],
)
def test_a_name_in_a_uri_is_taken_as_given(job, typed, name):
    job.run(varied_rows(1))
    isobatch.run(job.input, f"file://{job.output.parent}/{typed}", model=job.model)
    assert choices_by_id(job.output.with_name(name)) == choices_by_id(job.output)
