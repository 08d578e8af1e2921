"""From the fields that constrain an answer to a grammar in llguidance's dialect of Lark."""

import json
from typing import Any, NamedTuple

import msgspec

from isobatch.errors import RequestError
from isobatch.protocol.bodies import ChatBody, TextBody
from isobatch.protocol.tools import CallFormat, callable_tools

MAX_GRAMMAR_BYTES = 256 << 10
# One space after each comma and colon and none elsewhere, so that no allowance can be spent on white space.
# These replace any options in the schema itself, some of which would let keywords go unenforced.
JSON_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Grammar(NamedTuple):
    lark: str
    param: str
    """The field to blame if it does not compile."""
    is_json: bool = False


def grammar_of(body: TextBody, calls: CallFormat) -> Grammar | None:
    answer = _answer(body)
    if isinstance(body, ChatBody) and callable_tools(body):
        grammar = Grammar(_with_calls(body, answer, calls), "tools", bool(answer and answer.is_json))
    elif answer:
        grammar = answer._replace(lark=f"start: {answer.lark}")
    else:
        return None
    if len(grammar.lark) > MAX_GRAMMAR_BYTES:
        raise RequestError(
            f"{grammar.param} is larger than the limit of {MAX_GRAMMAR_BYTES >> 10} KiB.", grammar.param
        )
    return grammar


def _answer(body: TextBody) -> Grammar | None:
    """The right-hand side of a rule."""
    if wanted := body.structured_outputs:
        if wanted.regex is not None:
            from llguidance import regex_to_lark

            return Grammar(f"/{regex_to_lark(wanted.regex, 'dw') or '()'}/", "structured_outputs.regex")
        if wanted.choice is not None:
            return Grammar(" | ".join(map(_literal, wanted.choice)), "structured_outputs.choice")
        return Grammar(_json(wanted.json, "structured_outputs.json"), "structured_outputs.json", True)
    if body.response_format.type == "text":
        return None
    named = body.response_format.json_schema
    schema = {"type": "object"} if named is None or named.schema is None else named.schema
    return Grammar(_json(schema, "response_format"), "response_format", True)


def _with_calls(body: ChatBody, answer: Grammar | None, calls: CallFormat) -> str:
    tools = callable_tools(body)
    several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    opening = "" if calls.opening is None else f"<[{calls.opening}]>"
    if calls.closing is not None:
        one = f'{opening} "\\n" call "\\n" <[{calls.closing}]>'
        made = one + f' ("\\n" {one})*' * several
    elif opening:
        made = f'{opening} "[" call' + ' (", " call)*' * several + ' "]"'
    else:
        made = "call" + ' ("\\n" call)*' * several
    if body.tool_choice != "auto":
        start = "calls"
    elif answer:
        if not opening:
            raise RequestError(
                "This model has no token that tells a call from an answer, so tool_choice auto cannot be "
                f"combined with {answer.param}.",
                "tool_choice",
                "unsupported_parameter",
            )
        start = "answer | calls"
    else:
        start = "/(?s:.*)/ calls?" if opening else "/([^{](?s:.*))?/ | calls"
    rules = [f"start: {start}", f"calls: {made}", f"call: {' | '.join(f'c{i}' for i in range(len(tools)))}"]
    for i, tool in enumerate(tools):
        head = _literal(f'{{"name": "{tool.name}", "{calls.arguments_key}": ')
        schema = {"type": "object"} | tool.parameters if tool.parameters else NO_ARGUMENTS
        rules += [f'c{i}: {head} a{i} "}}"', f"a{i}: {_json(schema, 'tools')}"]
    return "\n".join(rules + ([f"answer: {answer.lark}"] if answer else []))


def _json(schema: dict[str, Any] | str | None, param: str) -> str:
    try:
        fields = msgspec.json.decode(schema, type=dict[str, Any]) if isinstance(schema, str) else schema or {}
        return f"%json {json.dumps(fields | JSON_OPTIONS, ensure_ascii=False)}"
    except (msgspec.MsgspecError, RecursionError) as error:
        raise RequestError(f"{param} is not a JSON object: {error}.", param) from error


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
