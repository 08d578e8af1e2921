"""The orders and replies between ranks. One that is accepted must survive being sent on."""

from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from isobatch.cluster.expert_parallel import messages
from isobatch.errors import IsobatchError, PlacementError, RequestError
from isobatch.jobs.executor import WorkDone
from isobatch.jobs.inputs.batch_file import BatchTask
from isobatch.jobs.inputs.table_spec import TableSpec
from isobatch.jobs.journal import records
from isobatch.jobs.rows import Row
from isobatch.protocol.conventions import CURRENT
from targets._json import mutate_line

mutate = mutate_line


def seeds(folder: Path) -> Iterator[bytes]:
    row, error = Row(1, "line 1", "a", "0" * 32, b'{"text": "a"}'), RequestError("No.", "prompt")
    rows = messages.sent_rows([row, Row(2, "line 2", None, "1" * 32, b"", error)])
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "input_tokens": 1, "output_tokens": 1}
    bodies = [
        {"choices": [{"finish_reason": "stop", "label_mass": 0.5}], "usage": usage | {"reasoning_tokens": 1}},
        {"data": [], "usage": usage},
        {"object": "response", "output": [], "status": "completed", "usage": usage},
    ]
    outcomes = [records.not_run(row, error), *(records.success(row, body) for body in bodies)]
    specs = [
        TableSpec(prompt="{text}", labels=("a", "b"), pack=2),
        TableSpec(prompt="{text}", schema='{"properties": {"a": {}}}', expand=True, stop=("a",)),
        TableSpec(prompt="{text}", classify=True, pair="{other}", classes=("a", "b")),
    ]
    yield from map(messages.encode, (messages.Turn(rows, messages.TableJob(s, 0, CURRENT)) for s in specs))
    yield from map(messages.encode, (messages.Report([(1, r)], 0, True, WorkDone()) for r in outcomes))
    yield from map(messages.encode, (messages.Start(8), messages.Pass(), messages.Ready({"a": 1}, 8)))
    yield messages.encode(messages.Failure.of(PlacementError("Gone.")))
    yield messages.encode(messages.Turn(rows, messages.BatchJob(BatchTask(0, "model", adapters=("a",)))))


def check(data: bytes, folder: Path) -> None:
    try:
        message = _received(data)
    except PlacementError:
        return
    sent = messages.encode(message)
    if isinstance(message, messages.Report):
        for _, record in message.records:
            records.outcome_of(record)
    elif isinstance(message, messages.Failure):
        assert isinstance(message.error("Rank 1:"), IsobatchError)
    elif isinstance(message, messages.Turn):
        assert messages.sent_rows(messages.rows_of(message.rows)) == message.rows
        try:
            _ = message.job and messages.task_of(message.job)
        except IsobatchError:
            return
    assert messages.encode(_received(sent)) == sent


def _received(data: bytes) -> messages.Order | messages.Reply:
    return messages.receive(cast(Connection, SimpleNamespace(recv_bytes=lambda: data)))
