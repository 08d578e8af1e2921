"""Real server processes, on loopback."""

import http.client
import json
import re
import signal
import socket
import subprocess
import time
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from isobatch.server.tenants.keyring import create_key, set_limits
from support.batches import COMMAND

ENDED = ("completed", "failed", "expired", "cancelled")
# A request that keeps the tiny model busy for some seconds.
LONG = {"prompt": [[i] for i in range(16)], "n": 64, "max_tokens": 390, "ignore_eos": True}


def until(condition, seconds=60):
    """Waits for a true value and returns it. The limit is only there so that a failing test ends."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
    return value


def jsonl(rows):
    return b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.json["error"]

    @property
    def events(self):
        *events, done, rest = self.data.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


class Server:
    """With keys, it has the tenants `a` and `b` and an operator."""

    def __init__(self, folder, model, keys=True):
        self.model, self.data, self.tenants = str(model), folder / "data", folder / "tenants.json"
        self._log, self._has_keys = folder / "server.log", keys
        self.keys = {"a": "unused", "operator": "unused"}
        if keys:
            self.keys = {name: create_key(self.tenants, name) for name in "ab"}
            self.keys["operator"] = create_key(self.tenants, None)
        self.process = None

    def start(self, *options, command=COMMAND, **popen):
        arguments = ["serve", "--model", self.model, "--port", 0, "--data", self.data, *options]
        arguments += ["--tenants", self.tenants] * self._has_keys
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*command, *map(str, arguments)], stdout=log, stderr=log, **popen)
        found = until(lambda: re.search(r":(\d+)/v1", self.log) or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log
        self.port = int(found[1])
        until(lambda: self.call("GET", "/health").status == 200)
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
        status = self.process.wait(60)
        assert "Traceback" not in self.log, self.log
        return status

    @property
    def log(self):
        return self._log.read_text()

    def add_tenant(self, name, **limits):
        self.keys[name] = create_key(self.tenants, name)
        set_limits(self.tenants, name, limits)

    def client(self, who="a", strict=True):
        """A strict one checks answers against its types, which leave out base64."""
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=self.keys[who],
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=strict,
        )

    def open(self, method, path, body=None, who="a", headers=()):
        """Sends a request, and leaves its answer unread. `who` may also be a key, or None."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        sent = {"Authorization": f"Bearer {self.keys.get(who, who)}"} if who else {}
        connection.request(
            method, path, json.dumps(body) if isinstance(body, dict) else body, sent | dict(headers)
        )
        return connection

    def call(self, *request, **more):
        connection = self.open(*request, **more)
        try:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def raw(self, head, who="a"):
        """A socket on which a request's head has been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(
            f"{head}\r\nHost: localhost\r\nAuthorization: Bearer {self.keys[who]}\r\n\r\n".encode()
        )
        return connection

    def complete(self, who="a", **body):
        return self.call("POST", "/v1/completions", {"prompt": "Hello", "max_tokens": 4} | body, who)

    def metric(self, name):
        families = text_string_to_metric_families(self.call("GET", "/metrics", who="operator").data.decode())
        values = [s.value for family in families for s in family.samples if s.name == f"isobatch_{name}"]
        assert values, name
        return sum(values)

    def submit(self, rows, endpoint="/v1/completions", who="a", **more):
        client = self.client(who)
        file = client.files.create(
            file=("in.jsonl", rows if isinstance(rows, bytes) else jsonl(rows)), purpose="batch"
        )
        return client.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window="24h", **more
        )

    def batch(self, batch, who="a"):
        return self.call("GET", f"/v1/batches/{getattr(batch, 'id', batch)}", who=who).json

    def finish(self, batch, who="a"):
        """The ended batch, and the records of its two files."""
        ended = until(lambda: (now := self.batch(batch, who))["status"] in ENDED and now)
        files = (ended["output_file_id"], ended["error_file_id"])
        contents = (self.call("GET", f"/v1/files/{id}/content", who=who).data if id else b"" for id in files)
        return ended, *([json.loads(line) for line in content.splitlines()] for content in contents)
