"""What the mechanisms share: the question, the exact sums, and the state that survives a restart."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from isobatch.privacy.records import Records, Vector
from isobatch.privacy.sampler import Sampler

# Every sum, the largest (MaxSum), or the index of the largest (SumSelect).
Statistic = Literal["sums", "max", "select"]
Name = Literal["tree", "recomputation"]


@dataclass(frozen=True)
class Query:
    """A statistic of up to `horizon` records, wanted after every `stride` of them and after the last.

    All its answers together cost `rho`, and are within the error bound with probability 1 - `beta`.
    """

    statistic: Statistic
    records: Records
    horizon: int
    rho: float
    stride: int = 1
    beta: float = 0.05

    def periods(self, length: int) -> int:
        """How many periods of this length cover the horizon. The last may be short."""
        return -(-self.horizon // length)


class MechanismState(msgspec.Struct, frozen=True):
    name: Name
    period: int
    count: int
    sums: list[int]
    closed_sums: list[int]
    drawn: dict[int, list[int]]


class Mechanism(ABC):
    """Answers for the records up to the end of the last whole period. Noise is drawn on reading, once."""

    name: ClassVar[Name]

    def __init__(self, query: Query, period: int, sampler: Sampler) -> None:
        self.query = query
        self.period = period
        self.count = 0
        self._sampler = sampler
        self._sums: Vector = np.zeros(query.records.size, np.int64)
        self._closed_sums = self._sums
        # Draws that can still be needed, by the number of the period that they end with.
        self._drawn: dict[int, list[int]] = {}

    @property
    @abstractmethod
    def error_bound(self) -> float:
        """For all answers at the query's times, in the records' unit. It does not depend on the data."""

    @abstractmethod
    def read(self) -> list[int]:
        """The answer: a number for each coordinate if the statistic is "sums", and otherwise just one."""

    def add(self, record: NDArray[np.integer]) -> None:
        if self.count >= self.query.horizon:
            raise ValueError(f"the budget covers only {self.query.horizon} records")
        self._sums = self._sums + self.query.records.clip(record)
        self.count += 1
        if self.count % self.period == 0 or self.count == self.query.horizon:
            self._closed_sums = self._sums

    @property
    def _closed_periods(self) -> int:
        if self.count == self.query.horizon:
            return self.query.periods(self.period)
        return self.count // self.period

    def state(self) -> MechanismState:
        sums, closed_sums = self._sums.tolist(), self._closed_sums.tolist()
        return MechanismState(self.name, self.period, self.count, sums, closed_sums, dict(self._drawn))

    def restore(self, state: MechanismState) -> None:
        self.count = state.count
        self._sums = np.array(state.sums, np.int64)
        self._closed_sums = np.array(state.closed_sums, np.int64)
        self._drawn = dict(state.drawn)
