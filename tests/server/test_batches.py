"""Files and batches: bad lines, paging, cancelling and expiry."""

import gzip
import json

import openai
import pytest

from isobatch.bench.random_model import write_random_model
from isobatch.files.shard import MAX_LINE
from isobatch.server.batches.scanning import MAX_ROWS
from support.batches import chat, completion, error_of
from support.dialects import THOUGHTS, processor_for
from support.families import fields_of
from support.servers import LONG, jsonl, until
from support.tiny import POISON

SLOW = [completion(f"slow{i}", **LONG) for i in range(40)]


def test_a_bad_line_fails_alone(server):
    lines = [
        b"\xef\xbb\xbf" + json.dumps(completion("first")).encode() + b"\r",
        b'{"custom_id": "torn", "body": {',
        b"",
        completion("first", "again"),
        chat("elsewhere"),
        completion("long", "x" * 500),
        completion("best", best_of=2),
        completion("poisoned", [POISON]),
        b'{"custom_id": "latin", "x": "\xe9"}',
        b'{"custom_id": "huge", "x": "' + b"x" * MAX_LINE + b'"}',
        {"url": "/v1/completions"},
        completion("torn", model="gpt-4o"),
    ]
    batch, output, errors = server.finish(server.submit(jsonl(lines)[:-1]))
    assert (batch["status"], batch["request_counts"]) == (
        "completed",
        {"total": 11, "completed": 2, "failed": 9},
    )
    assert [record["custom_id"] for record in output] == ["first", "torn"]
    assert [(r["custom_id"], error_of(r)["code"], error_of(r)["message"].split(":")[0]) for r in errors] == [
        ("torn", "invalid_json_line", "line 2"),
        (None, "duplicate_custom_id", "line 4"),
        ("elsewhere", "url_mismatch", "line 5"),
        ("long", "context_length_exceeded", "line 6"),
        ("best", "unsupported_parameter", "line 7"),
        ("poisoned", "not_finite", "line 8"),
        ("latin", "invalid_json_line", "line 9"),
        ("huge", "line_too_long", "line 10"),
        (None, "invalid_custom_id", "line 11"),
    ]


def test_a_batchs_usage_counts_the_thoughts_of_its_rows(own_server, tmp_path):
    write_random_model(model := tmp_path / "model", fields_of("llama") | {"vocab_size": 261})
    processor_for(model, THOUGHTS["opened"][0])
    server, thinks = own_server(model).start(), {"logit_bias": {"50": 100}, "max_tokens": 20}
    batch, output, _ = server.finish(server.submit([chat(n, **thinks) for n in "ab"], "/v1/chat/completions"))
    own = [r["response"]["body"]["usage"]["completion_tokens_details"]["reasoning_tokens"] for r in output]
    assert batch["usage"]["output_tokens_details"]["reasoning_tokens"] == sum(own) > 0
    body = {"input": "Hello", "max_output_tokens": 20, "logit_bias": thinks["logit_bias"]}
    batch, *_ = server.finish(
        server.submit([{"custom_id": "c", "url": "/v1/responses", "body": body}], "/v1/responses")
    )
    assert batch["usage"]["output_tokens_details"]["reasoning_tokens"] == own[0]


def test_a_batch_whose_rows_all_fail_still_completes(server):
    batch, _, errors = server.finish(server.submit([b"nonsense", completion("r", "")]))
    assert (batch["status"], batch["output_file_id"], len(errors)) == ("completed", None, 2)


