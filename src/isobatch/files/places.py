"""Where a file is: a local path, or a URI on any file system that pyarrow opens."""

import fnmatch
import functools
import io
import logging
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import quote, unquote

from isobatch.errors import SetupError, os_errors, reason, valid_text

log = logging.getLogger(__name__)

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
SHARD_SUFFIXES = (
    ".csv",
    ".tsv",
    ".jsonl",
    ".ndjson",
    ".json",
    ".parquet",
    ".xlsx",
    ".xlsm",
    ".xlsb",
    ".xls",
    ".ods",
)
JOURNAL, MANIFEST = ".journal", ".manifest.json"
NAMED_FILES = 5


@dataclass(frozen=True)
class Place:
    path: str
    filesystem: Any = None
    """pyarrow's, or None for a local path."""
    scheme: str = ""
    within: str = ""
    """For a shard, its path below the folder that was searched."""

    def __str__(self) -> str:
        """A URI loses its credentials and options, so that no message or manifest holds them."""
        return valid_text(f"{self.scheme}://{self.path}" if self.filesystem else self.path)

    @property
    def suffix(self) -> str:
        """That of the contents, for a compressed file."""
        return Path(self.path.lower().removesuffix(".gz")).suffix

    @functools.cached_property
    def partition(self) -> dict[str, str]:
        """The cells that its folders stand for, where they are named as in `year=2020`."""
        pairs = (folder.partition("=") for folder in Path(self.within).parts[:-1])
        return {unquote(name): unquote(value) for name, equals, value in pairs if name and equals}

    def open(self) -> BinaryIO:
        if self.filesystem:
            return cast(BinaryIO, io.BufferedReader(self.filesystem.open_input_file(self.path), 1 << 20))
        return Path(self.path).open("rb")

    def stamp(self) -> tuple[int, int | None]:
        """The size and the time of the last change. Raises FileNotFoundError."""
        if self.filesystem:
            info = self.filesystem.get_file_info(self.path)
            if not info.is_file:
                raise FileNotFoundError(2, os.strerror(2))
            return info.size, info.mtime_ns
        status = Path(self.path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise SetupError(f"{self} is not a regular file. A job must be able to read its input again.")
        return status.st_size, status.st_mtime_ns

    def shards(self, skips_outputs: bool = True) -> list["Place"]:
        """The file itself, or those in the folder or that match the pattern, in natural order."""
        with os_errors(f"Cannot read {self}"):
            if self._kind == "file" or (self._kind is None and not self._is_pattern):
                return [self]
            every = set(self._walk())
        root, pattern = self._split()
        found = [path for path in every if self._selects(path)]
        if skips_outputs:
            own = {path.removesuffix(MANIFEST) for path in every if path.endswith(MANIFEST)}
            beside = {path + suffix for path in own for suffix in (JOURNAL, MANIFEST)}
            every -= beside
            found = [path for path in found if path not in beside]
            # If there is nothing else, then a question about earlier answers is what was meant.
            if others := [path for path in found if path not in own]:
                _name_skipped(self, own.intersection(found), "which isobatch wrote")
                every, found = every - own, others
            if not pattern and any("_delta_log" in Path(path).relative_to(root).parts for path in every):
                raise SetupError(
                    f"{self} is a Delta table, whose files include deleted rows. Export it first."
                )
        if found and not pattern:
            data = {path for path in every if not re.match(r"[.]|~\$|_[^.]*$", Path(path).name)}
            _name_skipped(
                self, data.difference(found), "for their names. A quoted pattern can choose any files"
            )
        if not found:
            wanted = f"holds no {', '.join(SHARD_SUFFIXES)} file" if self._kind else "matches no file"
            raise SetupError(f"{self} {wanted}.")
        found.sort(key=lambda path: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path), path))
        return [replace(self, path=path, within=str(Path(path).relative_to(root))) for path in found]

    def would_read(self, other: "Place") -> bool:
        """Whether a file at `other` is one of the shards, or would be once it is written."""
        if "file" in (self.scheme, other.scheme) and {self.scheme, other.scheme} <= {"file", ""}:
            return Place(self.path).would_read(Place(other.path))
        if self.scheme != other.scheme or self._kind == "file":
            return str(self) == str(other)
        if self.filesystem:
            return self._selects(other.path)
        return Place(os.path.realpath(self.path))._selects(os.path.realpath(other.path))

    @property
    def _is_pattern(self) -> bool:
        return bool(re.search(r"[*?\[]", self.path))

    @functools.cached_property
    def _kind(self) -> str | None:
        """Asked once, since on an object store each asking is a request."""
        if self.filesystem:
            return {"File": "file", "Directory": "folder"}.get(
                self.filesystem.get_file_info(self.path).type.name
            )
        path = Path(self.path)
        return "folder" if path.is_dir() else "file" if path.exists() else None

    def _split(self) -> tuple[Path, tuple[str, ...]]:
        """The folder to search, and the pattern below it."""
        parts = Path(self.path).parts
        if self._kind == "folder":
            return Path(*parts), ()
        fixed = next((i for i, part in enumerate(parts) if Place(part)._is_pattern), len(parts))
        return Path(*parts[:fixed]), parts[fixed:]

    def _walk(self) -> Iterator[str]:
        root, pattern = self._split()
        deep = len(pattern) != 1
        if self.filesystem:
            from pyarrow.fs import FileSelector

            selector = FileSelector(str(root), allow_not_found=True, recursive=deep)
            return (info.path for info in self.filesystem.get_file_info(selector) if info.is_file)
        return _files_below(root, deep, set()) if root.is_dir() else iter(())

    def _selects(self, path: str) -> bool:
        root, pattern = self._split()
        if not Path(path).is_relative_to(root):
            return False
        parts = Path(path).relative_to(root).parts
        # Other tools keep their own notes in such files, and Excel its locks.
        if any(part.startswith((".", "~$", *(() if pattern else "_"))) for part in parts):
            return False
        if not pattern:
            return Place(path).suffix in SHARD_SUFFIXES and not path.endswith(MANIFEST)
        return _matches(parts, pattern)


