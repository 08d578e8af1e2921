"""The local page. It asks for each tick's sound with the changes since the last, so nothing runs unheard."""

import contextlib
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import msgspec
import torch

from isobatch.audio.stream.player import Player
from isobatch.audio.stream.script import Changes
from isobatch.errors import SetupError

HOST, LARGEST_BODY = "127.0.0.1", 1_000_000
FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}


class Page(ThreadingHTTPServer):
    def __init__(self, player: Player, port: int) -> None:
        self._player, self._lock, self._threads_wanted = player, threading.Lock(), torch.get_num_threads()
        try:
            super().__init__((HOST, port), Handler)
        except OSError as error:
            raise SetupError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
            ) from error
        self.url = f"http://{HOST}:{self.server_port}/"

    def server_close(self) -> None:
        """It keeps the lock, since a thread that is inside PyTorch when Python exits aborts the process."""
        super().server_close()
        self._lock.acquire()

    def state(self) -> dict[str, Any]:
        player, codec = self._player, self._player.model.codec
        with self._lock:
            return {
                "rate": codec.rate,
                "channels": codec.channels,
                "prompts": player.model.prompts.choices,
                "missing": player.missing,
                "settings": dict(player.settings),
            }

    def tick(self, changes: Changes) -> tuple[bytes, dict[str, float]]:
        """Each channel's samples in turn, as little-endian floats."""
        with self._lock:
            # Each connection has a thread, and this setting is the thread's own.
            torch.set_num_threads(self._threads_wanted)
            player, started = self._player, time.monotonic()
            player.change(changes.given)
            sound = player.play().numpy().astype("<f4").tobytes()
            return sound, {
                "X-Speed": player.tick_seconds / (time.monotonic() - started),
                "X-Place": player.position / player.loop.frames,
            }


class Handler(BaseHTTPRequestHandler):
    server: Page
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 60, True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def parse_request(self) -> bool:
        """Other sites must not reach it, whether directly or by giving their name our address."""
        if not super().parse_request():
            return False
        host = self.headers.get("Host", "")
        if host.partition(":")[0] in (HOST, "localhost") and self.headers.get("Origin") in (
            None,
            f"http://{host}",
        ):
            return True
        self._refuse(HTTPStatus.FORBIDDEN, "Only the player's own page may use it.")
        return False

    def do_GET(self) -> None:
        if (path := self.path.partition("?")[0]) in FILES:
            name, kind = FILES[path]
            self._send(Path(__file__).with_name(name).read_bytes(), f"{kind}; charset=utf-8")
        elif path == "/state":
            self._send(msgspec.json.encode(self.server.state()), "application/json")
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def do_POST(self) -> None:
        if self.path != "/tick":
            return self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
        try:
            if not 0 <= (length := int(self.headers.get("Content-Length", ""))) <= LARGEST_BODY:
                raise SetupError(f"The changes must be under {LARGEST_BODY:,} bytes.")
            sound, headers = self.server.tick(msgspec.json.decode(self.rfile.read(length), type=Changes))
        except (SetupError, ValueError, RecursionError, msgspec.DecodeError) as error:
            return self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        return self._send(sound, "application/octet-stream", more=headers)

    def log_message(self, format: str, *args: Any) -> None:
        """Five lines a second would say nothing."""

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(
            reason.encode(errors="replace"), "text/plain; charset=utf-8", status, {"Connection": "close"}
        )

    def _send(
        self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK, more: dict[str, Any] | None = None
    ) -> None:
        self.send_response(status)
        headers = {
            "Content-Type": kind,
            "Content-Length": len(body),
            "Cache-Control": "no-store",
            "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
        }
        for name, value in (headers | (more or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
