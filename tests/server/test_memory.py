"""A tenant's memory: bodies, what they parse into, and answers as they grow."""

import json
import re
import sys
import tracemalloc
from pathlib import Path

import msgspec
import pytest

import isobatch
from isobatch.errors import LimitError, RequestError
from isobatch.protocol.bodies import parse_body
from isobatch.protocol.origin import Origin
from isobatch.server.request_state import RequestState
from isobatch.server.tenants.memory import (
    HELD_BYTES,
    LONGEST_TEXT,
    MOST_VALUES,
    Allowance,
    Claim,
    parsed_bytes,
)
from support.batches import chat, choices_by_id, error_of
from support.servers import until
from support.tiny import write_encoder

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# A server whose tenants have 4 MiB, and reserve memory for answers of 8 tokens.
SMALL = """
from isobatch.cli import main
from isobatch.server.tenants import memory
memory.HELD_BYTES = 4 << 20
memory.Allowance.__init__.__defaults__ = (4 << 20,)
from isobatch.server.batches import dispatcher
from isobatch.server import request_state
dispatcher.OPEN_BYTES, request_state.USUAL_TOKENS = 1 << 20, 8
main()
"""
# No end of text can be drawn, so it runs to the end of the context.
ENDLESS = {"max_tokens": None, "logprobs": True, "top_logprobs": 20, "logit_bias": {"5": 100}}


def peak_of(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def traced(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_millions_of_values_are_refused_before_they_are_parsed(own_server):
    row = json.dumps(chat("many", chat_template_kwargs={"x": "HERE"})).replace(
        '"HERE"', f"[{'[],' * 5_000_000}[]]"
    )
    body = row[row.index('{"messages') : -1].encode()
    server = own_server().start()
    before = peak_of(server)
    error = server.call("POST", CHAT, body).error
    assert (error["code"], f"{MOST_VALUES:,} values" in error["message"]) == ("request_too_large", True)
    _, output, (failed,) = server.finish(server.submit([row.encode(), chat("fine")], CHAT))
    assert (len(output), failed["custom_id"], error_of(failed)["code"]) == (1, "many", "request_too_large")
    assert peak_of(server) - before < 100 << 20
    assert traced(lambda: msgspec.json.decode(body)) > HELD_BYTES  # The control.


@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        ({"prompt": '[{,"\\' * MOST_VALUES}, True),
        ({"prompt": [list(range(500))] * 2000}, True),
        ({"prompt": [list(range(1000))] * 100}, True),
        ({"body": {"input": [list(range(500))] * 2000}}, True),
        ({"prompt": [[]] * 2 * MOST_VALUES}, False),
        ({"prompt": ["a"] * 3 * MOST_VALUES}, False),
        ({"chat_template_kwargs": {"prompt": [0.5] * 2 * MOST_VALUES}}, False),
        ({"prompt": "," * 9 * MOST_VALUES + "\\", "stop_token_ids": [0] * 2 * MOST_VALUES}, False),
    ],
    ids=range(8),
)
def test_text_and_token_ids_are_not_values(body, allowed):
    data = json.dumps(body).encode()
    if allowed:
        assert traced(lambda: msgspec.json.decode(data)) < parsed_bytes(data) < 24 * len(data)
    else:
        with pytest.raises(RequestError, match="values"):
            parsed_bytes(data)


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        (CHAT, {"n": 8, "max_tokens": 100, "logprobs": True, "top_logprobs": 20}),
        (CHAT, {"n": 128, "max_tokens": 1, "stop": [f"{i}" * 500 for i in range(16)]}),
        (CHAT, {"max_tokens": 1, "chat_template_kwargs": {"x": [{f"k{i}": []} for i in range(5000)]}}),
        (COMPLETIONS, {"prompt": "a", "n": 32, "max_tokens": 300}),
        (COMPLETIONS, {"prompt": "a" * 300, "n": 8, "max_tokens": 50, "logprobs": 20, "echo": True}),
        ("/v1/embeddings", {"input": [f"text {i}" for i in range(2000)]}),
    ],
    ids=range(6),
)
def test_a_request_claims_what_it_really_takes(llm, tmp_path, url, fields):
    embeds = "input" in fields
    service = (isobatch.LLM(write_encoder(tmp_path / "encoder")) if embeds else llm)._service
    fields |= {} if embeds else {"ignore_eos": True}
    data = json.dumps((chat("")["body"] if url == CHAT else {}) | fields).encode()
    claims = []

    def answer():
        claims.append(claim := Claim(Allowance()))
        claim.grow(parsed_bytes(data))
        ticket = RequestState(service, parse_body(url, json.loads(data)), "name", Origin(None, 0), claim)
        service.start(ticket.key, "name", ticket.call)
        while not (ended := list(service.step())):
            ticket.claim_growth()
        ticket.claim_growth()
        msgspec.json.encode(ended[0][1]())

    answer()  # The engine's own arrays and its cache are nobody's.
    assert claims[0].held / 5 < traced(answer) < claims[0].held