def place_of(location: str | os.PathLike[str]) -> Place:
    text = os.fspath(location)
    if not (found := _URI.match(text)):
        if not text or "\0" in text:
            raise SetupError(f"{text!r} is not the name of a file.")
        return Place(text)
    from pyarrow import ArrowException
    from pyarrow.fs import FileSystem

    escaped = _escaped(text)
    try:
        filesystem, path = FileSystem.from_uri(escaped)
    except (ArrowException, OSError, ImportError) as error:
        cause = reason(error).replace(escaped, "the URI")
        raise SetupError(f"Cannot open the {found[1]}:// file system: {cause}.") from error
    return Place(path, filesystem, found[1].lower())


def _escaped(uri: str) -> str:
    """A name as it was typed. Escapes such as %20 stay, and so do a file system's options after a `?`."""
    path, options = re.findall(r"(?s)^(.*?)(\?\w+=.*)?\Z", uri)[0]
    if uri.lower().startswith("file:"):
        path, options = uri, ""
    return str(
        quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", path), "/:@%+=,;!$&'()*", errors="surrogateescape")
        + options
    )


def _name_skipped(place: Place, paths: set[str], why: str) -> None:
    if paths:
        names = ", ".join(valid_text(Path(path).name) for path in sorted(paths)[:NAMED_FILES])
        more = f" and {len(paths) - NAMED_FILES:,} more" * (len(paths) > NAMED_FILES)
        log.warning("%s: passing over %s%s, %s.", place, names, more, why)


def _files_below(folder: Path, deep: bool, seen: set[Path]) -> Iterator[str]:
    """Links to folders are followed, but no folder is read twice."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield str(path)
        elif deep and not path.name.startswith(".") and path.resolve() not in seen:
            yield from _files_below(path, deep, seen)


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or len(pattern) == 1 or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
