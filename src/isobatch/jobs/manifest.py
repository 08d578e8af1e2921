"""The file beside a job's output that says what produced it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from isobatch.durable import replacing
from isobatch.errors import SetupError, excerpt
from isobatch.jobs.store import MANIFEST, Store

# Covers this file, the records in the journal, and how a row's key and seed are derived.
VERSION = 1
START_OVER = "Use --overwrite to start again, or choose another output."

# Parts that are hashes, and what to call them.
HASHED = {
    "weights": "the model's weights",
    "config": "the model's config",
    "tokenizer": "the tokeniser",
    "template": "the chat template",
    "guard": "the probe",
}


class _Versioned(msgspec.Struct):
    version: int


class _Resumed(msgspec.Struct):
    """The settings that a resume goes by."""

    model: str = ""
    revision: str | None = None
    written: list[str] = []


class Manifest(msgspec.Struct, kw_only=True):
    version: int = VERSION
    fingerprint: str
    parts: dict[str, Any]
    """What the fingerprint is a hash of."""
    settings: dict[str, Any]
    """How the job was started. These may change on a resume."""

    def write(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def check_same(
        self,
        parts: dict[str, Any],
        output: str,
        *,
        only: Collection[str] | None = None,
        constrained: bool = False,
        advice: str = START_OVER,
    ) -> None:
        """Refuses unless a run with these parts would give each result that succeeded under this manifest."""
        names = [name for name in self.parts | parts if only is None or name in only]
        # The grammar library matters only to rows that use it, and cutting only to rows that had failed.
        harmless = {"grammar": not (constrained and "grammar" in self.parts), "truncate": "truncate" in parts}
        changes = [
            HASHED.get(name) or f"{name} (was {_shown(self.parts.get(name))}, now {_shown(parts.get(name))})"
            for name in names
            if self.parts.get(name) != parts.get(name) and not harmless.get(name)
        ]
        if changes:
            message = (
                f"{output} holds results that cannot be mixed with this run's. Changed: {', '.join(changes)}."
            )
            raise SetupError(f"{message} {advice}".strip())


def read_manifest(store: Store, advice: str = START_OVER) -> Manifest:
    name = store.name + MANIFEST
    try:
        data = store.manifest.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            raise SetupError(
                f"{name} has version {version}, from a newer isobatch. This one reads {VERSION}."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
        msgspec.convert(manifest.settings, _Resumed)
        return manifest
    except FileNotFoundError as error:
        raise SetupError(
            f"There is no {name}, which says what made {store.name}. {advice}".strip()
        ) from error
    except (OSError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise SetupError(f"Cannot read {name}: {error}. {advice}".strip()) from error


def _shown(value: object) -> str:
    return "not set" if value is None else excerpt(value)
