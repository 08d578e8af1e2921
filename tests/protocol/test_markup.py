"""The tokens with which a template marks a chat up: users' text never becomes one, and a stop string can."""

import pytest

import isobatch
from isobatch.protocol.bodies import CHAT_URL, parse_body
from isobatch.protocol.conventions import OF_FORMAT_1
from isobatch.protocol.prompts import prompts_of
from isobatch.protocol.text import TextBuilder
from support.tiny import ROLE, TEMPLATE, add_tokens

MARKUP = ["<｜Assistant｜>", "<think>", "</think>", "<tool_response>", "</tool_response>", "[INST]"]
ORDINARY = ["<b>", "\n\n"]


def test_added_tokens_that_are_not_special_stay_text_if_they_are_markup(tiny_copy):
    ids = add_tokens(tiny_copy, MARKUP + ORDINARY, "{# <tool_response> [INST] \n\n #}" + TEMPLATE + "[INST]")
    processor, text = isobatch.LLM(tiny_copy)._service.processor, "a".join(MARKUP + ORDINARY)

    def added(processor, role):
        (prompt,) = prompts_of(
            parse_body(CHAT_URL, {"messages": [{"role": role, "content": text}]}), processor
        )
        assert text in processor.tokenizer.decode(prompt.tokens)
        return [(MARKUP + ORDINARY)[ids.index(token)] for token in prompt.tokens if token in ids]

    assert added(processor, "user") == added(processor, "system") == [*ORDINARY, "[INST]"]
    assert added(processor, "assistant") == ["<think>", "</think>", *ORDINARY, "[INST]"]
    assert added(processor.under(OF_FORMAT_1), "user") == [*MARKUP, *ORDINARY, "[INST]"]


def test_a_stop_string_that_spells_a_control_token_stops(llm):
    def finish(stop):
        (result,) = llm.generate("a", stop=stop, logit_bias={ROLE: 100}, max_tokens=3)
        return result.body["choices"][0]["finish_reason"], result.body["usage"]["completion_tokens"]

    assert finish("<|role|>") == ("stop", 1) and finish("<|role|><|role|>") == ("stop", 2)
    assert finish("role") == ("length", 3)


@pytest.mark.parametrize(("written", "text"), [("Hi\n<|role|>user", "Hi"), ("Hi\nuser", None)])
def test_a_stop_string_may_span_text_and_control_tokens(llm, written, text):
    tokenizer, stops = llm._service.processor.tokenizer, ["\n<|role|>user"]
    builder = TextBuilder(tokenizer, stops, control_stops=stops)
    for token in tokenizer.encode_chat(written, 99):
        builder.add(token)
        assert "Hi".startswith(builder.settled(0, len(builder.text)))
    assert (builder.text if builder.stopped else None) == text
