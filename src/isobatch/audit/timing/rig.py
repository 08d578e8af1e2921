"""A server of the audit's own, in another process, with two test tenants and a client's clock."""

import http.client
import json
import multiprocessing
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from isobatch.backends import open_service
from isobatch.errors import IsobatchError
from isobatch.server.serving import run_server
from isobatch.server.settings import Settings
from isobatch.server.tenants.keyring import create_key

VICTIM, PROBER = "victim", "prober"


class Timing(NamedTuple):
    times: list[float]
    """Seconds from sending the request to each token."""
    cached_tokens: int


def random_prompt(random: np.random.Generator, vocab: int, tokens: int) -> list[int]:
    """The end of a vocabulary often has control tokens and padding, whose weights may be anything."""
    prompt: list[int] = random.integers(vocab * 7 // 8, size=tokens).tolist()
    return prompt


class Rig:
    def __init__(self, port: int, keys: dict[str | None, str]) -> None:
        self._connection, self._keys = http.client.HTTPConnection("127.0.0.1", port, timeout=3600), keys

    def close(self) -> None:
        self._connection.close()

    def time(self, prompt: Sequence[int], tokens: int, tenant: str = PROBER, **fields: object) -> Timing:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        data = json.dumps(body | fields | {"stream_options": {"include_usage": True}}).encode()
        start, response = time.perf_counter(), self._send("POST", "/v1/completions", tenant, data)
        events = [(time.perf_counter() - start, line) for line in response if line.startswith(b"data: {")]
        last: dict[str, Any] = json.loads(events[-1][1].removeprefix(b"data: "))
        if "error" in last:
            raise IsobatchError(f"The audit's server failed a request: {last['error']['message']}")
        return Timing(
            [at for at, _ in events[:tokens]], last["usage"]["prompt_tokens_details"]["cached_tokens"]
        )

    def overruns(self) -> int:
        found = re.search(
            rb"^isobatch_pace_overruns_total (.*)", self._send("GET", "/metrics", None).read(), re.M
        )
        return round(float(found[1])) if found else 0

    def _send(
        self, method: str, path: str, who: str | None, data: bytes | None = None
    ) -> http.client.HTTPResponse:
        self._connection.request(method, path, data, {"Authorization": f"Bearer {self._keys[who]}"})
        response = self._connection.getresponse()
        if response.status != 200:
            raise IsobatchError(
                f"The audit's server refused a request: {json.load(response)['error']['message']}"
            )
        return response


@contextmanager
def rig_of(settings: Settings) -> Iterator[Rig]:
    # Dozens of servers are started, and this spares each of them the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory(prefix="isobatch-audit-") as name:
        tenants = Path(name, "tenants.json")
        keys = {who: create_key(tenants, who) for who in (VICTIM, PROBER, None)}
        private = replace(
            settings, host="127.0.0.1", port=0, data=Path(name, "data"), tenants=tenants, drain=0
        )
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(private, theirs), daemon=True)
        process.start()
        theirs.close()
        try:
            if isinstance(news := ours.recv(), IsobatchError):
                raise news
            with closing(Rig(int(news.rpartition(":")[2]), keys)) as rig:
                yield rig
        except (EOFError, ConnectionError, http.client.HTTPException) as error:
            raise IsobatchError("The audit's server stopped. It may have run out of memory.") from error
        finally:
            process.kill()
            process.join()
            ours.close()


def _serve(settings: Settings, parent: Connection) -> None:
    def follow_parent() -> None:
        parent.poll(None)  # Nothing is ever sent, so this is the parent's end.
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        run_server(settings, open_service, parent.send)
    except IsobatchError as error:
        parent.send(error)
