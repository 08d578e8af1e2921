"""One line of a JSONL file, within the limits."""

import re
from typing import Any

import msgspec

from isobatch.errors import RequestError
from isobatch.files.shard import ENCODING_HINT, LINE_TOO_LONG, MAX_LINE

MAX_DEPTH = 64
_PLAIN = msgspec.json.Decoder()


def line_bytes(line: str) -> bytes:
    """Text that was not valid in the file's encoding is not valid here either."""
    return line.encode(errors="surrogateescape")


def parse_object(data: bytes, decoder: msgspec.json.Decoder[Any] = _PLAIN) -> dict[str, Any]:
    def unreadable(message: str) -> RequestError:
        return RequestError(message, code="invalid_json_line")

    if len(data) > MAX_LINE:
        raise RequestError(LINE_TOO_LONG, code="line_too_long")
    try:
        fields = decoder.decode(data)
        too_deep = data.count(b"{") + data.count(b"[") > MAX_DEPTH and deeper_than(fields, MAX_DEPTH)
    except UnicodeError:
        raise unreadable(f"The line is not valid UTF-8.{ENCODING_HINT}") from None
    except (msgspec.MsgspecError, ArithmeticError) as error:
        if re.search(rb"}\r{", data):
            raise unreadable("Lines end in a bare carriage return. Save the file with LF or CRLF.") from None
        problem = str(error).removeprefix("JSON is malformed: ")
        raise unreadable(f"The line is not valid JSON: {problem}.") from None
    except RecursionError:
        too_deep = True
    if too_deep:
        raise unreadable(f"The line is nested more than {MAX_DEPTH} deep.")
    if not isinstance(fields, dict):
        raise unreadable("The line is not a JSON object.")
    return fields


def deeper_than(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return True
