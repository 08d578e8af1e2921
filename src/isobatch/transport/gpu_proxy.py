"""Puts that a GPU issues: its kernels fill rings in pinned memory, and a thread serves each to a queue.

This is the tuned mini-proxy of Baydamirli et al. (2026).
"""

import threading
import time

import numpy as np
import torch
from torch import Tensor

from isobatch import machine
from isobatch.errors import PlacementError
from isobatch.kernels.gpu import posting
from isobatch.kernels.gpu.device import Device
from isobatch.transport.endpoint import Endpoint, Puts, reaching_peers

# A thread that spun would take a whole core.
IDLE_SECONDS = 2e-5
COPY_WORDS = 2048


class GpuProxy:
    def __init__(self, device: Device, endpoint: Endpoint, queues: int, slots: int = 1024) -> None:
        """`slots` is a power of two, from 4 to 2^24."""
        self._device, self._endpoint, self._slots = device, endpoint, slots
        self._seconds, self._window = machine.deadline(), torch.from_numpy(endpoint.memory).view(torch.int32)
        self._rings = device.pinned(queues, 4 * slots + posting.TAIL_WORDS.value, dtype=torch.int32)
        self._heads, self._fault = device.zeros(queues, dtype=torch.int32), device.zeros(1, dtype=torch.int32)
        self._failure: Exception | None = None
        self._stopping, self._unpin = False, device.pin(self._window)
        self._threads = [threading.Thread(target=self._serve, args=(q,), daemon=True) for q in range(queues)]
        for thread in self._threads:
            thread.start()

    def put(self, words: Tensor, puts: Puts, posts: bool = True) -> None:
        """Rows of (queue, first word of `words`) and then a put. The words are copied to its source."""
        table, flat = np.asarray(puts, np.int64).reshape(-1, 7), words.view(torch.int32).flatten()
        queue, first, _, source, _, size, _ = table.T
        outside = (first + size // 4 > len(flat)) | (source + size > self._window.nbytes) | (size >= 2**31)
        if (
            (table[:, :6] < 0).any()
            or (table[:, 3:6] % 4).any()
            or outside.any()
            or (queue >= len(self._rings)).any()
        ):
            raise ValueError("a put is out of bounds")
        given = flat, self._window, self._device.upload(table), len(table), self._rings if posts else None
        rest = self._heads, self._fault, min(round(1000 * self._seconds), 2**31 - 1), self._slots, COPY_WORDS
        self._device.launch(posting.post, (len(self._rings),), *given, *rest)

    def flush(self) -> None:
        """Returns once the peers hold everything that was put."""
        heads, deadline = self._heads.tolist(), time.monotonic() + self._seconds
        while (
            not self._failure
            and self._rings[:, 4 * self._slots].tolist() != heads
            and time.monotonic() < deadline
        ):
            time.sleep(IDLE_SECONDS)
        if self._failure:
            raise self._failure
        if int(self._fault) or time.monotonic() >= deadline:
            raise PlacementError(f"The proxy served nothing for {self._seconds:g} s.")
        for queue in range(len(heads)):
            self._endpoint.flush(queue)

    def close(self) -> None:
        self._device.wait()
        self._stopping = True
        for thread in self._threads:
            thread.join()
        self._unpin()

    def _serve(self, queue: int) -> None:
        ring = self._rings[queue].numpy().view(np.uint32)
        try:
            with reaching_peers():
                while not self._stopping:
                    if not self._endpoint.native.drain(queue, ring, self._slots):
                        time.sleep(IDLE_SECONDS)
        except (PlacementError, ValueError) as error:
            self._failure = error
