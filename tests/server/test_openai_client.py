"""The stock client against a real process, and the same bits by every way in."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

import isobatch
from isobatch.bench.random_model import write_random_model
from support.batches import choices_by_id, completion, varied_rows
from support.families import fields_of
from support.servers import LONG, until
from support.tiny import write_encoder

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "parameters": {
                "properties": {"x": {"const": 1}},
                "required": ["x"],
                "additionalProperties": False,
            },
            "strict": True,
        },
    }
]


def test_models(server):
    client = server.client()
    assert [model.id for model in client.models.list()] == [server.model, "other/name"]
    assert client.models.retrieve("other/name").id == "other/name"
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_chat_whole_and_streamed(server, llm):
    asked = {"model": "other/name", "messages": HELLO, "max_tokens": 30, "seed": 3}
    whole = server.client().chat.completions.create(**asked)
    assert whole.choices[0].message.content == llm.chat(HELLO, max_tokens=30, seed=3)[0].text
    *chunks, last = server.client().chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_schema(server):
    format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA, "strict": True}}
    answer = server.client().chat.completions.create(
        model=server.model, messages=HELLO, response_format=format
    )
    jsonschema.validate(json.loads(answer.choices[0].message.content), SCHEMA)


def test_tools_whole_and_streamed_and_their_results(server):
    asked = {"model": server.model, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    chat = server.client().chat.completions
    choice = chat.create(messages=HELLO, **asked).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, call.function.arguments) == (
        "tool_calls",
        "f",
        '{"x": 1}',
    )
    with chat.stream(messages=HELLO, **asked) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.tool_calls[0].function.arguments, streamed.content or None) == ('{"x": 1}', None)
    for message in (choice.message, streamed):  # Clients send back what they were given.
        result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
        assert chat.create(model=server.model, messages=[*HELLO, message, result], max_tokens=2).choices


def test_embeddings_directly_and_in_a_batch(own_server, tmp_path):
    model = write_encoder(tmp_path / "encoder")
    server, texts = own_server(model, keys=False).start(), ["one text", "and another"]
    expected = [result.embedding for result in isobatch.LLM(model).embed(texts)]
    assert [
        each.embedding
        for each in server.client(strict=False).embeddings.create(model=server.model, input=texts).data
    ] == expected
    rows = [{"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}} for text in texts]
    _, output, _ = server.finish(server.submit(rows, "/v1/embeddings"))
    assert [record["response"]["body"]["data"][0]["embedding"] for record in output] == expected
    assert server.complete().error["code"] == "unsupported_model"
    assert server.call("GET", "/v1/statistics").error["code"] == "no_experts"


def test_a_whole_batch(server):
    client = server.client()
    batch = server.submit([completion(f"r{i}", f"Row {i}") for i in range(30)], metadata={"note": "<b>é"})
    assert (batch.status, batch.metadata) == ("validating", {"note": "<b>é"})
    batch = until(lambda: (now := client.batches.retrieve(batch.id)).status == "completed" and now)
    records = [json.loads(line) for line in client.files.content(batch.output_file_id).text.split("\n")[:-1]]
    assert [record["custom_id"] for record in records] == [f"r{i}" for i in range(30)]
    assert (batch.request_counts.completed, batch.request_counts.total, batch.error_file_id) == (30, 30, None)
    assert batch.usage.total_tokens == sum(r["response"]["body"]["usage"]["total_tokens"] for r in records)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert client.files.delete(batch.output_file_id).deleted


def test_a_row_has_the_same_bits_by_file_by_http_and_in_a_batch(server, job):
    rows = varied_rows(60)
    for row in rows[:40]:  # The rest take their seeds from their ids, which only a batch has.
        row["body"].setdefault("seed", 7)
    job.run(rows, precision="bf16")
    expected = choices_by_id(job.output)
    neighbour = server.open("POST", "/v1/completions", LONG, "b")
    batches = [server.submit([r for r in rows if r["url"] == url], url) for url in {r["url"] for r in rows}]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda row: server.call("POST", row["url"], row["body"]), rows[:40])
        assert [reply.json["choices"] for reply in replies] == [
            expected[row["custom_id"]] for row in rows[:40]
        ]
    neighbour.close()
    records = [record for batch in batches for record in server.finish(batch)[1]]
    assert {record["custom_id"]: record["response"]["body"]["choices"] for record in records} == expected

    job.run(overwrite=True, precision="f32")  # The control.
    assert choices_by_id(job.output)["row-1"] != expected["row-1"]


def test_a_request_without_a_seed_gets_a_new_one_and_is_told_it(server):
    first, second = (server.complete(max_tokens=40, ignore_eos=True) for _ in range(2))
    assert first.json["choices"] != second.json["choices"]
    again = server.complete(max_tokens=40, ignore_eos=True, seed=int(first.headers["x-isobatch-seed"]))
    assert again.json["choices"] == first.json["choices"]


def test_a_hybrid_model_keeps_its_snapshots_within_a_tenant(own_server, tmp_path):
    write_random_model(model := tmp_path / "hybrid", fields_of("isobatch_stack"))
    server, turn = own_server(model).start(), "A first turn, which is long enough."

    def ask(who, prompt):
        done = server.client(who).completions.create(
            model=server.model, prompt=prompt, max_tokens=1, temperature=0, logprobs=1
        )
        return done.usage.prompt_tokens_details.cached_tokens, done.choices[0].logprobs.token_logprobs

    ask("a", turn)
    (cached, scores), stranger = (ask(who, f"{turn} A second.") for who in "ab")
    assert (cached, stranger) == (len(turn), (0, scores))
