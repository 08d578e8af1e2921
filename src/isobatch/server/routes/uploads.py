"""Reading a multipart upload straight to disk."""

from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from isobatch.errors import RequestError, excerpt
from isobatch.server.routes.http import pieces
from isobatch.server.tenants.limits import Gate

MAX_FILE_BYTES = 200 << 20
# For the boundaries, the parts' headers and the other fields.
FORM_BYTES = 64 << 10
FIELDS = ("file", "purpose", "expires_after[anchor]", "expires_after[seconds]")
FIELD_BYTES = 1024


class Upload:
    def __init__(self, file: BinaryIO) -> None:
        self.fields: dict[str, bytes] = {}
        """The value for `file` is its name."""
        self.size = 0
        self._file = file
        self._name, self._header, self._value = "", b"", b""
        self._headers: dict[bytes, bytes] = {}
        self._ended = False

    async def read(self, request: Request, gate: Gate, grew: Callable[[int], None]) -> None:
        """`grew` hears of the file's bytes as they come, and may refuse them."""
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise RequestError("The body must be multipart/form-data, with the fields file and purpose.")
        try:
            parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
            total = 0
            async for piece in pieces(request, MAX_FILE_BYTES + FORM_BYTES):
                before, total = self.size, total + len(piece)
                await gate.run(partial(parser.write, piece))
                grew(self.size - before)
                if total - self.size > FORM_BYTES:
                    message = f"Apart from its file, the form is over the limit of {FORM_BYTES >> 10} KiB."
                    raise RequestError(message, None, "request_too_large", 413)
        except FormParserError as error:
            raise RequestError(f"The multipart body is malformed: {error}.") from error
        if not self._ended:
            raise RequestError("The multipart body ends before its closing boundary.")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        self._headers[self._header.lower()] = self._value
        self._header = self._value = b""

    def _on_part(self) -> None:
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        self._name, self._headers = options.get(b"name", b"").decode(errors="replace"), {}
        if self._name not in FIELDS or self._name in self.fields:
            problem = "is given twice" if self._name in self.fields else "is not supported"
            raise RequestError(
                f"The field {excerpt(self._name)} {problem}.", self._name[:80], "unsupported_parameter"
            )
        self.fields[self._name] = options.get(b"filename", b"")[:FIELD_BYTES] if self._name == "file" else b""

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name != "file":
            self.fields[self._name] = (self.fields[self._name] + data[start:end])[:FIELD_BYTES]
            return
        self.size += end - start
        if self.size > MAX_FILE_BYTES:
            message = f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB."
            raise RequestError(message, "file", "request_too_large", 413)
        self._file.write(data[start:end])

    def _on_end(self) -> None:
        self._ended = True
