"""An output on a file system that can neither append nor lock, such as an object store.

The job works on local copies. What it appends to the journal goes up in numbered pieces, which the
next run joins to the journal, on whichever machine it starts. A lease stands in for the lock.
"""

import contextlib
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pyarrow import fs

from isobatch.errors import SetupError
from isobatch.files.places import Place, reason
from isobatch.jobs.output_file import OutputFile
from isobatch.jobs.store import JOURNAL, MANIFEST, Store

# A piece goes up this often, or after a hundredth of the time so far, which keeps the pieces few.
PIECE_SECONDS = 2.0
LEASE_SECONDS = 60.0
# Where a file appears whole or not at all, and renaming is a copy.
OBJECT_STORES = ("s3", "gcs", "abfs")


class RemoteStore(Store):
    def __init__(self, place: Place, folder: Path, is_table: bool) -> None:
        """`folder` is for the local copies."""
        super().__init__(place, folder / "copies" / "output", is_table)
        self._fs = place.filesystem
        self._pieces, self._lease = f"{place.path}.pieces", f"{place.path}.lease"
        # In the order of publishing: a manifest must never stand beside results that it does not describe.
        self._copies = {self.journal: place.path + JOURNAL * is_table, self.manifest: place.path + MANIFEST}
        self._copies |= {self.output: place.path}
        self._sent: int | None = None
        self._count = 0
        self._started = self._last = time.monotonic()

    @contextmanager
    def held(self) -> Iterator[None]:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        with closing(OutputFile(self.output.parent.with_name("lock"), self.name)), self._leased():
            try:
                shutil.rmtree(self.output.parent, ignore_errors=True)
                self.fetch(*self._copies)
                yield
            finally:
                with contextlib.suppress(OSError):
                    self.appended(last=True)
                shutil.rmtree(self.output.parent, ignore_errors=True)

    def fetch(self, *wanted: Path) -> None:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        for local, remote in self._copies.items():
            if local in wanted and self._fs.get_file_info(remote).is_file:
                self._download(remote, local)
        if self.journal in wanted:
            listed = self._fs.get_file_info(fs.FileSelector(self._pieces, allow_not_found=True))
            for piece in sorted(info.path for info in listed if info.base_name.isdigit()):
                self._download(piece, self.journal)

    def publish(self) -> None:
        if not self.output.exists() and self._fs.get_file_info(self.place.path).is_file:
            self._fs.delete_file(self.place.path)
        for local, remote in self._copies.items():
            if local.exists():
                self._upload(local, remote)
            if local == self.journal and self._fs.get_file_info(self._pieces).type != fs.FileType.NotFound:
                self._fs.delete_dir(self._pieces)
        self._sent, self._count = self.journal.stat().st_size, 0

    def appended(self, last: bool = False) -> None:
        now = time.monotonic()
        due = now - self._last > max(PIECE_SECONDS, (now - self._started) / 100)
        if self._sent is not None and (last or due) and self.journal.exists():
            piece = self.output.with_name("piece")
            with self.journal.open("rb") as journal, piece.open("wb") as file:
                journal.seek(self._sent)
                shutil.copyfileobj(journal, file)
                end = journal.tell()
            if end > self._sent:
                if not self._count:
                    self._fs.create_dir(self._pieces)
                self._upload(piece, f"{self._pieces}/{self._count:08}")
                self._sent, self._count, self._last = end, self._count + 1, now
        if last:
            self._sent = None

    def _download(self, remote: str, local: Path) -> None:
        with self._fs.open_input_stream(remote, compression=None) as source, local.open("ab") as target:
            shutil.copyfileobj(source, target, 8 << 20)

    def _upload(self, local: Path, remote: str) -> None:
        with self._replacing(remote) as draft:
            fs.copy_files(
                os.fspath(local.absolute()),
                draft,
                source_filesystem=fs.LocalFileSystem(),
                destination_filesystem=self._fs,
                use_threads=False,
            )

    @contextmanager
    def _replacing(self, remote: str) -> Iterator[str]:
        """The name to write to, so that the file appears whole or not at all."""
        draft = remote if self._fs.type_name in OBJECT_STORES else f"{remote}.partial"
        yield draft
        if draft != remote:
            self._fs.move(draft, remote)

    @contextmanager
    def _leased(self) -> Iterator[None]:
        """The lease names the local lock. Where that is ours, it has already shown that no run is alive."""
        holder, done = (
            f"{socket.gethostname()}:{self.output.parent.parent}".encode(errors="replace"),
            threading.Event(),
        )

        def renew() -> None:
            # A kill must not leave an empty lease, which the next run would take for another machine's.
            with self._replacing(self._lease) as draft, self._fs.open_output_stream(draft) as file:
                file.write(holder)

        def keep() -> None:
            while not done.wait(LEASE_SECONDS / 4):
                with contextlib.suppress(OSError):
                    renew()

        try:
            if self._fs.get_file_info(self.place.path).type == fs.FileType.Directory:
                raise SetupError(f"The output {self.name} is a folder. Name a file.")
            found = self._fs.get_file_info(self._lease)
            if found.is_file and time.time() - (found.mtime_ns or 0) / 1e9 < LEASE_SECONDS:
                with self._fs.open_input_stream(self._lease) as file:
                    if file.read(4096) != holder:
                        raise SetupError(
                            f"Another run is writing {self.name}. If it was killed, wait a minute."
                        )
            renew()
        except OSError as error:
            raise SetupError(f"Cannot write {self.name}: {reason(error)}.") from error
        thread = threading.Thread(target=keep, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            with contextlib.suppress(OSError):
                self._fs.delete_file(self._lease)
