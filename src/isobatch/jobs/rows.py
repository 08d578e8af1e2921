"""What a job needs of its input, which need not be a file."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from isobatch.errors import RequestError
from isobatch.protocol.bodies import Body
from isobatch.protocol.conventions import Conventions
from isobatch.protocol.processor import Processor
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service


class Row(NamedTuple):
    line: int
    """Rises through the whole input, across its shards."""
    place: str
    """Where a user will find it."""
    custom_id: str | None
    key: str
    """A hash of what the row asks, which does not follow its spelling or its place in the file."""
    data: bytes = b""
    """What its task makes the request from."""
    problem: RequestError | None = None
    """Why it is not a request at all."""
    outline: object = None
    """Enough of a body for the planner."""
    pack: bytes = b""
    """The data of all the rows that share its prompt, if any do."""


class Source(Protocol):
    name: str
    is_table: bool
    """A table's rows have no ids. Each goes by its key, and equal ones are numbered."""
    constrained: bool
    """Whether a row read so far needs a grammar."""

    def rows(self) -> Iterator[Row]: ...

    def share_read(self) -> float:
        """How far the open pass over `rows` has got, from 0 to 1."""

    def changed(self) -> bool:
        """Whether `rows` might now give others than at the start."""

    def trusts(self, record: bytes) -> bool:
        """Whether a resume may keep this line of its journal, which `read_outcome` takes."""


class Task(Protocol):
    """What is asked of each row. Ray pickles it for its workers, and ranks get it as data."""

    @property
    def conventions(self) -> Conventions: ...

    def check(self, service: Service) -> None:
        """Raises SetupError if no row could succeed on this model."""

    def request(self, row: Row, processor: Processor) -> tuple[Body, int]:
        """The body, and the seed for one that names none. Raises RequestError."""

    def result(self, row: Row, outcome: Json | RequestError) -> Json | RequestError:
        """What the journal keeps of the service's answer."""
