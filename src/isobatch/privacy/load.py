"""The load on a model's experts, published so that it hides any one request."""

from math import ceil
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from isobatch.errors import SetupError
from isobatch.privacy import saving
from isobatch.privacy.accounting import epsilon_for, rho_for
from isobatch.privacy.choice import choose, resume
from isobatch.privacy.mechanism import Mechanism, MechanismState, Query, Statistic
from isobatch.privacy.records import Records
from isobatch.privacy.sampler import Sampler

# A whole request, in the integers that records hold.
WHOLE = 100
PUBLICATIONS = 1024
UNIT = "request"
# Each field's statistic and share of rho. The vector needs the most noise, so it gets the most budget.
FIELDS: dict[str, tuple[Statistic, float]] = {
    "load": ("sums", 0.5),
    "peak_load": ("max", 0.25),
    "busiest_expert": ("select", 0.25),
}


class Shape(msgspec.Struct, frozen=True):
    """MoE layers, experts in each, and experts for each token."""

    layers: int
    experts: int
    slots: int


class Budget(msgspec.Struct, frozen=True):
    """What all publications together may reveal of one request, and the requests in an epoch."""

    epsilon: float
    delta: float
    horizon: int


class Saved(msgspec.Struct, frozen=True):
    shape: Shape
    budget: Budget
    identity: str
    epoch: int
    mechanisms: dict[str, MechanismState]
    published: dict[str, Any]


class ExpertLoad:
    """Commit `save()` durably before showing `published`: a crash could otherwise redraw noise.

    State saved under another shape, budget or identity opens the next epoch. `sampler` is for tests only.
    """

    def __init__(
        self,
        shape: Shape,
        budget: Budget,
        saved: bytes | None = None,
        identity: str = "",
        *,
        sampler: Sampler | None = None,
    ) -> None:
        if not (0 < budget.epsilon < np.inf and 0 < budget.delta < 1 and budget.horizon >= 1):
            raise SetupError(f"{budget} needs a positive epsilon and horizon, and a delta between 0 and 1.")
        self._shape = shape
        self._budget = budget
        self._identity = identity
        self._sampler = sampler or Sampler()
        self._rho = rho_for(budget.epsilon, budget.delta)
        self._stride = max(1, budget.horizon // PUBLICATIONS)
        # A layer's shares are at most 1 each and add up to `slots`, so their squares add up to no more.
        records = Records(shape.layers * shape.experts, WHOLE, WHOLE**2 * shape.slots * shape.layers)
        self._queries = {
            field: Query(statistic, records, budget.horizon, self._rho * share, self._stride)
            for field, (statistic, share) in FIELDS.items()
        }
        self.published: dict[str, Any]
        old = None if saved is None else saving.decode(saved, Saved)
        self.resumed = bool(old and (old.shape, old.budget, old.identity) == (shape, budget, identity))
        if old and self.resumed:
            self._epoch = old.epoch
            self._mechanisms = {
                field: resume(query, old.mechanisms[field], self._sampler)
                for field, query in self._queries.items()
            }
            self.published = old.published
        else:
            self._open(old.epoch + 1 if old else 1)
            self._publish()

    def record_of(self, counts: NDArray[np.integer]) -> NDArray[np.uint8]:
        """From how many of one request's tokens each (layer, expert) got."""
        shape = self._shape
        if counts.shape != (shape.layers, shape.experts) or counts.dtype.kind not in "iu":
            raise ValueError(f"{shape} cannot take counts of {counts.dtype} and shape {counts.shape}")
        wide = counts.astype(np.int64)
        routed = np.maximum(wide.sum(axis=1, keepdims=True), 1)
        shares: NDArray[np.uint8] = (wide * (WHOLE * shape.slots) // routed).clip(0, WHOLE).astype(np.uint8)
        return shares.ravel()

    def add(self, record: NDArray[np.integer]) -> bool:
        """True if `published` is new. The budget holds only if no record's content decides their order."""
        if self._count == self._budget.horizon:
            self._open(self._epoch + 1)
        for mechanism in self._mechanisms.values():
            mechanism.add(record)
        due = self._count % self._stride == 0 or self._count == self._budget.horizon
        if due:
            self._publish()
        return due

    def save(self) -> bytes:
        """Holds the exact sums and the noise, so it is as secret as the requests."""
        states = {field: mechanism.state() for field, mechanism in self._mechanisms.items()}
        return saving.encode(
            Saved(self._shape, self._budget, self._identity, self._epoch, states, self.published)
        )

    @property
    def _count(self) -> int:
        return self._mechanisms["load"].count

    def _open(self, epoch: int) -> None:
        self._epoch = epoch
        self._mechanisms = {field: choose(query, self._sampler) for field, query in self._queries.items()}

    def _publish(self) -> None:
        # A new dictionary each time, so that a reader of the old one never sees a mixture.
        self.published = {
            "epoch": self._epoch,
            "horizon": self._budget.horizon,
            "requests": self._count,
            "unit": UNIT,
            "budget": {"epsilon": self._budget.epsilon, "delta": self._budget.delta, "rho": self._rho},
            **{field: self._describe(mechanism) for field, mechanism in self._mechanisms.items()},
        }

    def _describe(self, mechanism: Mechanism) -> dict[str, Any]:
        query, delta = mechanism.query, self._budget.delta
        return {
            "value": self._value(mechanism),
            "mechanism": mechanism.name,
            # Values are clamped, so none can be wrong by more than the horizon.
            "error_bound": min(ceil(mechanism.error_bound), query.horizon * WHOLE) / WHOLE,
            "confidence": 1 - query.beta,
            "unit": UNIT,
            "budget": {"epsilon": epsilon_for(query.rho, delta), "delta": delta, "rho": query.rho},
        }

    def _value(self, mechanism: Mechanism) -> Any:
        answer = mechanism.read()
        if mechanism.query.statistic == "select":
            layer, expert = divmod(answer[0], self._shape.experts)
            return {"layer": layer, "expert": expert}
        # The truth lies in this range and the count is public, so clamping is free and only helps.
        loads = np.clip(answer, 0, self._count * WHOLE) / WHOLE
        if mechanism.query.statistic == "max":
            return loads.item()
        return loads.reshape(self._shape.layers, self._shape.experts).tolist()
