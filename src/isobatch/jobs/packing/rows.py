"""Which rows share a prompt: each run of N in the input, less those that are not requests."""

from collections.abc import Iterator

import msgspec

from isobatch.jobs.rows import Row
from isobatch.protocol.hashing import hash_of

# No context holds this much, and it bounds the memory that a pack of huge cells takes.
MOST_BYTES = 4 << 20


def packed(rows: Iterator[Row], size: int) -> Iterator[Row]:
    """A row's key then covers its neighbours, and its data is its number among them."""
    while run := _next_run(rows, size):
        members = [row for row in run if not row.problem]
        pack = b"[%b]" % b",".join(row.data for row in members)
        name, indices = hash_of([row.key for row in members]), iter(range(size))
        for row in run:
            if not row.problem:
                index = next(indices)
                # With one outline, the planner keeps them together.
                row = row._replace(
                    key=hash_of([name, index]), data=b"%d" % index, pack=pack, outline=members[0].outline
                )
            yield row


def index_in_pack(row: Row) -> int:
    return int(row.data)


def cells_of(pack: bytes) -> list[list[str]]:
    return msgspec.json.decode(pack, type=list[list[str]])


def _next_run(rows: Iterator[Row], size: int) -> list[Row]:
    run, held = [], 0
    for row in rows:
        run.append(row)
        held += len(row.data)
        if len(run) == size or held > MOST_BYTES:
            break
    return run
