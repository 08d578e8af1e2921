"""Puts, signals and failures, between ranks that this process holds."""

import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from isobatch.bench.transport import LINKS, local_endpoints, local_meshes
from isobatch.errors import PlacementError
from isobatch.transport import rendezvous
from isobatch.transport.endpoint import NO_SIGNAL, Endpoint, Path

either_link = pytest.mark.parametrize("host", LINKS.values(), ids=LINKS)
LOOPBACK = LINKS["TCP"]


@either_link
@pytest.mark.parametrize("path", Path)
def test_both_send_more_than_sockets_hold_before_either_reads(host, path):
    half = 16 << 20
    with local_endpoints(2, 2, host, 2 * half) as ends, ThreadPoolExecutor(2) as pool:

        def trade(end):
            end.memory[:half] = np.random.default_rng(end.rank).integers(0, 256, half, np.uint8)
            peer, piece = 1 - end.rank, half // 4096
            end.put(1, [(peer, at, half + at, piece, NO_SIGNAL) for at in range(0, half, piece)], path)
            end.put(1, [(peer, 0, 0, 0, 3)], Path.direct)  # It must not overtake the proxy.
            end.wait(peer, 3, 1)
            return end.memory[half:].tobytes()

        assert list(pool.map(trade, ends)) == [end.memory[:half].tobytes() for end in reversed(ends)]


@either_link
def test_a_flush_waits_for_every_peer(host):
    with local_endpoints(3, 1, host, 1 << 22) as (sender, *others):
        sender.memory[:] = 7
        sender.put(0, [(peer, 0, 0, 1 << 22, NO_SIGNAL) for peer in (1, 2)])
        sender.flush(0)
        assert all(other.memory[-1] == 7 for other in others)


@either_link
def test_every_field_of_a_put_is_checked(host):
    good = [1, 0, 0, 8, 0]
    bad = {
        0: (0, 2, -1, 2**32 + 1),
        1: (60, -4, 2, 2**34),
        2: (60, -4, 2, 2**34),
        3: (65, -1, 2**32),
        4: (8, -2),
    }
    with local_endpoints(2, 1, host, 64) as (sender, receiver):
        sender.memory[:] = 1
        for field, values in bad.items():
            for value in values:
                with pytest.raises(ValueError, match=r"out of bounds|no such"):
                    sender.put(0, [good, [*good[:field], value, *good[field + 1 :]]])
        sender.flush(0)
        assert not receiver.memory.any()
        sender.put(0, [good])
        receiver.wait(0, 0, 1)
        assert receiver.memory.sum() == 8


@pytest.mark.parametrize(
    ("target", "size", "peer", "signal"),
    [(8, 8, 0, 1), (7, 8, 0, 1), (2**32 - 1, 8, 0, 1), (0, 8, 1, 1), (0, 8, 0, 9)],
)
def test_the_receiver_checks_each_frame_too(target, size, peer, signal):
    ours, theirs = local_meshes(2, 1, LOOPBACK)
    theirs.lines[0][0].sendall((32).to_bytes(8, "little"))
    end, line = Endpoint(ours, 64, 32), theirs.lines[0][1]
    line.sendall(struct.pack("<IIIHBB", 0, 6, 8, 0, 1, 0) + b"\1" * 8)
    end.wait(1, 0, 1)
    line.sendall(struct.pack("<IIIHBB", 0, target, size, peer, signal, 0) + b"\2" * size)
    with pytest.raises(PlacementError, match="Rank 1 sent a write that is out of bounds"):
        end.wait(1, 0, 2)
    assert end.memory.tolist() == [0] * 24 + [1] * 8 + [0] * 32


@either_link
def test_a_silent_peer_and_a_dead_one(host, monkeypatch):
    monkeypatch.setenv("ISOBATCH_DEADLINE", "1")
    with local_endpoints(2, 2, host, 64) as (waiter, other):
        with pytest.raises(PlacementError, match="Rank 1 has not answered for 1 s"):
            waiter.wait(1, 0, 1)
        other.put(1, [(0, 0, 0, 0, 0)], Path.direct)
        other.close()
        waiter.wait(1, 0, 1)  # What it sent before it went still counts.
        with pytest.raises(PlacementError, match="Rank 1 closed its connection"):
            waiter.wait(1, 0, 2)


def test_bulk_that_is_stuck_blocks_its_poster_until_the_deadline_and_no_other_queue(monkeypatch):
    monkeypatch.setenv("ISOBATCH_DEADLINE", "1")
    ours, theirs = local_meshes(2, 2, LOOPBACK)
    theirs.lines[0][0].sendall((1 << 20).to_bytes(8, "little"))
    end = Endpoint(ours, 1 << 20, 0)
    with ThreadPoolExecutor(1) as pool:
        bulk = pool.submit(end.put, 1, [(1, 0, 0, 1 << 20, NO_SIGNAL)] * 2000)
        theirs.lines[0][2].recv(1)
        end.put(0, [(1, 0, 0, 0, 5)])
        assert theirs.lines[0][0].recv(24, socket.MSG_WAITALL)[-2] == 6
        with pytest.raises(PlacementError, match="Rank 1 took no data within the deadline"):
            bulk.result()


@either_link
def test_a_caller_without_the_secret_is_turned_away(host):
    listener = rendezvous.Listener(host)
    with ThreadPoolExecutor(1) as pool:
        gathering = pool.submit(rendezvous.gather, listener, 2, 1, b"secret")
        with pytest.raises(PlacementError, match="refused the connection"):
            rendezvous.join(listener.address, 1, 2, 1, b"guess")
        rendezvous.join(listener.address, 1, 2, 1, b"secret").control[0].send("hello")
        assert gathering.result().control[1].recv() == "hello"


def test_so_is_a_listener_without_it():
    with socket.create_server((LOOPBACK, 0)) as listener:

        def pretend():
            with listener.accept()[0] as line:
                line.sendall(bytes(64))
                while line.recv(99):
                    pass

        threading.Thread(target=pretend).start()
        with pytest.raises(PlacementError, match="does not know the job's secret"):
            rendezvous.join(listener.getsockname(), 1, 2, 1, b"secret")


def test_a_rank_that_never_comes(monkeypatch):
    monkeypatch.setenv("ISOBATCH_DEADLINE", "0.2")
    with pytest.raises(PlacementError, match=r"Rank 1 did not connect within 0\.2 s"):
        rendezvous.gather(rendezvous.Listener(), 2, 1, b"secret")
