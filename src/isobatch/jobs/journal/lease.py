"""A file that stands in for a lock, on a file system that has none. It runs out unless it is renewed."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isobatch.errors import IsobatchError, SetupError, os_errors
from isobatch.files.places import Place

LEASE_SECONDS = 60.0
# Where a file appears whole or not at all, and renaming is a copy.
OBJECT_STORES = ("s3", "gcs", "abfs")


class LeaseLost(IsobatchError):
    pass


@contextmanager
def replacing(filesystem: Any, remote: str) -> Iterator[str]:
    """The name to write to, so that the file appears whole or not at all."""
    draft = remote if filesystem.type_name in OBJECT_STORES else f"{remote}.partial"
    yield draft
    if draft != remote:
        filesystem.move(draft, remote)


class Lease:
    def __init__(self, output: Place, lock: Path) -> None:
        """It names the local `lock`. Where that is ours, it has already shown that no other run is alive."""
        self._output, self._fs, self._path = output, output.filesystem, f"{output.path}.lease"
        self._machine = f"{socket.gethostname()}:{lock}".encode(errors="replace")
        self._text = b"%b\n%b" % (self._machine, secrets.token_hex(16).encode())
        self._mutex, self._lost = threading.Lock(), False

    @contextmanager
    def held(self) -> Iterator[None]:
        with os_errors(f"Cannot write {self._output}"):
            found = self._fs.get_file_info(self._path)
            fresh = found.is_file and time.time() - (found.mtime_ns or 0) / 1e9 < LEASE_SECONDS
            if fresh and self._read().partition(b"\n")[0] not in (self._machine, b""):
                raise SetupError(f"Another run is writing {self._output}. If it was killed, wait a minute.")
            self._write()
        done = threading.Event()
        thread = threading.Thread(target=self._keep, args=(done,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            with contextlib.suppress(OSError, LeaseLost):
                self.confirm()
                self._fs.delete_file(self._path)

    def check(self) -> None:
        """Raises LeaseLost if that is known already. It asks nothing of the file system."""
        if self._lost:
            raise LeaseLost(
                f"This run has lost {self._output}.lease, so another has taken the job over. "
                "Run the same command again when that has ended."
            )

    def confirm(self) -> None:
        """Before each change to the output: a run that was suspended may wake up to another's job."""
        with self._mutex:
            self._lost = self._lost or self._read() != self._text
        self.check()

    def _keep(self, done: threading.Event) -> None:
        while not done.wait(LEASE_SECONDS / 4) and not self._lost:
            with contextlib.suppress(OSError, LeaseLost):
                self.confirm()
                with self._mutex:
                    self._write()

    def _read(self) -> bytes:
        try:
            with self._fs.open_input_stream(self._path) as file:
                return bytes(file.read(4096))
        except FileNotFoundError:
            return b""

    def _write(self) -> None:
        with replacing(self._fs, self._path) as draft, self._fs.open_output_stream(draft) as file:
            file.write(self._text)
