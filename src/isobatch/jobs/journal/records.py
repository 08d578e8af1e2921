"""The lines of a job's journal, which for a Batch file is the output itself.

A line's id holds the key of the row that it answers, so no second file can fall out of step with it. A
failure's id also holds the line number, because its message does. Its request_id is a checksum of the line.
"""

import re
from typing import NamedTuple

import msgspec

from isobatch.errors import RequestError
from isobatch.jobs.rows import Row
from isobatch.protocol.hashing import hash_of
from isobatch.protocol.labels import LOW_MASS
from isobatch.protocol.responses import Json, error_body

_ID = re.compile(r"batch_req_([0-9a-f]{32})(?:_([0-9]{1,15}))?")


class Outcome(NamedTuple):
    """What a job needs to know of a record."""

    key: str
    custom_id: str | None
    line: int | None = None
    error_code: str | None = None
    choices: list[Json] | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    truncated: bool = False
    place: str | None = None
    """Where a table's row was."""
    flagged: bool = False
    low_mass: bool = False
    cut: bool = False
    """Whether --truncate cut its cells."""
    cramped: bool = False
    """Whether --truncate would have."""
    thought: int | None = None
    """Its reasoning tokens, if a table's row was free to think."""
    message: str = ""
    """A failure's, which starts with the row's place."""
    label: str | None = None
    """A table row's, if it was asked for one."""

    @property
    def digest(self) -> str:
        return hash_of(
            [self.custom_id, self.error_code, self.choices, self.prompt_tokens, self.completion_tokens]
        )


def success(row: Row, body: Json) -> Json:
    return _record(row.key, row.custom_id, {"status_code": 200, "request_id": "", "body": body}, None)


def refusal(row: Row, error: RequestError) -> Json:
    """For a request that the endpoint would have answered with an error."""
    response = {"status_code": error.status, "request_id": "", "body": error_body(error, f"{row.place}: ")}
    return _record(f"{row.key}_{row.line}", row.custom_id, response, None)


def not_run(row: Row, error: RequestError) -> Json:
    """For a line that never became a request."""
    failure = {"code": error.code, "message": f"{row.place}: {error}", "line": row.line}
    return _record(f"{row.key}_{row.line}", row.custom_id, None, failure)


def sealed(record: Json) -> Json:
    """Makes its request_id a checksum of all the rest."""
    holder = record["error"] or record["response"]
    holder["request_id"] = ""
    holder["request_id"] = f"req_{hash_of(record)}"
    return record


def is_intact(data: bytes) -> bool:
    """Whether a line that `read_outcome` takes is as it was written."""
    record = msgspec.json.decode(data)
    holder = record["error"] or record["response"]
    found = holder.get("request_id")
    sealed(record)
    return bool(found == holder["request_id"])


def error_of(record: Json) -> Json | None:
    error: Json | None = record["error"] or record["response"]["body"].get("error")
    return error


def outcome_of(record: Json) -> Outcome:
    found = _ID.fullmatch(record["id"])
    whole = isinstance(record["error"] or record["response"], dict)
    if not (found and whole and isinstance(record["custom_id"], str | None)):
        raise ValueError("not a record")
    if found[2]:
        error = error_of(record) or {}
        code, message = str(error["code"]), str(error.get("message"))
        return Outcome(found[1], record["custom_id"], int(found[2]), code, message=message)
    body = record["response"]["body"]
    if body.get("object") == "response":
        tokens = int(body["usage"]["input_tokens"]), int(body["usage"]["output_tokens"])
        return Outcome(
            found[1], record["custom_id"], None, None, body["output"], *tokens, body["status"] != "completed"
        )
    listed = next((name for name in ("data", "results") if name in body), None)
    pooled = listed is not None
    answer = body["choices"][0] if "place" in body else {}
    return Outcome(
        found[1],
        record["custom_id"],
        choices=body[listed or "choices"],
        prompt_tokens=int(body["usage"]["prompt_tokens"]),
        completion_tokens=0 if pooled else int(body["usage"]["completion_tokens"]),
        truncated=not pooled and any(choice["finish_reason"] == "length" for choice in body["choices"]),
        place=body.get("place"),
        flagged=not pooled and any(choice.get("flagged") for choice in body["choices"]),
        low_mass=not pooled and any(choice.get("label_mass", 1) < LOW_MASS for choice in body["choices"]),
        cut=not pooled and any(choice.get("truncated") for choice in body["choices"]),
        cramped="cramped" in body,
        thought=int(thought) if (thought := body["usage"].get("reasoning_tokens")) is not None else None,
        label=msgspec.convert(answer["output"], str) if answer.keys() & {"probabilities", "scores"} else None,
    )


def read_outcome(data: bytes) -> Outcome | None:
    """None for a line that is half written or damaged."""
    try:
        return outcome_of(msgspec.json.decode(data)) if data.endswith(b"\n") else None
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def is_torn(data: bytes) -> bool:
    """Whether a crash could have left this: the start of a record, or the zeros of an unwritten block."""
    try:
        msgspec.json.decode(data)
        if data.endswith(b"\n"):
            return False
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass
    opening = b'{"id":"batch_req_'
    return data.isspace() or opening.startswith(data[: len(opening)].partition(b"\0")[0])


def _record(name: str, custom_id: str | None, response: Json | None, error: Json | None) -> Json:
    return sealed({"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": error})
