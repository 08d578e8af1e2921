"""A rank's window, and its writes into the windows of the others."""

import contextlib
import mmap
import os
import socket
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from isobatch import machine
from isobatch.errors import PeerGone, PlacementError
from isobatch.kernels._native import HEADER_BYTES, MOST_WINDOW_BYTES, Courier, Path, PeerError
from isobatch.kernels._native import Endpoint as Native
from isobatch.kernels.memory import Bytes
from isobatch.transport.rendezvous import Mesh

__all__ = ["MOST_WINDOW_BYTES", "NO_SIGNAL", "Endpoint", "Path", "Puts", "reaching_peers"]

NO_SIGNAL = -1
RING_SLOTS = 1024
Puts = Sequence[Sequence[int]] | NDArray[np.int64]
"""Rows of (peer, source, target, bytes, signal). Offsets are in bytes, and multiples of 4."""


class Endpoint:
    """Peers may write the first `open_bytes` of `memory`. csrc/transport/endpoint.h has the rules."""

    def __init__(self, mesh: Mesh, size: int, open_bytes: int, batch: int = 16) -> None:
        """Every rank makes its own at the same time. It takes over the mesh's lines."""
        self.rank, self.ranks, self.peers = mesh.rank, mesh.ranks, sorted(mesh.lines)
        self._seconds = machine.deadline()
        some = mesh.lines[self.peers[0]]
        self.shared = some[0].family == socket.AF_UNIX
        with reaching_peers(), os.fdopen(os.memfd_create("isobatch"), "r+b") as file:
            file.truncate(HEADER_BYTES + size)
            window = _mapped(file.fileno())
            self.memory = window[HEADER_BYTES:]
            self.native = Native(
                self.rank, self.ranks, window, open_bytes, len(some) // 2, batch, RING_SLOTS, self._seconds
            )
            for line, *_ in mesh.lines.values():
                offer = open_bytes.to_bytes(8, "little")
                socket.send_fds(line, [offer], [file.fileno()]) if self.shared else line.sendall(offer)
            for peer, lines in mesh.lines.items():
                self._attach(peer, lines)

    def put(self, queue: int, puts: Puts, path: Path = Path.proxy) -> None:
        with reaching_peers():
            self.native.post(queue, _table(puts), path)

    def flush(self, queue: int) -> None:
        with reaching_peers():
            self.native.flush(queue)

    def wait(self, peer: int, signal: int, count: int) -> None:
        """Until the peer has raised the signal `count` times in all."""
        with reaching_peers():
            if not any(self.native.wait(peer, signal, count, part) for part in machine.slices(self._seconds)):
                raise PlacementError(f"Rank {peer} has not answered for {self._seconds:g} s.")

    def courier(self, queue: int, signal: int, bands: Puts, path: Path, segment: int) -> Courier:
        with reaching_peers():
            return Courier(self.native, queue, signal, _table(bands), path, segment)

    def close(self) -> None:
        self.native.close()

    def _attach(self, peer: int, lines: list[socket.socket]) -> None:
        lines[0].settimeout(self._seconds)
        offer, files, *_ = socket.recv_fds(lines[0], 8, 1)
        lines[0].settimeout(None)
        try:
            if len(offer) != 8 or len(files) != self.shared:
                raise PeerGone(f"Rank {peer} closed its connection.")
            open_bytes = int.from_bytes(offer, "little")
            if open_bytes > (os.fstat(files[0]).st_size - HEADER_BYTES if files else MOST_WINDOW_BYTES):
                raise PlacementError(f"Rank {peer} offers {open_bytes:,} bytes, more than its window holds.")
            window = _mapped(files[0]) if files else None
        finally:
            for file in files:
                os.close(file)
        fds = [line.detach() for line in lines]
        outgoing, incoming = (fds[::2], fds[1::2]) if self.rank < peer else (fds[1::2], fds[::2])
        self.native.attach(peer, window, open_bytes, outgoing, incoming)


@contextlib.contextmanager
def reaching_peers() -> Iterator[None]:
    try:
        yield
    except PeerError as error:
        raise PeerGone(str(error)) from error
    except OSError as error:
        raise PlacementError(f"The ranks cannot exchange rows: {error.strerror or error}.") from error


def _mapped(file: int) -> Bytes:
    return np.frombuffer(mmap.mmap(file, 0), np.uint8)


def _table(puts: Puts) -> NDArray[np.int64]:
    return np.asarray(puts, np.int64).reshape(-1, 5)
