"""One input file, as bytes or as lines of text."""

import codecs
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, cast

from isobatch.errors import SetupError, reason
from isobatch.files.places import Place

MAX_LINE = 16 << 20
LINE_TOO_LONG = f"The line is longer than the limit of {MAX_LINE >> 20} MiB."
# Stands for bytes that the encoding does not allow, so that only their row fails. No valid text holds it.
BAD_TEXT = "\udcff"
MARK_ERRORS = "isobatch.mark"
codecs.register_error(MARK_ERRORS, lambda error: (BAD_TEXT, cast(UnicodeDecodeError, error).end))
ENCODING_HINT = " --encoding names another encoding."
LIKELY_ENCODINGS = (
    " From Excel on Windows that is likely --encoding cp1252, or by language cp1250, cp1251, cp1254, gbk or "
    "cp932. From an old Mac it is mac_roman."
)

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
FOREIGN = {
    **{b"BZh%d1AY" % level: "compressed with bzip2. Unpack it, or use gzip" for level in range(1, 10)},
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"%PDF-": "a PDF, not a table",
}
BINARY_KINDS = {b"PAR1": "parquet", b"PK\x03\x04": "workbook", b"\xd0\xcf\x11\xe0": "workbook"}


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
        self.mark = next((name for mark, name in MARKS.items() if self.start.startswith(mark)), None)
        """The encoding that its byte order mark names."""
        self.encoding = self.mark or encoding or "utf-8"
        if self.kind in ("json", "text") and re.match(".*\n?\0", self.opening):
            raise SetupError(
                f"{place}, line 1: this is not a table, nor text in {self.encoding}. If it is UTF-16 without "
                "a byte order mark, give --encoding utf-16-le or utf-16-be."
            )

    def __str__(self) -> str:
        return str(self.place)

    @property
    def opening(self) -> str:
        return self.start.decode(self.encoding, MARK_ERRORS).lstrip("\ufeff \t\r\n")

    def encoding_advice(self, problem: str) -> str:
        """What to add to a message that some of its text is not valid."""
        likely = LIKELY_ENCODINGS * (self.encoding == "utf-8" and not self.mark)
        return ENCODING_HINT * (ENCODING_HINT not in problem) + likely

    @functools.cached_property
    def kind(self) -> str:
        """What the first bytes say that it is: parquet, workbook, json or text."""
        if kind := BINARY_KINDS.get(self.start[:4]):
            return kind
        if self.place.suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\[?\s*\{\s*"', self.opening):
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

    def lines(self, newline: str) -> Iterator[tuple[int, str]]:
        """Each line with its number. One that is over MAX_LINE is cut off just past it."""
        with self.open() as file:
            text = io.TextIOWrapper(file, self.encoding, MARK_ERRORS, newline)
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


class ShardedSource:
    shards: list[Shard]

    def share_read(self) -> float:
        return share_read(self.shards)

    def changed(self) -> bool:
        return any(shard.changed() for shard in self.shards)
