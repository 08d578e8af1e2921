"""The bytes of work requests, doorbells and completions, against rdma-core's header."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from isobatch.kernels.gpu.device import Device
from isobatch.kernels.gpu.mlx5 import QueuePair

NUMBER, KEY, WRITE, ADD = 0x123, 0x89ABCDEF, 0x08, 0x12


class Host(Device):
    """Its memory is the host's, where the card in software can reach it."""

    zeros = Device.pinned


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    if not Path("/usr/include/infiniband/mlx5dv.h").exists():
        pytest.skip("needs rdma-core's header, from libibverbs-dev")
    built = tmp_path_factory.mktemp("card") / "card.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("mlx5_card.c"), "-o", built], check=True
    )
    return ctypes.CDLL(str(built))


def at(memory):
    return ctypes.c_void_p(memory.data_ptr() if torch.is_tensor(memory) else memory.ctypes.data)


def memories():
    local, remote = (Host().pinned(1024, dtype=torch.uint8) for _ in range(2))
    local[:] = torch.arange(1024) * 7 % 251
    return local, remote


def test_the_known_control_segment():
    pair = QueuePair(Host(), NUMBER, 8, 4)
    pair.counts[:2] = 5
    assert pair.post([(WRITE, 1 << 40, KEY, 1 << 41, 7, 4096, 0)]) == 1
    control = bytes.fromhex("00000508 00012303 00000008 00000000")
    assert pair.ring[5, :4].numpy().tobytes() == control and pair.doorbell.numpy().tobytes() == control[:8]
    assert pair.record.numpy().tobytes() == bytes(7) + b"\x06"


@pytest.mark.parametrize("first", [0, 65535])
def test_requests_have_the_headers_bytes(card, first):
    (local, remote), pair = memories(), QueuePair(Host(), NUMBER, 16, 4)
    rows = [
        (WRITE, remote.data_ptr(), KEY, local.data_ptr() + 1, 5, size, 0)
        for size in (92, 0, 1, 12, 28, 29, 93)
    ]
    rows.append((ADD, 2**64 - 8, KEY, local.data_ptr(), 2**32 - 1, 8, 2**63 + 5))
    pair.counts[:2] = first
    assert pair.post(rows) == len(rows)
    ring, index, expected = pair.ring.numpy().tobytes() * 2, first, np.zeros(128, np.uint8)
    for row in rows:
        given = np.array(row, np.uint64)
        size = card.expected(at(given), index, NUMBER, row is rows[-1], at(expected))
        assert ring[index % 16 * 64 :][:size] == expected[:size].tobytes()
        card.expected(at(given), index + 1, NUMBER, row is rows[-1], at(expected))  # The control.
        assert ring[index % 16 * 64 :][:size] != expected[:size].tobytes()
        index += -(-size // 64)
    assert index == first + 10


def test_a_queue_in_software_over_many_laps(card):
    (local, remote), pair, rng = memories(), QueuePair(Host(), NUMBER, 4, 2), np.random.default_rng(0)
    state, sizes = np.array([65530, 0], np.uint32), rng.integers(1, 110, 12).tolist()
    pair.counts[:2] = 65530

    def served():
        card.serve(
            at(pair.ring), 4, at(pair.record), at(pair.completions), 2, ctypes.c_uint32(KEY), at(state)
        )
        return pair.poll()

    firsts = np.cumsum([0, *sizes]).tolist()
    rows = [
        (WRITE, remote.data_ptr() + a, KEY, local.data_ptr() + a, 0, n, 0)
        for a, n in zip(firsts, sizes, strict=False)
    ]
    while rows:
        posted = pair.post(rows)
        assert 0 < posted <= 4 and not pair.poll()
        ((opcode, number, _, size, syndrome),) = served()
        assert (opcode, number, size, syndrome) == (0, NUMBER, rows[posted - 1][5], 0)
        del rows[:posted]
    assert remote[: firsts[-1]].equal(local[: firsts[-1]]) and not remote[firsts[-1] :].any()
    add = (ADD, remote.data_ptr() + 1016, KEY, local.data_ptr(), 0, 8, 300)
    assert pair.post([add, add, (*add[:2], 5, *add[3:]), add, add]) == 4 and pair.post([add]) == 0
    assert [(row[0], row[4]) for row in served()] == [(13, 0x13), (0, 0)]
    assert remote.view(torch.int64)[-1] == 900 and local.view(torch.int64)[0] == 600
    assert state[1] > 4 and pair.completion_record.numpy().tobytes()[:4] == int(state[1]).to_bytes(4, "big")
    assert pair.counts.tolist() == [state[0], state[0], state[1]] and state[0] > 65536
