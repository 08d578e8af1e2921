"""IDX files of bytes, as MNIST and its kin come, with or without gzip."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isobatch import machine
from isobatch.errors import SetupError, first_line, gigabytes

NAME = re.compile(
    r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(?:\.gz)?", re.IGNORECASE
)
RANKS = {"images": (3, 4), "labels": (1,)}

Bytes = NDArray[np.uint8]


def read_idx_sets(folder: Path) -> dict[str, tuple[Bytes, Bytes]]:
    """The images and labels for `train` and for `test`, as far as they are there."""
    paths, sets = dict[tuple[str, str], Path](), {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith(".") and (found := NAME.fullmatch(path.name)):
            key = "train" if found[1].lower() == "train" else "test", found[2].lower()
            if paths.setdefault(key, path).name not in (path.name, path.stem):
                raise SetupError(
                    f"{paths[key]} and {path} are both {' '.join(key)}. Keep one set in a folder."
                )
    for part in sorted({part for part, _ in paths} | ({"train"} if paths else set())):
        if missing := [kind for kind in RANKS if (part, kind) not in paths]:
            raise SetupError(f"{folder} has IDX files, but none with the {part} {missing[0]}.")
        images, labels = (_read(paths[part, kind], kind) for kind in RANKS)
        if len(images) != len(labels):
            counts = f"has {len(images):,} images, and {paths[part, 'labels'].name} {len(labels):,} labels"
            raise SetupError(f"{paths[part, 'images']} {counts}.")
        sets[part] = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2), labels
    return sets


def _read(path: Path, kind: str) -> Bytes:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            if (magic := file.read(4))[:3] != b"\0\0\x08" or magic[3:] not in [
                bytes([n]) for n in RANKS[kind]
            ]:
                raise SetupError(f"{path} is not an IDX file of {kind} as bytes.")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            if not (size := math.prod(shape)):
                raise SetupError(f"{path} has no {kind}.")
            if 8 * size > machine.available_memory():
                raise SetupError(
                    f"{path} says that it has {gigabytes(size)}, which is too much for the memory."
                )
            if len(content := file.read(size + 1)) != size:
                raise SetupError(
                    f"{path} is {'shorter' if len(content) < size else 'longer'} than its header says."
                )
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SetupError(f"Cannot read {path}: {first_line(error)}") from error
    return np.frombuffer(content, np.uint8).reshape(shape)
