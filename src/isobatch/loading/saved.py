"""What was measured of a model on this machine, kept in the cache folder. Losing it costs only time."""

import logging
from collections import namedtuple
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from blake3 import blake3

from isobatch import machine
from isobatch.checkpoint.packed_cache import cache_folder
from isobatch.durable import replacing
from isobatch.kernels.variants import choose_variant
from isobatch.models.common import ModelConfig
from isobatch.models.model import Model

log = logging.getLogger(__name__)
T = TypeVar("T")
MOST_BYTES = 1 << 20
# A `LayerWork` as the names of saved costs spell it.
_StoredWork = namedtuple("Work", "weights stored per_key floats experts slots")  # type: ignore[name-match]


def path_for(kind: str, *key: object) -> Path:
    """Machines that share a home folder keep apart, unless they have the same CPU and cores."""
    parts = [machine.cpu_name(), machine.usable_cores(), choose_variant(), *key]
    name = blake3(repr(parts).encode(errors="backslashreplace")).hexdigest(12)
    return cache_folder() / kind / f"{name}.json"


def cost_path_for(config: ModelConfig, model: Model, threads: int, adapter_sizes: Sequence[int]) -> Path:
    works, label = [_StoredWork(*work) for work in model.works], model.kernels.numerics.label
    return path_for(
        "costs", type(config).__name__, works, model.vocab, label, threads, *sorted(adapter_sizes)
    )


def read_saved(path: Path, kind: type[T]) -> T | None:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(MOST_BYTES), type=kind)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        log.warning("%s is passed over, since it is damaged or from a later isobatch: %s", path, error)
        return None


def write_saved(path: Path, value: object) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    except OSError as error:
        log.warning("Cannot save %s: %s. ISOBATCH_CACHE names another folder.", path, error.strerror)
        return False
    return True
