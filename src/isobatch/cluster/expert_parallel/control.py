"""The control channel from rank 0 to the others. Its messages go apart from the rows, between passes."""

import contextlib
import logging
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from isobatch import machine
from isobatch.cluster.expert_parallel import messages
from isobatch.cluster.expert_parallel.messages import Failure, Order, Ready, Report
from isobatch.errors import IsobatchError, PeerGone, PlacementError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30
# For a rank that has failed to say why.
FAILURE_SECONDS = 2
Expected = TypeVar("Expected", Ready, Report)


class ControlChannel:
    def __init__(self, lines: dict[int, Connection], resources: ExitStack) -> None:
        self._lines, self._resources = lines, resources
        self.followers = sorted(lines)
        self._seconds = machine.deadline()
        self._closed = False
        for line in lines.values():
            resources.callback(line.close)
            _limit_waits(line, self._seconds / 2)  # A message that stops part way waits twice.

    def send(self, rank: int, order: Order) -> None:
        if self._closed:
            raise PlacementError(
                "The ranks have stopped, after an error or an interrupt. Load the model again."
            )
        try:
            self._lines[rank].send_bytes(messages.encode(order))
        except BlockingIOError as error:
            raise self._silence(rank) from error
        except OSError as error:
            raise PeerGone(f"Rank {rank} closed its connection.") from error

    def broadcast(self, order: Order) -> None:
        for rank in self.followers:
            self.send(rank, order)

    def receive(self, rank: int) -> Report:
        if not any(self._lines[rank].poll(part) for part in machine.slices(self._seconds)):
            raise self._silence(rank)
        return self._read(rank, Report)

    def receive_ready(self, rank: int) -> Ready:
        """With no deadline, since a download or a first packing can take any time."""
        while not self._lines[rank].poll(PATIENCE_SECONDS):
            log.info("Waiting for rank %d to load the model", rank)
        return self._read(rank, Ready)

    def watch(self) -> None:
        """Raises if a rank has failed. Between jobs no other message comes."""
        for rank, line in list(self._lines.items()):
            if not self._closed and line.poll():
                self._read(rank, Report)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Whatever interrupts this leaves the ranks at different places, so it ends them."""
        try:
            yield
        except PeerGone as error:
            cause = self._first_cause(error)
            self.close()
            raise cause from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def _silence(self, rank: int) -> PlacementError:
        return PlacementError(f"Rank {rank} has not answered for {self._seconds:g} s.")

    def _read(self, rank: int, kind: type[Expected]) -> Expected:
        try:
            message = messages.receive(self._lines[rank])
        except BlockingIOError as error:
            raise self._silence(rank) from error
        except (OSError, EOFError):
            ended = "Its process has ended. It may have been killed, or run out of memory."
            message = Failure.of(PlacementError(ended))
        except PlacementError as error:
            message = Failure.of(error)
        if isinstance(message, kind):
            return message
        del self._lines[rank]
        failure = message if isinstance(message, Failure) else Failure.of(messages.unexpected(message))
        raise failure.error(f"Rank {rank} failed.")

    def _first_cause(self, seen: PeerGone) -> IsobatchError:
        """The error of the rank that failed first, since the others then only lose their peer."""
        deadline = time.monotonic() + FAILURE_SECONDS
        while self._lines and wait(list(self._lines.values()), max(deadline - time.monotonic(), 0)):
            try:
                self._read(next(rank for rank, line in self._lines.items() if line.poll()), Report)
            except PeerGone:
                continue
            except IsobatchError as error:
                return error
        return seen


def _limit_waits(line: Connection, seconds: float) -> None:
    with socket.socket(fileno=os.dup(line.fileno())) as same:
        same.setblocking(True)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            same.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", *divmod(max(round(1e6 * seconds), 1), 10**6))
            )
