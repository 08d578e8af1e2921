"""The tenants file: names, limits and hashes of keys. The commands change it, and a server follows it."""

import datetime
import fcntl
import hashlib
import hmac
import logging
import os
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from isobatch.durable import replacing
from isobatch.errors import SetupError, excerpt, os_errors

log = logging.getLogger(__name__)

VERSION = 1
MAX_FILE_BYTES = 16 << 20
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}\Z"
Limit = Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class Limits(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """None is no limit."""

    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    queue: Limit | None = 512
    batches: Limit | None = 100
    storage_bytes: Limit | None = 10 << 30
    answer_tokens: Limit | None = None


class Key(msgspec.Struct, forbid_unknown_fields=True):
    """A key has 256 random bits, so a slow or salted hash would add nothing."""

    id: str
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    created: str = ""


class TenantEntry(msgspec.Struct, forbid_unknown_fields=True):
    limits: Limits = Limits()
    keys: list[Key] = []


class Roster(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    operator_keys: list[Key] = []
    tenants: dict[Annotated[str, msgspec.Meta(pattern=NAME)], TenantEntry] = {}

    def owned_keys(self) -> Iterator[tuple[str | None, Key]]:
        """Each with its tenant, or None for the operator."""
        yield from ((None, key) for key in self.operator_keys)
        yield from ((name, key) for name, entry in self.tenants.items() for key in entry.keys)


class Tenant(NamedTuple):
    name: str
    limits: Limits


class Caller(NamedTuple):
    tenant: Tenant | None
    is_operator: bool


# Without a tenants file, the one user is the operator too.
ANYONE = Caller(Tenant("default", Limits(storage_bytes=None)), True)


class Keyring:
    """Reads the file again whenever it has changed, so that a revoked key fails at its next use."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._reading = path, threading.Lock()
        self._stamp = self._stamp_now()
        self._take(read_roster(path) if path else Roster(VERSION))

    def caller(self, key: str) -> Caller | None:
        if not self._path:
            return ANYONE
        self._refresh()
        # Only the id, which is no secret, decides how long this takes.
        name, stored = self._by_id.get(_id_of(key), (None, "-" * 64))
        if not hmac.compare_digest(_hash_of(key), stored):
            return None
        return Caller(None, True) if name is None else Caller(self.tenant(name), False)

    def tenant(self, name: str) -> Tenant:
        if not self._path and ANYONE.tenant:
            return Tenant(name, ANYONE.tenant.limits)
        self._refresh()
        return Tenant(name, self._roster.tenants.get(name, TenantEntry()).limits)

    def names(self) -> list[str]:
        return list(self._roster.tenants)

    def _refresh(self) -> None:
        with self._reading:
            if self._path and (stamp := self._stamp_now()) != self._stamp:
                self._stamp = stamp
                try:
                    self._take(read_roster(self._path))
                except SetupError as error:
                    log.warning("%s The keys and limits that were read before still hold.", error)

    def _take(self, roster: Roster) -> None:
        self._roster = roster
        self._by_id = {key.id: (name, key.sha256) for name, key in roster.owned_keys()}

    def _stamp_now(self) -> tuple[int, ...]:
        try:
            found = self._path.stat() if self._path else None
        except OSError:
            return ()
        return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if found else ()


def read_roster(path: Path) -> Roster:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf")
        fields = msgspec.json.decode(data, type=dict[str, object])
        if (version := fields.get("version")) != VERSION:
            raise SetupError(f"{path} has the version {excerpt(version)}, and this isobatch reads {VERSION}.")
        roster = msgspec.convert(fields, Roster)
    except FileNotFoundError:
        message = f"{path} does not exist. To make it, run: isobatch tenants create-key NAME --tenants {path}"
        raise SetupError(message) from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from error
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{path} is not a tenants file: {error}.") from error
    ids = [key.id for _, key in roster.owned_keys()]
    if len(set(ids)) < len(ids):
        raise SetupError(f"{path} has two keys with the id {excerpt(max(ids, key=ids.count))}.")
    return roster


def create_key(path: Path, tenant: str | None) -> str:
    """A key for the tenant, who is added if new, or with None for the operator. Only its hash is kept."""
    if tenant is not None and not re.match(NAME, tenant):
        raise SetupError(
            f"The name {excerpt(tenant)} must have 1 to 64 letters, digits, dots, hyphens and underscores, "
            "and start with a letter or a digit."
        )
    key = f"isb-{secrets.token_hex(6)}-{secrets.token_hex(32)}"
    with _editing(path, may_create=True) as roster:
        keys = (
            roster.operator_keys if tenant is None else roster.tenants.setdefault(tenant, TenantEntry()).keys
        )
        keys.append(Key(_id_of(key), _hash_of(key), datetime.date.today().isoformat()))
    return key


def revoke_key(path: Path, key_or_id: str) -> str | None:
    """Returns the tenant that it belonged to, or None for the operator."""
    id = _id_of(key_or_id) or key_or_id
    with _editing(path) as roster:
        for name, key in roster.owned_keys():
            if key.id == id:
                (roster.operator_keys if name is None else roster.tenants[name].keys).remove(key)
                return name
        raise SetupError(f"{path} has no key with the id {excerpt(id, 20)}.")


def set_limits(path: Path, tenant: str, limits: dict[str, int | None]) -> Limits:
    with _editing(path) as roster:
        if tenant not in roster.tenants:
            raise SetupError(f"{path} has no tenant {excerpt(tenant)}. Creating a key adds one.")
        entry = roster.tenants[tenant]
        entry.limits = msgspec.structs.replace(entry.limits, **limits)
    return entry.limits


@contextmanager
def _editing(path: Path, may_create: bool = False) -> Iterator[Roster]:
    """Without the lock, one command could undo another's revoking. It is on the folder, which stays."""
    target = Path(os.path.realpath(path))
    with os_errors(f"{path} cannot be written"):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            new = may_create and not (target.exists() and (target.stat().st_size or not target.is_file()))
            roster = Roster(VERSION) if new else read_roster(path)
            yield roster
            with replacing(target) as file:
                if new:
                    os.fchmod(file.fileno(), 0o600)
                file.write(msgspec.json.format(msgspec.json.encode(roster)) + b"\n")
        finally:
            os.close(folder)


def _id_of(key: str) -> str:
    return key.split("-", 2)[1] if key.startswith("isb-") else ""


def _hash_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
