"""Starting a server on loopback for a benchmark."""

import http.client
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900))


@contextmanager
def serving(command: list[str], port: int, log: object = subprocess.DEVNULL) -> Iterator[subprocess.Popen]:
    """It is killed at the end, with any workers that it started."""
    process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, process_group=0)
    try:
        while not _is_healthy(port):
            if process.poll() is not None:
                raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}.")
            time.sleep(0.2)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(port: int) -> bool:
    with suppress(OSError), connect(port) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
