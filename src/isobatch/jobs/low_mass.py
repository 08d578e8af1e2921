"""Telling the user early when the model would sooner write something else than a label."""

import logging

from isobatch.errors import excerpt
from isobatch.jobs.journal.records import Outcome
from isobatch.protocol.labels import LOW_MASS

log = logging.getLogger(__name__)

LEAST_ROWS = 8
# The share of rows with a low mass at which the question is at fault, rather than some odd rows.
LEAST_SHARE = 0.1


class LowMass:
    def __init__(self) -> None:
        self._rows = self._low = 0
        self._wanted: dict[str, None] = {}
        self._told = False

    def see(self, outcome: Outcome, wanted: str | None) -> None:
        self._rows += outcome.error_code is None
        self._low += outcome.low_mass
        if wanted is not None:
            self._wanted[wanted] = None
        if self._wanted and self._low >= LEAST_ROWS:
            self.tell()

    def tell(self) -> None:
        """Logs the warning once, if the labels' mass is low."""
        if self._told or not self._low or self._low < LEAST_SHARE * self._rows:
            return
        self._told = True
        wanted = " or ".join(map(excerpt, list(self._wanted)[:3]))
        log.warning(
            f"In {self._low:,} of {self._rows:,} rows so far, label_mass is under {LOW_MASS}: "
            + (
                f"the model wanted to write {wanted}"
                if wanted
                else "the model wanted to write something else"
            )
            + ". Those labels may be poor. Ask for the label alone, or use its words as labels."
        )
