"""An output on a file system that can neither append nor lock, such as an object store.

The job works on local copies. What it appends to the journal goes up in numbered pieces, which the
next run joins to the journal, on whichever machine it starts. A lease stands in for the lock.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pyarrow import fs

from isobatch.errors import SetupError, os_errors
from isobatch.files.places import JOURNAL, MANIFEST, Place
from isobatch.jobs.journal.lease import Lease, LeaseLost, replacing
from isobatch.jobs.journal.output_file import OutputFile
from isobatch.jobs.journal.store import Store

# A piece goes up this often, or after a hundredth of the time so far, which keeps the pieces few.
PIECE_SECONDS = 2.0


class RemoteStore(Store):
    def __init__(self, place: Place, folder: Path, is_table: bool) -> None:
        """`folder` is for the local copies."""
        super().__init__(place, folder / "copies" / "output", is_table)
        self._fs = place.filesystem
        self._pieces, self._lease = f"{place.path}.pieces", Lease(place, folder)
        # In the order of publishing: a manifest must never stand beside results that it does not describe.
        self._copies = {self.journal: place.path + JOURNAL * is_table, self.manifest: place.path + MANIFEST}
        self._copies |= {self.output: place.path}
        self._sent: int | None = None
        self._count = 0
        self._started = self._last = time.monotonic()

    @contextmanager
    def held(self) -> Iterator[None]:
        with os_errors(f"Cannot write {self.name}"):
            if self._fs.get_file_info(self.place.path).type == fs.FileType.Directory:
                raise SetupError(f"The output {self.name} is a folder. Name a file.")
        self.output.parent.mkdir(parents=True, exist_ok=True)
        with closing(OutputFile(self.output.parent.with_name("lock"), self.name)), self._lease.held():
            try:
                shutil.rmtree(self.output.parent, ignore_errors=True)
                self.fetch(*self._copies)
                yield
            finally:
                with contextlib.suppress(OSError, LeaseLost):
                    self.appended(last=True)
                shutil.rmtree(self.output.parent, ignore_errors=True)

    def stored_manifest(self) -> bytes | None:
        journal, pieces = self._fs.get_file_info([self._copies[self.journal], self._pieces])
        if not (journal.size or pieces.type == fs.FileType.Directory):
            return None
        with self._fs.open_input_stream(self._copies[self.manifest]) as file:
            return bytes(file.read())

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
        self._lease.confirm()
        if not self.output.exists() and self._fs.get_file_info(self.place.path).is_file:
            self._fs.delete_file(self.place.path)
        for local, remote in self._copies.items():
            if local.exists():
                self._upload(local, remote)
            if local == self.journal and self._fs.get_file_info(self._pieces).type != fs.FileType.NotFound:
                self._lease.confirm()
                self._fs.delete_dir(self._pieces)
        self._sent, self._count = self.journal.stat().st_size, 0

    def appended(self, last: bool = False) -> None:
        self._lease.check()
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
                    self._lease.confirm()
                    self._fs.create_dir(self._pieces)
                self._upload(piece, f"{self._pieces}/{self._count:08}")
                self._sent, self._count, self._last = end, self._count + 1, now
        if last:
            self._sent = None

    def _download(self, remote: str, local: Path) -> None:
        with self._fs.open_input_stream(remote, compression=None) as source, local.open("ab") as target:
            shutil.copyfileobj(source, target, 8 << 20)

    def _upload(self, local: Path, remote: str) -> None:
        self._lease.confirm()
        with replacing(self._fs, remote) as draft:
            fs.copy_files(
                os.fspath(local.absolute()),
                draft,
                source_filesystem=fs.LocalFileSystem(),
                destination_filesystem=self._fs,
                use_threads=False,
            )
