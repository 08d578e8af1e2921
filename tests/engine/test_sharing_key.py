"""A field that is added to the key keeps requests apart everywhere, with no other change."""

from dataclasses import dataclass

import pytest

from isobatch.engine.request import Request
from isobatch.protocol.bodies import COMPLETIONS_URL, parse_body
from isobatch.protocol.origin import Origin
from isobatch.step import SharingKey
from support.engines import engine_of
from support.families import model_of

PROMPT = [(7 * i) % 200 for i in range(50)]


@dataclass(frozen=True)
class WithAdapter(SharingKey):
    adapter: str = ""


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "mamba2"])
@pytest.mark.parametrize("together", [False, True])
def test_state_is_shared_only_under_an_equal_key(family, together):
    def cached(adapter):
        engine = engine_of(model_of(family, "bf16"))
        first = Request(0, PROMPT, 1, key=WithAdapter(adapter="a"))
        second = Request(1, PROMPT if together else [*PROMPT, 1, 2], 1, key=WithAdapter(adapter=adapter))
        for requests in [[first, second]] if together else [[first], [second]]:
            list(engine.run(requests))
        return engine.counters.cached_tokens

    assert cached("b") == 0 and cached("a") >= len(PROMPT) - 1


def test_equal_calls_run_once_only_under_an_equal_key(llm):
    def request_id(adapter):
        origin = Origin(None, 0, WithAdapter(adapter=adapter))
        return llm._service.prepare(parse_body(COMPLETIONS_URL, {"prompt": "a"}), origin).parts[0].request.id

    assert request_id("a") == request_id("a") != request_id("b")
