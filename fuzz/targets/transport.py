"""What a peer or a stranger sends, through pairs of sockets. An input's first byte says at which stage.

The C++ is not instrumented. Coverage comes from a model of the frames, which the window must then equal.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

from isobatch.errors import PlacementError
from isobatch.kernels._native import HEADER_BYTES, PeerError
from isobatch.kernels._native import Endpoint as Native
from isobatch.kernels.memory import zeroed
from isobatch.transport import rendezvous
from isobatch.transport.endpoint import Endpoint
from targets._json import mutate_line

FRAME = struct.Struct("<IIIHBB")
# More is open than the receiver buffers, so that both of its ways of reading are taken.
OPEN, SIZE, SIGNALS, WORD = 9000, 12288, 8, 4
EDGES = [0, 1, 2, 8, 9, 255, 8191, 8192, OPEN, OPEN + 1, OPEN // WORD, 2**30, 2**31, 2**32 - 1]


def seeds(folder: Path) -> Iterator[bytes]:
    small, fence = FRAME.pack(0, 2, 5, 0, 1, 0) + b"hello", FRAME.pack(0, 0, 0, 0, 0, 1)
    yield from (b"f" + small + fence + small, b"f" + FRAME.pack(0, 0, OPEN, 0, 8, 0) + b"a" * OPEN + small)
    yield b"g" + rendezvous.CLAIM.pack(rendezvous.PROTOCOL, 1, 0) + bytes(64)
    yield from (b'0\n["127.0.0.1",1]', b'2\n["\\u0000a",["127.0.0.1",1],"\\u0000b"]')
    yield b"o" + struct.pack("<QH", 64, HEADER_BYTES + 64)
    yield b"r" + struct.pack("!i", 3) + b'"a"'


def mutate(data: bytes, draw: Random) -> bytes | None:
    if data[:1] != b"f":
        return mutate_line(data, draw)
    size = draw.choice([draw.randrange(40), draw.choice(EDGES)])
    target = draw.choice([(OPEN - size) // WORD + draw.randint(-1, 1), draw.choice(EDGES)]) % 2**32
    rest = (draw.choice([0] * 4 + EDGES[:6]) for _ in range(3))
    return b"f" + FRAME.pack(0, target, size, *rest) + draw.randbytes(min(size, OPEN + 8)) + data[1:]


def check(data: bytes, folder: Path) -> None:
    stage, data = data[:1], data[1:]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        framed = stage in (b"0", b"2")
        if stage == b"o":
            _check_offer(data, ours, theirs)
            return
        theirs.sendall(struct.pack("!i", len(data)) * framed + data)
        theirs.shutdown(socket.SHUT_WR)
        if stage == b"f":
            _check_frames(data, ours)
        elif stage == b"g":
            assert rendezvous._challenge(ours, 0, b"secret") == (-1, -1)
        else:
            _check_addresses(2 if stage == b"2" else 0, ours)


def _check_frames(data: bytes, incoming: socket.socket) -> None:
    whole = zeroed(HEADER_BYTES + 2 * SIZE)  # What lies past the window must stay as it is, too.
    end = Native(0, 2, whole[: HEADER_BYTES + SIZE], OPEN, 1, 16, 16, 60)
    outgoing, other = socket.socketpair()
    with other:
        end.attach(1, None, 0, [outgoing.detach()], [incoming.detach()])
        memory, counts, refused, unsure = _model(data)
        try:
            end.wait(1, 0, 2**60, float("inf"))
            raise AssertionError("A signal was raised that nobody sent.")
        except PeerError as error:
            closed = "out of bounds" not in str(error)
        assert closed != refused or (closed and unsure)
        end.close()
    found = whole[HEADER_BYTES:].tobytes()
    assert not any(found[OPEN:]), "A write landed outside the open part of the window."
    if not unsure:
        assert found[:OPEN] == memory
        for signal, count in enumerate(counts if closed else []):
            assert end.wait(1, signal, count, 0)
            with suppress(PeerError):
                assert not end.wait(1, signal, count + 1, 0)


def _model(data: bytes) -> tuple[bytearray, list[int], bool, bool]:
    """The window, the counts of signals, whether a frame is refused, and whether it may stop sooner."""
    memory, counts, at, fences, refused = bytearray(OPEN), [0] * SIGNALS, 0, 0, False
    while at + FRAME.size <= len(data):
        _, target, size, peer, signal, mark = FRAME.unpack_from(data, at)
        if peer or mark > 1 or signal > SIGNALS or target * WORD + size > OPEN:
            refused = True
            break
        at += FRAME.size + size
        payload = data[at - size : at]
        memory[target * WORD : target * WORD + len(payload)] = payload
        if signal and len(payload) == size:
            counts[signal - 1] += 1
        fences += mark
    return memory, counts, refused, fences > 64  # A peer who never reads the answers is dropped.


def _check_offer(data: bytes, ours: socket.socket, theirs: socket.socket) -> None:
    """A peer's shared window, and how much of it the peer says is open."""
    with os.fdopen(os.memfd_create("window"), "r+b") as file, theirs.dup() as line, suppress(PlacementError):
        file.truncate(size := int.from_bytes(data[8:10], "little"))
        socket.send_fds(theirs, [data[:8] or b"\0"], [file.fileno()])
        Endpoint(rendezvous.Mesh(0, 2, {1: [ours, line]}, {}), 64, 64).close()
        assert HEADER_BYTES + int.from_bytes(data[:8], "little") <= size


def _check_addresses(rank: int, control: socket.socket) -> None:
    """Nothing is called and nothing listens, so no address in an input is ever reached."""
    with ExitStack() as stack, suppress(PlacementError):
        line = stack.enter_context(socket.socket(socket.AF_UNIX))
        peer = 0 if rank else 1
        mesh = rendezvous.Mesh(
            rank, 3, {peer: [line]}, {peer: stack.enter_context(Connection(control.detach()))}
        )
        listener = SimpleNamespace(address="\0door", admit=lambda *_: {}, close=lambda: None)
        stand_ins: dict[str, Any] = {"_call": _call, "_mesh": lambda *_: mesh, "Listener": lambda _: listener}
        stack.enter_context(patch.multiple(rendezvous, **stand_ins))
        rendezvous.join("\0a", 2, 3, 1, b"") if rank else rendezvous.gather(cast(Any, listener), 2, 1, b"")


def _call(address: rendezvous.Address, *_: object) -> None:
    """Asserts what the socket module would raise other errors than OSError for."""
    if not isinstance(address, str):
        address[0].encode("idna")
        assert 0 <= address[1] < 65536 and "\0" not in address[0]
