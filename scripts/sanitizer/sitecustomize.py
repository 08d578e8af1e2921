"""Has every Python under scripts/sanitize import this checkout's sources and the sanitised module.

A path would not do: an editable install has a finder of its own, which comes before any path.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

NATIVE = Path(os.environ["ISOBATCH_SANITIZE_BUILD"], f"_native{EXTENSION_SUFFIXES[0]}")
SOURCES = Path(__file__).parents[2] / "src"
PAGE_BYTES = 4096


def fenced(size: int) -> Any:
    """Zeros that start on a page, as a mapping does, between bytes that the sanitizer forbids."""
    import numpy as np

    block = np.zeros(size + 3 * PAGE_BYTES, np.uint8)
    start = PAGE_BYTES + -block.ctypes.data % PAGE_BYTES
    poison = ctypes.CDLL(None)["__asan_poison_memory_region"]
    for first, end in ((0, start), (start + size, len(block))):
        poison(ctypes.c_void_p(block.ctypes.data + first), ctypes.c_size_t(end - first))
    return block[start : start + size]


class FencingLoader(SourceFileLoader):
    """The sanitizer sees no ends in a mapping, so each matrix and cache gets a block of its own."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        changes = {"zeroed": fenced, "staggered": lambda size, _: fenced(size), "CHUNK_BYTES": 0}
        vars(module).update(changes)


class Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == "isobatch.kernels._native":
            return spec_from_file_location(name, NATIVE)
        if name.partition(".")[0] != "isobatch":
            return None
        spec = PathFinder.find_spec(name, path or [str(SOURCES)])
        if name == "isobatch.kernels.memory" and spec and spec.origin:
            spec.loader = FencingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
