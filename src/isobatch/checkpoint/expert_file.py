"""A model's packed experts on disk, read past the page cache.

The file is a block for each expert, layer by layer, and then a JSON trailer.
One that is stale, cut short or of another version is packed again.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import msgspec
from blake3 import blake3

from isobatch.checkpoint.packed_cache import CacheEntry
from isobatch.durable import draft_of, replacing
from isobatch.errors import PlacementError, SetupError, gigabytes, os_errors
from isobatch.kernels.expert_form import ExpertForm
from isobatch.kernels.interface import GatedWeights
from isobatch.kernels.memory import Bytes, zeroed

log = logging.getLogger(__name__)

VERSION = 1
ELSEWHERE = "ISOBATCH_CACHE names another folder."


class CannotPack(SetupError):
    """The cache's folder will not take the file."""


class _Trailer(msgspec.Struct):
    version: int
    key: str
    weights_digest: str
    checksums: list[str]
    checksum: str = ""

    def sealed(self) -> "_Trailer":
        fields = self.version, self.key, self.weights_digest, self.checksums
        return _Trailer(*fields, blake3(msgspec.json.encode(fields)).hexdigest(16))


class ExpertFile:
    def __init__(
        self,
        entry: CacheEntry,
        forms: Sequence[ExpertForm],
        experts: Sequence[GatedWeights],
        digest: Callable[[], str],
        threads: int,
    ) -> None:
        """Opens the file, after packing it if need be. Each of `threads` then holds one expert at a time.

        `forms` has one for each expert. Every block is as large as the largest, and zeros fill the rest.
        """
        self.sizes = [form.bytes for form in forms]
        self.path, self._key, self._size = entry.path, entry.key, max(self.sizes)
        if not self._open(len(experts)):
            with entry.building():
                if not self._open(len(experts)):  # Another process may have packed it meanwhile.
                    try:
                        self._pack(forms, experts, digest, threads)
                    except OSError as error:
                        raise CannotPack(
                            f"Cannot write the packed experts to {self.path.parent}: {error.strerror}. "
                            + ELSEWHERE
                        ) from error
                    if not self._open(len(experts)):
                        raise SetupError(f"{self.path} was changed as soon as it was written. {ELSEWHERE}")

    def read(self, index: int, block: Bytes) -> None:
        """Any thread may call it. An expert's checksum is tested the first time that it is read."""
        start, size, done = index * self._size, self.sizes[index], 0
        with os_errors(f"Cannot read an expert from {self.path}", PlacementError):
            while done < size and (count := os.preadv(self._fd, [block[done:size].data], start + done)):
                done += count
            if not self._direct and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._fd, start, self._size, os.POSIX_FADV_DONTNEED)
        if expected := self._unchecked.get(index):
            block[size:] = 0
        if done < size or (expected and expected != _checksum(block)):
            with contextlib.suppress(OSError):
                if os.path.samestat(self.path.stat(), os.fstat(self._fd)):
                    self.path.unlink()
            raise PlacementError(f"{self.path} is damaged at byte {start:,}. The next start packs it again.")
        self._unchecked.pop(index, None)

    def _open(self, count: int) -> bool:
        try:
            with self.path.open("rb") as file:
                file.seek(count * self._size)
                data = file.read(4096 + 64 * count)
                trailer = msgspec.json.decode(data, type=_Trailer)
                if (trailer.version, trailer.key) != (VERSION, self._key) or trailer != trailer.sealed():
                    return False
                self._fd = os.dup(file.fileno())
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
            return False
        weakref.finalize(self, os.close, self._fd)
        self._direct = _bypass_cache(self._fd, True)
        self.weights_digest, self._unchecked = trailer.weights_digest, dict(enumerate(trailer.checksums))
        return True

    def _pack(
        self,
        forms: Sequence[ExpertForm],
        experts: Sequence[GatedWeights],
        digest: Callable[[], str],
        threads: int,
    ) -> None:
        size = len(experts) * self._size
        for old in (self.path, draft_of(self.path)):
            old.unlink(missing_ok=True)
        if size > (free := shutil.disk_usage(self.path.parent).free):
            raise CannotPack(
                f"The packed experts need {gigabytes(size)}, and {self.path.parent} has {gigabytes(free)} "
                f"free. {ELSEWHERE}"
            )
        log.info("Packing %s of experts into %s. Later starts will find them.", gigabytes(size), self.path)
        blocks: SimpleQueue[Bytes] = SimpleQueue()
        for _ in range(threads):
            blocks.put(zeroed(self._size))

        def write(index: int) -> str:
            block, done = blocks.get(), 0
            try:
                forms[index].pack(experts[index], block)
                while done < len(block):
                    done += os.pwrite(file.fileno(), block[done:].data, index * self._size + done)
                return _checksum(block)
            finally:
                blocks.put(block)

        # The checksums find whatever a power cut may do, so it need not wait for the disk.
        with replacing(self.path, durable=False) as file, ThreadPoolExecutor(threads) as pool:
            file.truncate(size)  # Writes that extend a file take turns.
            _bypass_cache(file.fileno(), True)
            checksums = list(pool.map(write, range(len(experts))))
            _bypass_cache(file.fileno(), False)
            trailer = msgspec.json.encode(_Trailer(VERSION, self._key, digest(), checksums).sealed())
            file.seek(size)
            file.write(trailer)


def _checksum(block: Bytes) -> str:
    return blake3(block.data).hexdigest(16)


def _bypass_cache(fd: int, bypass: bool) -> bool:
    """Says whether the file system allows it."""
    try:
        if hasattr(fcntl, "F_NOCACHE"):  # macOS
            fcntl.fcntl(fd, fcntl.F_NOCACHE, int(bypass))
        else:
            flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT * bypass)
    except (AttributeError, OSError):
        return False
    return True
