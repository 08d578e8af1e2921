"""The lines of a Batch job's output.

A line's id holds the key of the row that it answers, so the output is its own journal: no second file can
fall out of step with it. A failure's id also holds the line number, because its message does.
"""

import re
from typing import NamedTuple, cast

import msgspec

from isobatch.errors import RequestError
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


def success(key: str, custom_id: str | None, body: Json) -> Json:
    return _record(key, custom_id, {"status_code": 200, "request_id": f"req_{key}", "body": body}, None)


def refusal(key: str, custom_id: str | None, line: int, error: RequestError) -> Json:
    """For a request that the endpoint would have answered with an error."""
    response = {
        "status_code": error.status,
        "request_id": f"req_{key}",
        "body": error_body(error, f"line {line}: "),
    }
    return _record(f"{key}_{line}", custom_id, response, None)


def not_run(key: str, custom_id: str | None, line: int, error: RequestError) -> Json:
    """For a line that never became a request."""
    failure = {"code": error.code, "message": f"line {line}: {error}", "line": line}
    return _record(f"{key}_{line}", custom_id, None, failure)


def error_of(record: Json) -> Json:
    return cast(Json, record["error"] or record["response"]["body"]["error"])


def outcome_of(record: Json) -> Outcome:
    found = _ID.fullmatch(record["id"])
    if not found or not isinstance(record["custom_id"], str | None):
        raise ValueError("not a record")
    if found[2]:
        return Outcome(found[1], record["custom_id"], int(found[2]), str(error_of(record)["code"]))
    body = record["response"]["body"]
    return Outcome(
        found[1],
        record["custom_id"],
        choices=body["choices"],
        prompt_tokens=int(body["usage"]["prompt_tokens"]),
        completion_tokens=int(body["usage"]["completion_tokens"]),
        truncated=any(choice["finish_reason"] == "length" for choice in body["choices"]),
    )


def read_outcome(data: bytes) -> Outcome | None:
    """None for a line that is half written or damaged."""
    try:
        return outcome_of(msgspec.json.decode(data)) if data.endswith(b"\n") else None
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError, RecursionError):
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
    return {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": error}
