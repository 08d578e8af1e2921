"""Cutting a job's plan into the blocks that workers take."""

from collections.abc import Iterable, Iterator

from isobatch.jobs.rows import Row

# Fewer rows would leave an engine's steps half empty. More would lose too much when a worker dies.
FEWEST_ROWS, USUAL_ROWS, MOST_ROWS = 32, 256, 2048
MOST_BYTES = 16 << 20
BLOCKS_PER_WORKER = 4


def blocks_of(
    grouped: Iterable[tuple[int, Row]], rows: int, workers: int, usual: int = 0
) -> Iterator[list[Row]]:
    """A block ends between groups, unless one group is too large for a worker to have alone."""
    usual = usual or min(max(rows // (workers * BLOCKS_PER_WORKER), FEWEST_ROWS), USUAL_ROWS)
    most = max(usual, min(-(-rows // workers), MOST_ROWS))
    block: list[Row] = []
    size = members = 0
    previous = None
    for group, row in grouped:
        members = members * (group == previous)
        if members >= most or size > MOST_BYTES or (not members and len(block) >= usual):
            yield block
            block, size, members = [], 0, 0
        block.append(row)
        size, members, previous = size + len(row.data), members + 1, group
    if block:
        yield block
