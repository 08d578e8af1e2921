"""The request bodies of OpenAI's API. A field is either honoured or refused by name."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from isobatch.errors import RequestError, excerpt

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Token = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

# Fields for things that are not built, each with the values that ask for nothing.
NEUTRAL: dict[str, list[object]] = {
    "stream": [False],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "service_tier": ["auto", "default"],
    "suffix": [""],
}


class Body(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    model: str | None = None
    max_tokens: Token | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Share = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    min_p: Share = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    stop_token_ids: list[Token] = []
    ignore_eos: bool = False
    # Labels for the caller's own use. They have no effect on the answer at OpenAI either.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] = {}


class TextPart(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # Clients copy these, empty, from an earlier answer.
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    annotations: Annotated[list[Any], Meta(max_length=0)] | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Token | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | Token | list[Token]], Meta(min_length=1)]
    max_tokens: Token = 16
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    echo: bool = False
    best_of: int | None = None


BODIES: dict[str, type[ChatBody | CompletionBody]] = {CHAT_URL: ChatBody, COMPLETIONS_URL: CompletionBody}


def parse_body(url: object, fields: object) -> ChatBody | CompletionBody:
    if not isinstance(url, str) or url not in BODIES:
        raise RequestError(f"url is {excerpt(url)}, but must be {' or '.join(BODIES)}.", "url", "invalid_url")
    if not isinstance(fields, dict):
        raise RequestError("body must be a JSON object.", "body")
    given = {name: _whole(value) for name, value in fields.items() if value is not None}
    for name in [name for name in given if name in NEUTRAL]:
        if (value := given.pop(name)) not in NEUTRAL[name]:
            raise RequestError(
                f"{name} is not supported (got {excerpt(value)}).", name, "unsupported_parameter"
            )
    try:
        body = msgspec.convert(given, BODIES[url], str_keys=True)
    except msgspec.ValidationError as error:
        raise _explain(str(error), url) from error
    if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if isinstance(body, CompletionBody) and body.best_of not in (None, body.n):
        raise RequestError("best_of is not supported unless it equals n.", "best_of", "unsupported_parameter")
    return body


def _whole(value: object) -> object:
    """pandas writes 4 as 4.0 in a column that has gaps. Above 2^53 the number may have lost digits."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _explain(message: str, url: str) -> RequestError:
    """Turns msgspec's "problem - at `$.path`" into an error that names the parameter."""
    problem, _, place = message.partition(" - at ")
    path = "".join(re.findall(r"`\$\.?([^`]*)`", place)).removesuffix("[...]")
    field = re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL)
    if not field:
        problem = "Its keys must be token ids" if path == "logit_bias" and "`key`" in place else problem
        return RequestError(f"{path} is invalid. {problem[:200]}.", path or None)
    path = f"{path}.{field[2][:80]}".lstrip(".")
    if field[1] == "missing required":
        return RequestError(f"{path} is required.", path, "missing_required_parameter")
    return RequestError(f"{path} is not supported for {url}.", path, "unsupported_parameter")
