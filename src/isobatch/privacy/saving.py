"""The envelope of saved state: a version, and a checksum because a damaged count could reuse noise."""

from hashlib import sha256
from typing import TypeVar

import msgspec

from isobatch.errors import SetupError

VERSION = 1
DAMAGED = "The saved privacy statistics are damaged. Remove them to start again from empty sums."

T = TypeVar("T")


class Header(msgspec.Struct):
    version: int


class Envelope(Header):
    checksum: bytes
    body: bytes


def encode(state: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(state)
    return msgspec.msgpack.encode(Envelope(VERSION, sha256(body).digest(), body))


def decode(saved: bytes, kind: type[T]) -> T:
    try:
        version = msgspec.msgpack.decode(saved, type=Header).version
        if version > VERSION:
            raise SetupError(
                f"The saved privacy statistics have format {version}, but this isobatch reads only "
                f"format {VERSION}. Use a newer isobatch."
            )
        envelope = msgspec.msgpack.decode(saved, type=Envelope)
        if version != VERSION or envelope.checksum != sha256(envelope.body).digest():
            raise SetupError(DAMAGED)
        return msgspec.msgpack.decode(envelope.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(DAMAGED) from error
