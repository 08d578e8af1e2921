"""Running two inputs that differ in some rows, and seeing which layers change the others.

After each layer the kept rows are set back to what they were. So each layer is tested by itself, and rounding
cannot grow from layer to layer until it looks like a leak.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isobatch.audit.isolation.plants import Fault
from isobatch.audit.isolation.subject import Prompts, Rows, Subject
from isobatch.kernels.interface import Floats

LOGIT_COLUMNS = 2048
# Shares of the change in the embeddings. A leak shrinks with them, and rounding does not.
SIZES = (1, 1 / 8, 1 / 64)
# In roundings: less than the first may be noise whatever it does, and more than the second cannot be.
NOISE, MOST_NOISE = 4, 128
# In bf16 that would be the whole value.
SURELY_A_LEAK = 2.0**-5

Differences = NDArray[np.float64]
"""For the embedding, each layer and the logits: the largest change in a kept row, as a share of that row."""


class Change(NamedTuple):
    prompts: Prompts
    kept: NDArray[np.bool_]


@dataclass(frozen=True)
class Finding:
    layer: int
    """-1 is the embedding, and the number of layers is the output head."""
    kind: str
    """leak, rounding or not_finite."""
    differences: list[float]
    """For each of the sizes that was tried."""


class Comparison:
    def __init__(
        self, subject: Subject, prompts: Prompts, whole: bool = False, plant: tuple[int, Fault] | None = None
    ) -> None:
        self._subject, self._prompts, self._whole, self._plant = subject, prompts, whole, plant
        self._rows = sum(map(len, prompts))
        self._base: dict[int, Floats] = {}
        self.moved = True
        """Whether some layer responded to each change. A badly loaded model may ignore its input."""
        subject.run(prompts, self._record, whole)

    def findings(self, changes: list[Change], repeat: bool = True) -> list[Finding]:
        subject = self._subject
        tried = [np.max([self.differences(change) for change in changes], axis=0)]
        noise = np.full_like(tried[0], NOISE * subject.rounding)
        if repeat and tried[0].any():
            noise = np.maximum(noise, self.differences(Change(self._prompts, np.ones(self._rows, np.bool_))))
        large = np.maximum(min(MOST_NOISE * subject.rounding, SURELY_A_LEAK), NOISE * noise)
        leaks = tried[0] > large
        if ((tried[0] > noise) & ~leaks).any():
            tried += [
                np.max([self.differences(change, size) for change in changes], axis=0) for size in SIZES[1:]
            ]
            # Layers saturate, so a leak need not grow eightfold. Rounding may stop, but does not shrink.
            grows = (tried[0] > 2 * tried[1]) & (tried[1] > 2 * tried[2]) & (tried[2] > 0)
            leaks |= grows & (tried[0] > noise)
        found = []
        for i in np.flatnonzero(tried[0]).tolist():
            kind = "not_finite" if np.isinf(tried[0][i]) else "leak" if leaks[i] else "rounding"
            found.append(
                Finding(i - 1, kind, [] if kind == "not_finite" else [float(each[i]) for each in tried])
            )
        return found

    def differences(self, change: Change, size: float = 1) -> Differences:
        found, moved = np.zeros(self._subject.layers + 2), bool(change.kept.all())
        below = np.zeros(0, np.float32)

        def watch(layer: int, rows: Rows, x: Floats) -> None:
            nonlocal moved, below
            x = self._planted(layer, x)
            base, kept = self._base[layer][rows], change.kept[rows]
            if layer < 0 and size != 1:
                x[:] = base + np.float32(size) * (x - base)
            with np.errstate(all="ignore"):
                shares = np.abs(x - base).max(axis=1) / np.maximum(np.abs(base).max(axis=1), 1e-30)
                if 0 <= layer < self._subject.layers and not moved:
                    moved = bool((x - below != base - self._base[layer - 1][rows])[~kept].any())
            found[layer + 1] = np.nan_to_num(shares[kept], nan=np.inf, posinf=np.inf).max(
                initial=found[layer + 1]
            )
            x[kept] = base[kept]
            below = x.copy()

        self._subject.run(change.prompts, watch, self._whole)
        self.moved &= moved or size != 1
        return found

    def _record(self, layer: int, rows: Rows, x: Floats) -> None:
        x = self._planted(layer, x)
        if layer not in self._base:
            self._base[layer] = np.empty((self._rows, x.shape[1]), np.float32)
        self._base[layer][rows] = x

    def _planted(self, layer: int, x: Floats) -> Floats:
        if self._plant and layer == self._plant[0]:
            x[:] = self._plant[1](x)
        return x[:, :LOGIT_COLUMNS] if layer == self._subject.layers else x