def test_an_answer_without_max_tokens_is_held_to_the_limit_too(server):
    for limit in (300, None):
        body = chat("", n=128, logprobs=True, top_logprobs=20)["body"] | {"max_tokens": limit}
        assert server.call("POST", CHAT, body).error["code"] == "request_too_large"
    assert server.call("POST", CHAT, body | {"max_tokens": 2}).status == 200


def test_answers_that_outgrow_the_limit(own_server, job):
    server = own_server().start(command=[sys.executable, "-c", SMALL])
    error = server.call("POST", CHAT, chat("", n=2, **ENDLESS)["body"]).error
    assert (error["code"], "4 MiB" in error["message"]) == ("request_too_large", True)
    until(lambda: server.metric("kv_pages_used") == 0)
    # Each fits alone, and no two do. Rows wait for each other, and none fails for its neighbours.
    rows = [chat(f"r{i}", f"{i}", **ENDLESS | {"max_tokens": 250}) for i in range(5)]
    assert server.call("POST", CHAT, rows[0]["body"]).status == 200
    before = server.metric("computed_tokens_total")
    _, output, errors = server.finish(server.submit(rows, CHAT))
    job.run(rows)
    assert {r["custom_id"]: r["response"]["body"]["choices"] for r in output} == choices_by_id(job.output)
    assert not errors and server.metric("computed_tokens_total") - before > 5 * 300


def test_a_response_that_is_not_read_stays_counted(server):
    server.add_tenant("deaf", queue=1)
    body = {"prompt": "a" * 300, "n": 128, "max_tokens": 1, "logprobs": 20, "echo": True}
    response = server.open("POST", COMPLETIONS, body, "deaf").getresponse()
    assert server.complete("deaf").error["code"] == "queue_full"
    assert len(json.load(response)["choices"]) == 128
    until(lambda: server.complete("deaf").status == 200)


def test_a_text_and_a_form_have_limits_of_their_own(own_server, tmp_path):
    server = own_server(write_encoder(tmp_path / "encoder")).start()
    for spaces, status in ((1000, 200), (2 * LONGEST_TEXT, 400)):
        body = {"input": " " * spaces + "a", "truncate_prompt_tokens": -1}
        assert server.call("POST", "/v1/embeddings", body).status == status
    form = b"--x\r\nContent-Disposition: form-data; name=purpose\r\n\r\n" + b"a" * 200_000
    assert (
        server.call(
            "POST", "/v1/files", form, "a", {"Content-Type": "multipart/form-data; boundary=x"}
        ).status
        == 413
    )


def test_open_requests_share_one_allowance():
    first, second = Claim(allowance := Allowance()), Claim(allowance)
    first.grow(HELD_BYTES)
    with pytest.raises(LimitError):
        second.grow(1)
    first.release()
    first.grow(1)  # The engine may not yet know that its client has left.
    second.grow(1)
    assert allowance.held == 1


def test_one_failure_makes_room_for_the_requests_that_are_running():
    allowance = Allowance(1000)
    claims = [Claim(allowance) for _ in range(10)]
    for claim in claims:
        claim.grow(100)
    with pytest.raises(LimitError):
        claims[0].grow(1, running=True)
    claims[0].fail()
    for claim in claims[1:]:
        claim.grow(10, running=True)
    with pytest.raises(LimitError):
        Claim(allowance).grow(1)


def test_a_grammar_is_claimed_and_its_copies_are_let_go(llm):
    def ticket(items):
        schema = {"type": "array", "minItems": items, "items": {"const": 1}}
        fields = {"prompt": "a", "n": 128, "max_tokens": 2, "structured_outputs": {"json": schema}}
        return RequestState(
            llm._service, parse_body(COMPLETIONS, fields), "name", Origin(None, 0), Claim(Allowance())
        )

    with pytest.raises(RequestError, match="of memory"):
        ticket(20_000)
    llm._service.start((small := ticket(2)).key, "name", small.call)
    list(llm._service.step())
    assert any("_matcher" in vars(part.request.constraint) for part in small.parts)
    while llm._service.busy:
        list(llm._service.step())
    assert not any("_matcher" in vars(part.request.constraint) for part in small.parts)
