"""The file beside a job's output that says what produced it."""

from pathlib import Path
from typing import Any

import msgspec

from isobatch.durable import replacing
from isobatch.errors import SetupError

# Covers this file, the ids in the output, and how a row's key and seed are derived.
VERSION = 1
START_OVER = "Use --overwrite to start again, or choose another output."

# Parts that are hashes, and what to call them.
HASHED = {
    "weights": "the model's weights",
    "config": "the model's config",
    "tokenizer": "the tokeniser",
    "template": "the chat template",
}


class _Versioned(msgspec.Struct):
    version: int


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

    def check_continues(self, earlier: "Manifest", output: Path) -> None:
        changes = [
            HASHED.get(name) or f"{name} (was {earlier.parts.get(name)}, now {self.parts.get(name)})"
            for name in self.parts | earlier.parts
            if self.parts.get(name) != earlier.parts.get(name)
        ]
        if changes:
            raise SetupError(
                f"{output} holds results that cannot be mixed with this run's. "
                f"Changed: {', '.join(changes)}. {START_OVER}"
            )


def manifest_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.manifest.json")


def read_manifest(output: Path) -> Manifest:
    path = manifest_path(output)
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            raise SetupError(
                f"{path} has version {version}, from a newer isobatch. This one reads {VERSION}."
            )
        return msgspec.json.decode(data, type=Manifest)
    except FileNotFoundError as error:
        raise SetupError(f"{output} exists, and has no {path.name} to resume from. {START_OVER}") from error
    except (OSError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise SetupError(f"Cannot read {path}: {error}. {START_OVER}") from error
