"""Requests that only a trained model gets wrong."""

import json

import pytest

import isobatch
from support.batches import choices_by_id
from support.tables import read_table

pytestmark = pytest.mark.real
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_orders_fill_their_optional_fields(cases, tmp_path):
    question = {
        "prompt": "Extract the order details as JSON.\n{message}",
        "schema": cases / "orders.schema.json",
    }
    isobatch.run(cases / "orders.jsonl", output := tmp_path / "out.jsonl", model=GRANITE, **question)
    rows = [row | json.loads(row["output"]) for row in read_table(output)]
    assert sum((row.get("city"), row.get("buyer")) == (row["g_city"], row["g_name"]) for row in rows) >= 11


def test_stops_and_tools(smol, cases, tmp_path):
    llm = isobatch.LLM(smol)
    llm.run(cases / "stop-control-token.jsonl", output := tmp_path / "stops.jsonl")
    (by_text,), (by_id,) = choices_by_id(output).values()
    assert (by_text["text"], by_text["finish_reason"]) == (by_id["text"], "stop")
    llm.run(cases / "tool-without-arguments.jsonl", output := tmp_path / "tools.jsonl")
    calls = [choice["message"]["tool_calls"] for (choice,) in choices_by_id(output).values()]
    assert [call["function"]["arguments"] for (call,) in calls] == ["{}", "{}"]
