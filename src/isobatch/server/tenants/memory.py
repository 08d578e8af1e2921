"""What a tenant's requests hold of the server's memory: bodies, what they parse into, prompts and answers."""

import threading

import msgspec

from isobatch.errors import LimitError, RequestError

# For one tenant's open requests together.
HELD_BYTES = 256 << 20
# Python stops every other thread while it parses or writes JSON, so the size of a body is too loose a limit.
MOST_VALUES, FEW_VALUES = 1 << 17, 256
# The tokeniser takes up to ninety times the size of the text that it is working on.
LONGEST_TEXT = 1 << 21
# Once parsed, with the copies that validation and a chat template make.
VALUE_BYTES, TOKEN_ID_BYTES, CHARACTER_BYTES = 512, 64, 4


class Allowance:
    """One tenant's memory budget. Any thread may draw on it."""

    def __init__(self, limit: int = HELD_BYTES) -> None:
        self.limit, self.held, self.mutex = limit, 0, threading.Lock()
        self.failed = 0
        """The part of `held` that is about to be released."""


class Claim:
    """One request's part of an allowance."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._released, self._failed = allowance, False, 0
        self.held = 0

    def grow(self, size: int, running: bool = False) -> None:
        """Raises LimitError if it would fit once the tenant's other requests have ended."""
        with self._allowance.mutex:
            if self._released:
                return
            if self.held + size > HELD_BYTES:
                raise RequestError(
                    f"The request and its answer would take more than {HELD_BYTES >> 20} MiB of memory. "
                    "Split it into several, or ask for fewer choices, tokens or log probabilities.",
                    code="request_too_large",
                )
            # So that running requests do not all fail at once. A client may never collect its failure.
            spared = min(self._allowance.failed, self._allowance.limit // 4) if running else 0
            if self._allowance.held - spared + size > self._allowance.limit:
                raise LimitError("Your open requests together take too much memory.", "queue_full", 1)
            self.held += size
            self._allowance.held += size

    def fail(self) -> None:
        with self._allowance.mutex:
            self._allowance.failed += self.held - self._failed
            self._failed = self.held

    def release(self) -> None:
        with self._allowance.mutex:
            self._allowance.held -= self.held
            self._allowance.failed -= self._failed
            self.held, self._failed, self._released = 0, 0, True


class _Prompts(msgspec.Struct):
    """The fields of a body or a batch's line that may hold token ids. Decoding it builds no other value."""

    prompt: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    body: "_Prompts | None" = None


def parsed_bytes(data: bytes) -> int:
    """What the JSON will take once it is parsed. Raises RequestError if it has too many values."""
    values, ids = _count(data), 0
    if values > FEW_VALUES:  # Those within strings do not count, and token ids have a price of their own.
        values = _count(_outside_strings(data))
        ids = sum(_outside_strings(prompt).count(b",") for prompt in _prompts(data))
    if values - ids > MOST_VALUES:
        raise _too_many()
    return CHARACTER_BYTES * len(data) + VALUE_BYTES * (values - ids) + TOKEN_ID_BYTES * ids


def _count(data: bytes) -> int:
    return sum(map(data.count, (b",", b"[", b"{")))


def _outside_strings(data: bytes) -> bytes:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MOST_VALUES:  # A value and its key have four.
        raise _too_many()
    return b"".join(unescaped.split(b'"')[::2])


def _prompts(data: bytes) -> list[bytes]:
    try:
        found = msgspec.json.decode(data, type=_Prompts)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return []
    body = found.body or found
    return [bytes(body.prompt), bytes(body.input)]


def _too_many() -> RequestError:
    message = f"The JSON has more than {MOST_VALUES:,} values, not counting a prompt's token ids."
    return RequestError(message, code="request_too_large")
