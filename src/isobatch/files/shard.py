"""One input file, as bytes or as lines of text."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, cast

from isobatch.errors import SetupError
from isobatch.files.places import Place, reason

MAX_LINE = 16 << 20
LINE_TOO_LONG = f"The line is longer than the limit of {MAX_LINE >> 20} MiB."
# Stands for bytes that the encoding does not allow, so that only their row fails. No valid text holds it.
BAD_TEXT = "\udcff"
codecs.register_error("isobatch.mark", lambda error: (BAD_TEXT, cast(UnicodeDecodeError, error).end))

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as .xlsx or .csv",
    b"BZh91": "compressed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"%PDF-": "a PDF, not a table",
}


class Shard:
    def __init__(self, place: Place, encoding: str | None = None) -> None:
        self.place = place
        self._raw: BinaryIO | None = None
        with self._explained():
            self.stamp = place.stamp()
        with self.open() as file:
            self.start = file.read(4096)
        for mark, what in FOREIGN.items():
            if self.start.startswith(mark):
                raise SetupError(f"{place} is {what}.")
        self.declared_encoding = encoding or _marked_encoding(self.start)

    def __str__(self) -> str:
        return str(self.place)

    @property
    def kind(self) -> str:
        """What the first bytes say that it is: parquet, zip, json or text."""
        if self.start.startswith((b"PAR1", b"PK\x03\x04")):
            return "parquet" if self.start.startswith(b"PAR1") else "zip"
        text = self.start.decode(self.declared_encoding or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
        if self.place.suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\[?\s*\{\s*"', text):
            return "json"
        return "text"

    def changed(self) -> bool:
        with self._explained():
            return self.place.stamp() != self.stamp

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._explained(), self.place.open() as raw:
            packed = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            self._raw = raw
            try:
                yield cast(BinaryIO, gzip.GzipFile(fileobj=raw)) if packed else raw
            finally:
                self._raw = None

    def lines(self, encoding: str, newline: str) -> Iterator[tuple[int, str]]:
        """Each line with its number. One that is over MAX_LINE is cut off just past it."""
        with self.open() as file:
            text = io.TextIOWrapper(file, encoding, "isobatch.mark", newline)
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                    rest = line
                    while len(rest) > MAX_LINE and not rest.endswith("\n"):
                        rest = text.readline(MAX_LINE + 1)
                    # Files that were joined together have a byte order mark at the start of any line.
                    yield number, line if len(line) > MAX_LINE else line.removeprefix("\ufeff")
            finally:
                text.detach()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise SetupError(f"Cannot read {self.place}: {reason(error)}.") from error


def share_read(shards: Sequence[Shard]) -> float:
    """How far a pass over the shards has got: through those before the open one, and part of that."""
    done = 0
    for shard in shards:
        if shard._raw:
            return (done + shard._raw.tell()) / max(sum(each.stamp[0] for each in shards), 1)
        done += shard.stamp[0]
    return 1.0


def _marked_encoding(start: bytes) -> str | None:
    for mark, encoding in MARKS.items():
        if start.startswith(mark):
            return encoding
    if re.match(rb"([^\0]\0){3}|(\0[^\0]){3}", start):
        return "utf-16-le" if start[0] else "utf-16-be"
    return None
