"""Keeping the engine supplied with each tenant's batch rows, and storing their outcomes."""

import sqlite3
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from isobatch.errors import LimitError, RequestError
from isobatch.jobs import records
from isobatch.jobs.batch_file import BatchTask
from isobatch.jobs.rows import Row
from isobatch.protocol.conventions import Conventions
from isobatch.server.batch_input import Entry
from isobatch.server.batch_rows import BatchRows, Outcome
from isobatch.server.batch_store import NO_STORAGE, BatchStore
from isobatch.server.chore import Chore, each_in_turn
from isobatch.server.desk import Desk
from isobatch.server.faults import report, shutting_down
from isobatch.server.file_store import FileStore
from isobatch.server.memory import HELD_BYTES, Allowance, Claim, parsed_bytes
from isobatch.server.tenants import Keyring
from isobatch.server.ticket import Ticket

# A tenant's rows in the engine, by count and by memory. More would not fill a step any better.
OPEN_ROWS, OPEN_BYTES = 1024, 64 << 20
# One tenant adds so many rows, or for so long, before the next has a turn.
TURN_ROWS, TURN_SECONDS = 64, 0.25
# The engine's failure strikes every open row, whichever is to blame.
ATTEMPTS = 3
# As `isobatch run` has it by default, with `--model`.
TASK = BatchTask(seed=0, only_model=None)


@dataclass(eq=False)
class _Feed:
    """A batch that is in progress."""

    batch: sqlite3.Row
    next_turn: int = 0
    upcoming: deque[Entry] = field(default_factory=deque)
    open: dict[Ticket, Entry] = field(default_factory=dict)
    failures: Counter[int] = field(default_factory=Counter)
    unsaved: list[tuple[Outcome, Claim]] = field(default_factory=list)


class Feeder:
    def __init__(
        self, desk: Desk, keyring: Keyring, files: FileStore, batches: BatchStore, rows: BatchRows
    ) -> None:
        self._desk, self._keyring = desk, keyring
        self._files, self._batches, self._rows = files, batches, rows
        self._feeds: dict[int, _Feed] = {}
        # Apart from that of interactive requests. Any row that can run at all can join those that are open.
        self._memory = defaultdict[str, Allowance](lambda: Allowance(OPEN_BYTES + HELD_BYTES))
        self.chore = Chore("running batches", self._work)
        self.on_change: Callable[[], None] = lambda: None

    def _work(self) -> bool:
        """Nothing new starts until what has finished is on disk."""
        for feed in self._feeds.values():
            self._collect(feed)
        running = self._still_running()
        for number in self._feeds.keys() - running.keys():
            for ticket in self._feeds.pop(number).open:
                self._desk.loop.cancel(ticket)
                ticket.memory.release()
        by_tenant = defaultdict(list)
        for number, batch in running.items():
            by_tenant[batch["tenant"]].append(self._feeds.setdefault(number, _Feed(batch)))
        return sum(each_in_turn(self._top_up, by_tenant.values())) > 0

    def _still_running(self) -> dict[int, sqlite3.Row]:
        running = {}
        for batch in self._batches.unfinished():
            if batch["status"] != "in_progress" or self.chore.stopping.is_set():
                continue
            if batch["completed"] + batch["failed"] == batch["total"]:
                self._wind_up(batch, None)
            elif batch["identity"] == self._batches.identity:
                running[batch["number"]] = batch
        return running

    def _wind_up(self, batch: sqlite3.Row, reason: str | None) -> None:
        self._batches.wind_up(batch["number"], reason)
        self.on_change()

    def _collect(self, feed: _Feed) -> None:
        for ticket in [ticket for ticket in feed.open if ticket.outcome is not None]:
            entry, outcome = feed.open.pop(ticket), ticket.outcome
            if isinstance(outcome, dict):
                record = records.success(entry.row, outcome)
                feed.unsaved.append(
                    (Outcome(entry.row.line, record, ticket.usage(), ticket.load()), ticket.memory)
                )
                continue
            assert outcome is not None
            if outcome.code == "server_error":
                feed.failures[entry.row.line] += 1
            again = outcome.code == "server_error" and feed.failures[entry.row.line] < ATTEMPTS
            # No row fails for the memory that its neighbours took. One that a shutdown cut off runs later.
            if again or isinstance(outcome, LimitError):
                feed.upcoming.appendleft(entry)
            elif outcome.code != shutting_down().code:
                self._refuse(feed, entry.row, outcome, ticket.memory)
            ticket.memory.release()
        if feed.unsaved:
            if not self._rows.settle(feed.batch, [outcome for outcome, _ in feed.unsaved]):
                self._wind_up(feed.batch, NO_STORAGE)
            for _, memory in feed.unsaved:
                memory.release()
            feed.unsaved.clear()

    def _top_up(self, feeds: list[_Feed]) -> int:
        """Starts rows of one tenant's batches, the oldest first. Returns how many."""
        most = min(TURN_ROWS, OPEN_ROWS - sum(len(feed.open) for feed in feeds))
        memory, end, started = self._memory[feeds[0].batch["tenant"]], time.monotonic() + TURN_SECONDS, 0
        for feed in feeds:
            while started < most and memory.held < OPEN_BYTES and (not started or time.monotonic() < end):
                if not feed.upcoming:
                    feed.upcoming += self._rows.unsettled(feed.batch, feed.next_turn)
                    if not feed.upcoming:
                        break
                    feed.next_turn = feed.upcoming[-1].turn + 1
                if self._start(feed, feed.upcoming[0], Claim(memory)):
                    feed.upcoming.popleft()
                    started += 1
        return started

    def _start(self, feed: _Feed, entry: Entry, memory: Claim) -> bool:
        """False if the open rows have meanwhile grown, and left no room for it."""
        try:
            with self._files.path(feed.batch["input_file_id"]).open("rb") as file:
                file.seek(entry.start)
                row = entry.row._replace(data=file.read(entry.size))
            memory.grow(parsed_bytes(row.data))
            body, seed = TASK.request(row, self._desk.service.language)
            tenant = self._keyring.tenant(feed.batch["tenant"])
            conventions = msgspec.json.decode(feed.batch["conventions"], type=Conventions)
            ticket = self._desk.ticket(tenant, body, row.key, seed, memory, True, conventions)
        except Exception as error:
            memory.release()
            if isinstance(error, LimitError):
                return False
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise  # It may pass.
            refusal = error if isinstance(error, RequestError) else report("reading a row", error)
            self._refuse(feed, entry.row, refusal, memory)
            return True
        feed.open[ticket], ticket.listener = entry, self._hear
        self._desk.loop.submit(ticket)
        return True

    def _hear(self, _: list[Ticket]) -> None:
        self.chore.nudge()

    @staticmethod
    def _refuse(feed: _Feed, row: Row, error: RequestError, memory: Claim) -> None:
        feed.unsaved.append((Outcome(row.line, records.refusal(row, error)), memory))
