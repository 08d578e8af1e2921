"""A background thread that repeats one task, each second or when it is woken."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from isobatch.server.faults import report

PERIOD_SECONDS = 1.0
RETRY_SECONDS = 2.0
Item = TypeVar("Item")
Result = TypeVar("Result")


def each_in_turn(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """A failure is raised only at the end, so that one tenant's trouble does not hold up the others."""
    results, failures = [], []
    for item in items:
        try:
            results.append(work(item))
        except Exception as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return results


class PeriodicWorker:
    def __init__(self, doing: str, work: Callable[[], bool]) -> None:
        """`work` says whether more is ready. It must be safe to call again after it has raised."""
        self._doing, self._work = doing, work
        self._woken = threading.Event()
        self.stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=doing, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """`work` is called once more after `stopping` is set, to save what it has."""
        self.stopping.set()
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        last = False
        while not last:
            self._woken.clear()
            last = self.stopping.is_set()
            try:
                if not self._work() and not self.stopping.is_set():
                    self._woken.wait(PERIOD_SECONDS)
            except Exception as error:
                report(self._doing, error)
                self.stopping.wait(RETRY_SECONDS)