@pytest.mark.parametrize(
    ("data", "code", "said"),
    [
        (b"", "empty_file", "no requests"),
        (b"\n \n", "empty_file", "no requests"),
        (b"x\n" * (MAX_ROWS + 1), "too_many_tasks", "50,000"),
        (gzip.compress(jsonl([completion("r")])), "invalid_json_line", "gzip"),
        (jsonl([completion("r")]).decode().encode("utf-16"), "invalid_json_line", "UTF-16"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_batch_fails_whole(server, data, code, said):
    batch = server.client().batches.retrieve(server.finish(server.submit(data))[0]["id"])
    assert (batch.status, batch.errors.data[0].code) == ("failed", code)
    assert said in batch.errors.data[0].message


def test_scattered_rows_share_their_prefixes(own_server):
    server = own_server().start("--kv-tokens", 512, "--max-running", 2)
    rows = [completion(f"r{i}", "abcdefghij"[i % 10] * 160 + str(i)) for i in range(50)]
    assert server.finish(server.submit(rows))[0]["usage"]["input_tokens_details"]["cached_tokens"] >= 40 * 160


def test_paging(server):
    server.add_tenant("pager")
    client = server.client("pager")
    batches = [server.submit([b"x"], who="pager") for _ in range(5)]
    page = client.batches.list(limit=2)
    assert (len(page.data), page.has_more) == (2, True)
    assert [batch.id for batch in page] == [batch.id for batch in reversed(batches)]
    assert not client.batches.list(limit=5).has_more
    inputs = [batch.input_file_id for batch in batches]
    assert [file.id for file in client.files.list(limit=2, order="asc", purpose="batch")] == inputs
    for batch in batches:
        server.finish(batch, "pager")
    assert len([client.files.delete(file.id) for file in client.files.list(limit=3)]) == 10
    assert server.call("GET", "/v1/files", who="pager").json == {
        "object": "list",
        "data": [],
        "first_id": None,
        "last_id": None,
        "has_more": False,
    }


def test_cancelling_keeps_what_finished_and_frees_the_rest(server):
    client = server.client()
    batch = server.submit([completion(f"r{i}", n=64, max_tokens=50, ignore_eos=True) for i in range(500)])
    until(lambda: server.batch(batch)["request_counts"]["completed"])
    assert client.batches.cancel(batch.id).status == "cancelling"
    ended, output, errors = server.finish(batch)
    assert (ended["status"], len(output) + len(errors), bool(output)) == ("cancelled", 500, True)
    assert {error_of(record)["code"] for record in errors} == {"batch_cancelled"}
    assert client.batches.cancel(batch.id).cancelled_at == ended["cancelled_at"]
    until(lambda: not server.metric("kv_pages_used") + server.metric("waiting_sequences"))
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(server.finish(server.submit([completion("r")]))[0]["id"])


def test_a_batch_outlives_its_input(server):
    batch = server.submit([completion(f"r{i}", f"{i}", max_tokens=50) for i in range(1500)])
    server.client().files.delete(batch.input_file_id)
    assert server.call("GET", f"/v1/files/{batch.input_file_id}").status == 404
    assert len(server.finish(batch)[1]) == 1500
    until(lambda: not (server.data / "files" / batch.input_file_id).exists())


def test_an_expired_batch_gives_every_row_an_outcome(own_server):
    server = own_server().start("--batch-hours", 0.0003)
    batch, output, errors = server.finish(server.submit(SLOW))
    assert (batch["status"], batch["expires_at"] - batch["created_at"]) == ("expired", 2)
    assert {(record["response"], record["error"]["code"]) for record in errors} == {(None, "batch_expired")}
    assert len({record["custom_id"] for record in output + errors}) == len(SLOW)


def test_files_are_kept_for_the_time_that_was_asked(server):
    client, hour = server.client(), {"anchor": "created_at", "seconds": 3600}
    uploaded = client.files.create(file=b"x", purpose="batch", expires_after=hour)
    batch = server.finish(server.submit([completion("r")], output_expires_after=hour))[0]
    usual, output = (client.files.retrieve(batch[name]) for name in ("input_file_id", "output_file_id"))
    assert [file.expires_at - file.created_at for file in (uploaded, output, usual)] == [
        3600,
        3600,
        30 * 86400,
    ]


def test_a_file_of_the_wrong_shape_or_for_the_wrong_model(server):
    rows = [completion(name, "Hello") for name in "ab"]
    ended = server.finish(server.submit(json.dumps(rows, indent=2).encode()))[0]
    assert (ended["status"], "JSON array" in ended["errors"]["data"][0]["message"]) == ("failed", True)
    joined = b"".join(b"\xef\xbb\xbf" + jsonl([row]) for row in rows)
    assert [len(records) for records in server.finish(server.submit(joined))[1:]] == [2, 0]
    with pytest.raises(openai.BadRequestError, match="not an embedding model"):
        server.submit(rows, "/v1/embeddings")
