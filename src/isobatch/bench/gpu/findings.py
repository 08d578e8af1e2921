"""What the parts of the run report, and how they time."""

import statistics
import time
from dataclasses import dataclass

from isobatch.kernels.gpu.device import Action, Device

TRIALS = 5


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool


@dataclass(frozen=True)
class Figure:
    name: str
    value: float


Finding = Check | Figure


def seconds_of(device: Device, work: Action, count: int = 20) -> float:
    """The median, after a first call that compiles. The interpreter's times mean nothing, so it makes one."""
    times, (trials, count) = [], (TRIALS, count) if device.is_real else (1, 1)
    for _ in range(device.is_real + trials):
        device.wait()
        start = time.perf_counter()
        for _ in range(count):
            work()
        device.wait()
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[-trials:])


def scaled(size: int, scale: float, unit: int = 1) -> int:
    return max(round(size * scale / unit), 1) * unit
