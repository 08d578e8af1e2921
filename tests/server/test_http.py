"""Bad requests, and clients that misbehave."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isobatch.server.routes.http import MAX_BODY_BYTES
from support.servers import LONG, until
from support.tiny import POISON, edit_tensors


def form(*parts, closed=True):
    body = b"".join(b"--x\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % part for part in parts)
    return {
        "body": body + b"--x--\r\n" * closed,
        "headers": {"Content-Type": "multipart/form-data; boundary=x"},
    }


FILE, PURPOSE = (b'"file"; filename="in.jsonl"', b"{}"), (b'"purpose"', b"batch")


@pytest.mark.parametrize(
    ("method", "path", "more", "status", "said"),
    [
        ("POST", "/v1/completions", {"body": b"{"}, 400, "The body is not valid JSON"),
        ("POST", "/v1/completions", {"body": b"[]"}, 400, "not a JSON object"),
        ("POST", "/v1/completions", {"body": b'{"prompt": "\xff"}'}, 400, "UTF-8"),
        ("POST", "/v1/completions", {"body": b'{"prompt": "\\ud800"}'}, 400, "not valid JSON"),
        ("POST", "/v1/completions", {"body": b"[" * 100_000}, 400, "nested"),
        ("POST", "/v1/completions", {"body": {}}, 400, "prompt is required"),
        ("POST", "/v1/completions", {"body": {"prompt": "x" * 500, "stream": True}}, 400, "context is 400"),
        ("POST", "/v1/completions", {"body": {"prompt": "x", "stream": 1}}, 400, "stream is invalid"),
        ("POST", "/v1/completions", {"body": {"prompt": "x", "stream_options": {}}}, 400, "needs stream"),
        (
            "POST",
            "/v1/completions",
            {"body": b"x", "headers": {"Content-Encoding": "gzip"}},
            415,
            "compressed",
        ),
        (
            "POST",
            "/v1/completions",
            {"body": {"prompt": ["x" * 300] * 16, "n": 128, "echo": True, "logprobs": 9}},
            400,
            "Split",
        ),
        ("POST", "/v1/completions", {"body": {"prompt": [POISON]}}, 500, "not finite"),
        ("POST", "/v1/embeddings", {"body": {"input": "x"}}, 400, "not an embedding model"),
        ("GET", "/v1/completions", {}, 405, "no route for GET"),
        ("GET", "/v1/assistants", {}, 404, "no route"),
        ("GET", "/v1/files?limit=0", {}, 400, "limit is invalid"),
        ("GET", "/v1/files?after=nothing", {}, 400, "after is 'nothing'"),
        ("GET", "/v1/files/..%2Fserver.sqlite/content", {}, 404, "no (file|route)"),
        ("GET", "/v1/files/%00%ff", {}, 404, "no file"),
        ("POST", "/v1/files", {"body": {}}, 400, "multipart"),
        ("POST", "/v1/files", form(FILE), 400, "purpose is required"),
        ("POST", "/v1/files", form(PURPOSE), 400, "file is required"),
        ("POST", "/v1/files", form(FILE, FILE, PURPOSE), 400, "twice"),
        ("POST", "/v1/files", form(FILE, (b"purpose", b"fine-tune")), 400, "must be batch"),
        ("POST", "/v1/files", form(PURPOSE, FILE, closed=False), 400, "ends before"),
        ("POST", "/v1/files", form() | {"body": b"--x\r\nsecret text\r\n\r\n"}, 400, "malformed"),
        ("POST", "/v1/files", form(FILE, PURPOSE, (b'"expires_after[seconds]"', b"5")), 400, "seconds"),
        (
            "POST",
            "/v1/batches",
            {"body": {"input_file_id": "x", "endpoint": "/v1/completions"}},
            400,
            "completion_window",
        ),
    ],
)
def test_errors_have_openais_shape_and_leave_nothing(server, method, path, more, status, said):
    before = set((server.data / "files").iterdir())
    reply = server.call(method, path, **more)
    assert (reply.status, bool(re.search(said, reply.error["message"]))) == (status, True), reply.data
    assert set((server.data / "files").iterdir()) <= before


def test_a_stream_that_fails_ends_with_an_error(server):
    data = server.complete(prompt=[POISON], stream=True).data
    assert json.loads(data.removeprefix(b"data: "))["error"]["code"] == "not_finite"


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/files", "/v1/batches"])
def test_an_oversized_body_is_refused_before_it_is_sent(server, path):
    head = (
        f"POST {path} HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=x\r\nContent-Length: {10**12}"
    )
    with server.raw(head) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_body_of_no_declared_size_is_cut_off_at_the_limit(server):
    pieces = (b" " * (1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 4))
    assert server.call("POST", "/v1/completions", pieces).error["code"] == "request_too_large"


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
@pytest.mark.parametrize(("who", "status"), [("a", 413), ("a wrong key", 401)])
def test_a_client_that_sends_all_before_it_reads_gets_the_refusal(server, who, status, connection):
    body = b" " * (4 * MAX_BODY_BYTES)
    reply = server.call("POST", "/v1/completions", body, who, {"Connection": connection})
    assert reply.status == status and reply.error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(server, stream):
    until(lambda: not server.metric("kv_pages_used"))
    tokens, left = server.metric("computed_tokens_total"), server.metric("disconnects_total")
    connection = server.open("POST", "/v1/completions", LONG | {"stream": stream})
    until(lambda: server.metric("kv_pages_used"))
    connection.close()
    until(lambda: not server.metric("kv_pages_used") + server.metric("waiting_sequences"))
    assert server.metric("disconnects_total") == left + 1
    assert server.metric("computed_tokens_total") - tokens < 16 * 64 * 390


def test_an_upload_that_is_abandoned_leaves_no_file(server):
    head = "POST /v1/files HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=x\r\nContent-Length: 9999"
    with server.raw(head) as connection:
        connection.sendall(form(FILE, closed=False)["body"])
        until(lambda: list((server.data / "files").glob(".*")))
    until(lambda: not list((server.data / "files").glob(".*")))


def test_a_files_name_stays_text(server):
    name = "../../é <b>.jsonl"
    file = server.call(
        "POST", "/v1/files", **form((f'"file"; filename="{name}"'.encode(), b"<html>"), PURPOSE)
    ).json
    content = server.call("GET", f"/v1/files/{file['id']}/content")
    assert (file["filename"], content.data) == (name, b"<html>")
    assert content.headers["content-type"] == "application/octet-stream"
    assert "<b>" not in str(content.headers)


def test_without_keys_web_pages_are_turned_away(own_server):
    server = own_server(keys=False).start()
    for headers, status in [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://[::1]:3000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert server.call("GET", "/v1/files", who=None, headers=headers).status == status


def test_paced_tokens_never_come_early_and_all_have_one_size(own_server):
    server = own_server().start("--pace", 20, "--pace-prompt", 4)
    asked = {"max_tokens": 10, "ignore_eos": True, "seed": 1, "n": 2}
    replies = []
    for stream in (True, False):
        start = time.monotonic()
        replies.append(server.complete(**asked, stream=stream))
        assert time.monotonic() - start >= 0.020 * (2 + 32 / 4 + 9)
    streamed, whole = replies
    assert {len(event) for event in streamed.data.split(b"\n\n")[:-2]} == {510}
    assert [event["choices"][0]["index"] for event in streamed.events] == [0, 1] * 11
    text = "".join(event["choices"][0]["text"] for event in streamed.events[::2])
    assert text == whole.json["choices"][0]["text"]


def test_overruns_are_counted(own_server):
    server = own_server().start("--pace", 1, "--pace-prompt", 10**6, "--max-running", 1)
    assert server.metric("pace_overruns_total") == 0
    assert server.complete(n=8, max_tokens=390, ignore_eos=True).status == 200  # Seven choices must wait.
    assert server.metric("pace_overruns_total") > 0


def test_schemathesis_finds_no_server_error(own_server, tiny_copy, tmp_path):
    def cure(tensors):  # The poison is meant to give a 500.
        tensors["model.embed_tokens.weight"][POISON] = 1

    edit_tensors(tiny_copy, cure)
    server = own_server(tiny_copy).start()
    done = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            *("run", f"http://127.0.0.1:{server.port}/openapi.json", "--checks", "not_a_server_error"),
            *("--header", f"Authorization: Bearer {server.keys['a']}", "--max-examples", "25", "--seed", "1"),
            *("--phases", "coverage,fuzzing", "--suppress-health-check", "all"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert server.metric("requests_total") > 0  # Some of its bodies reached the model.
    assert "while" not in server.log
