"""How long a job's answers are, from running a few of its rows."""

import logging
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from isobatch.engine.request import Request
from isobatch.errors import RequestError, plural
from isobatch.jobs.rows import Row, Task
from isobatch.protocol.choice import Part
from isobatch.protocol.origin import Origin
from isobatch.protocol.service import Service

log = logging.getLogger(__name__)

ROWS, SECONDS = 32, 20.0


@dataclass
class Lengths:
    """Of the answers that can end before their limit. Infinity stands for one that did not."""

    found: Sequence[float]
    assumption: str | None
    _next: int = 0

    def of(self, request: Request) -> int:
        if not (self.found and _may_end(request)):
            return request.max_tokens
        self._next += 1
        return int(min(request.max_tokens, self.found[self._next % len(self.found)]))


def pilot(service: Service, task: Task, rows: Sequence[Row]) -> Lengths:
    parts: list[Part] = []
    for row in random.Random(0).sample(rows, len(rows))[: 8 * ROWS]:
        with suppress(RequestError):
            if len(parts) < ROWS and not (row.problem or row.pack):
                body, seed = task.request(row, service.processor)
                call = service.prepare(body, Origin(row.line, seed))
                if _may_end(call.parts[0].request):
                    del call.parts[1:]
                    call.respond = lambda _: {}
                    service.start(row.line, "", call)
                    parts += call.parts
    if not parts:
        return Lengths((), None)
    count = plural(len(parts), "row")
    log.info("Running %s, to see how long the answers are. --answer-tokens says so instead.", count)
    deadline = time.monotonic() + SECONDS
    # Long prompts may have used up the time, and a few tokens more are then cheap.
    while service.busy and (time.monotonic() < deadline or max(len(part.tokens) for part in parts) < 32):
        list(service.step())
    service.clear()
    found = lengths_of([(len(part.tokens), part.finish_reason == "stop") for part in parts if part.tokens])
    unfinished = sum(part.finish_reason is None for part in parts)
    rest = f", of which {unfinished} had not ended. Any that are longer than all that did run to their limit"
    return Lengths(found, f"Answers are as long as in a pilot run of {count}{rest * bool(unfinished)}.")


def lengths_of(seen: Sequence[tuple[int, bool]]) -> list[float]:
    """From each answer's tokens so far, and whether it ended. One that did not is like any longer one."""
    draw, found = random.Random(0), list[float]()
    for tokens, ended in sorted(seen, key=lambda each: (-each[0], each[1])):
        found.append(tokens if ended else draw.choice(found or [math.inf]))
    return draw.sample(found, len(found))


def _may_end(request: Request) -> bool:
    return request.max_tokens > 1 and bool(request.stop_tokens or request.constraint)
