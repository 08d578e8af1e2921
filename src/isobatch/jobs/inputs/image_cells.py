"""Images in a table's cells: bytes, base64, the struct of `datasets`, data URLs, or paths in a folder."""

import ast
import base64
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unicodedata import normalize

import msgspec
from blake3 import blake3

from isobatch.errors import RequestError, SetupError, excerpt, reason
from isobatch.files.table import is_text

MAX_FILE_BYTES = 128 << 20
# A running row holds all its files, in base64 and decoded.
MAX_CELL_BYTES = 512 << 20
SAMPLED_ROWS = 100
FILE_NAME = re.compile(r"[^\n]{1,1000}\.(png|jpe?g|webp|tiff?|gif|bmp|avif|heic|pdf)", re.IGNORECASE)
# How PNG, JPEG, GIF, WebP and TIFF files begin in base64, which is how JSON and CSV files hold bytes.
BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR.{6}XRUJQ|SUkqA|TU0AK)[A-Za-z0-9+/\r\n]{24,}={0,2}\s*")
WRITTEN_STRUCT = re.compile(r"""\[?\{(["'])bytes\1: ?(b?["']|None|null)""")


class ImageCell(msgspec.Struct, array_like=True):
    """A row's key follows the digest, so an image runs again when its file changes, and not when it moves."""

    digest: str
    size: int
    url: str = ""
    path: bytes = b""
    """A file is read again when its row runs, so that a job holds no copy of the folder."""

    def data_url(self) -> str:
        if self.url:
            return self.url
        if _digest(data := _read(path := Path(os.fsdecode(self.path)))) != self.digest:
            raise RequestError(
                f"The image {excerpt(path.name)} changed while the job ran.", code="invalid_image"
            )
        return _url(data)


class ImageCells:
    def __init__(self, folder: str | None = None) -> None:
        if folder is not None and not os.path.isdir(folder):  # noqa: PTH112 - it never raises
            raise SetupError(f"--image-folder is {excerpt(folder, 300)}, which is not a folder.")
        self._folder = folder
        self.columns: list[str] = []
        """Those in which every cell must be an image."""
        self.named: list[str] = []
        """Without a folder, those that seem to name image files."""
        self._unseen: set[str] = set()
        """Those that were empty in every sampled row."""

    def survey(self, rows: Iterable[Mapping[str, object]], used: list[str]) -> None:
        """A model that is asked about a missing image would invent one, so whole columns are told apart."""
        found, filled, named = set[str](), Counter[str](), Counter[str]()
        for cells in islice(rows, SAMPLED_ROWS):
            for name in used:
                value = _parsed(cells.get(name))
                if _is_image(value) or any(map(self._exists, _items(value))):
                    found.add(name)
                filled[name] += bool(value)
                named[name] += any(map(_is_file_name, _items(value)))
        # A sentence may end in a file's name too.
        mostly_named = {name for name in used if 2 * named[name] > filled[name]}
        self.columns = sorted(found | mostly_named if self._folder else found)
        self.named = sorted(mostly_named.difference(self.columns))
        self._unseen = {name for name in used if not filled[name]}

    def read(self, column: str, value: object) -> list[ImageCell] | None:
        """None if it is to be text. Raises RequestError."""
        items = _items(value := _parsed(value))
        named = self._folder and any(
            _is_file_name(each) and (column in self._unseen or self._exists(each)) for each in items
        )
        if not (column in self.columns or named or _is_image(value)):
            return None
        images, size = [], 0
        for each in items or [None]:
            images.append(image := self._one(column, each))
            if (size := size + image.size) > MAX_CELL_BYTES:
                raise RequestError(
                    f"The column {excerpt(column)} has more than {MAX_CELL_BYTES >> 20} MiB of images."
                )
        return images

    def _exists(self, value: object) -> bool:
        if not (self._folder and isinstance(value, str)):
            return False
        return (path := self._path(value)).is_relative_to(self._folder) and os.path.isfile(path)  # noqa: PTH113

    def _path(self, name: str) -> Path:
        """macOS takes the accents of a name apart, and a table seldom does."""
        name = name.strip().replace("\\", "/")
        forms = dict.fromkeys([name, normalize("NFC", name), normalize("NFD", name)])
        spelt = (os.fsdecode(form.encode(errors="replace")) for form in forms)  # UTF-8 in any locale.
        paths = [Path(os.path.normpath(Path(self._folder or "", each))) for each in spelt]
        return next(filter(os.path.lexists, paths), paths[0])

    def _one(self, column: str, value: object) -> ImageCell:
        if isinstance(value, dict) and _is_struct(value):
            # JSON has the bytes in base64.
            inline = value["bytes"] and isinstance(value["bytes"], str)
            value = f"data:;base64,{value['bytes']}" if inline else value["bytes"] or value["path"]
        if isinstance(value, bytes) and value:
            return ImageCell(_digest(value), len(value), _url(value))
        if not isinstance(value, str) or not (name := value.strip()):
            raise RequestError(f"The column {excerpt(column)} has no image.")
        name = f"data:;base64,{name}" if BASE64.fullmatch(name) else name
        if name.startswith("data:"):
            return ImageCell(_digest(name.encode()), len(name) * 3 // 4, name)
        if re.match(r"[A-Za-z][\w+.-]*://", name):
            raise RequestError(f"The image {excerpt(name)} is a URL, and none is fetched.")
        if not self._folder:
            raise RequestError(
                f"The column {excerpt(column)} has {excerpt(name)}. A path needs --image-folder."
            )
        # Lexically, since a link inside the folder is its owner's doing, and a cell may be anybody's.
        if not (path := self._path(name)).is_relative_to(self._folder):
            raise RequestError(f"The image {excerpt(name)} is outside --image-folder.")
        return ImageCell(_digest(data := _read(path)), len(data), path=os.fsencode(path))


def _parsed(value: object) -> object:
    """A CSV file has a struct as JSON, or from pandas and `datasets` as Python writes it."""
    if isinstance(value, str) and (written := WRITTEN_STRUCT.match(value)):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            parsed = json.loads(value) if written[1] == '"' else ast.literal_eval(value)
            return parsed if _is_image(parsed) else value
    return value


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _is_image(value: object) -> bool:
    """Whether the cell itself holds one or more, whatever the folder has."""
    return any(
        each.startswith("data:image/") or BASE64.fullmatch(each)
        if isinstance(each, str)
        else _is_struct(each) or (isinstance(each, bytes) and not is_text(each))
        for each in _items(value)
    )


def _is_struct(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def _is_file_name(value: object) -> bool:
    return isinstance(value, str) and bool(FILE_NAME.fullmatch(value.strip()))


def _read(path: Path) -> bytes:
    try:
        facts = path.stat()
        if stat.S_ISREG(facts.st_mode) and facts.st_size <= MAX_FILE_BYTES:
            return path.read_bytes()
        problem = f"It must be a file of at most {MAX_FILE_BYTES >> 20} MiB"
    except (OSError, ValueError) as error:
        problem = reason(error)
    raise RequestError(f"Cannot read the image {excerpt(path.name)}: {problem}.", code="invalid_image")


def _digest(data: bytes) -> str:
    return blake3(data).hexdigest(16)


def _url(data: bytes) -> str:
    return f"data:;base64,{base64.b64encode(data).decode()}"
