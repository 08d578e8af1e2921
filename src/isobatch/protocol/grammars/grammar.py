"""From the fields that constrain an answer to a grammar in llguidance's dialect of Lark."""

import json
from typing import Any, NamedTuple

import msgspec

from isobatch.errors import RequestError
from isobatch.protocol.bodies import ChatBody, TextBody
from isobatch.protocol.dialects.tools import SPELT_OPENING, CallFormat, callable_tools
from isobatch.protocol.grammars.schemas import NESTING

MAX_GRAMMAR_BYTES = 256 << 10
# llguidance holds a schema's numbers as f64.
LARGEST_EXACT = 2**53
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Schema(NamedTuple):
    rule: str
    text: str
    blame: str
    """What to call it in an error."""


class Grammar(NamedTuple):
    lark: str
    """Without the rules for its schemas, which take longer to write and are therefore cached."""
    param: str
    """The field to blame if it does not compile."""
    is_json: bool = False
    schemas: tuple[Schema, ...] = ()
    adapts: bool = True


def grammar_of(body: TextBody, calls: CallFormat, adapts: bool = True) -> Grammar | None:
    answer = _answer(body)
    if isinstance(body, ChatBody) and callable_tools(body):
        lark, schemas = _with_calls(body, answer, calls, adapts)
        grammar = Grammar(lark, "tools", bool(answer and answer.is_json), schemas)
    elif answer:
        grammar = answer._replace(lark=f"start: {answer.lark}")
    else:
        return None
    if len(grammar.lark) + sum(len(schema.text) for schema in grammar.schemas) > MAX_GRAMMAR_BYTES:
        raise RequestError(
            f"{grammar.param} is larger than the limit of {MAX_GRAMMAR_BYTES >> 10} KiB.", grammar.param
        )
    return grammar._replace(adapts=adapts)


def _answer(body: TextBody) -> Grammar | None:
    """The right-hand side of a rule."""
    if wanted := body.structured_outputs:
        if wanted.regex is not None:
            from llguidance import regex_to_lark

            if (len(wanted.regex) - len(wanted.regex.rstrip("\\"))) % 2:
                raise RequestError(
                    "structured_outputs.regex ends in a backslash.", "structured_outputs.regex"
                )
            return Grammar(f"/{regex_to_lark(wanted.regex, 'dw') or '()'}/", "structured_outputs.regex")
        if wanted.choice is not None:
            return Grammar(" | ".join(map(literal, wanted.choice)), "structured_outputs.choice")
        return _json_answer(wanted.json, "structured_outputs.json")
    if body.response_format.type == "text":
        return None
    named = body.response_format.json_schema
    schema = {"type": "object"} if named is None or named.schema is None else named.schema
    return _json_answer(schema, "response_format")


def _json_answer(schema: dict[str, Any] | str | None, param: str) -> Grammar:
    return Grammar("value", param, True, (Schema("value", _json(schema, param), param),))


def _with_calls(
    body: ChatBody, answer: Grammar | None, calls: CallFormat, adapts: bool
) -> tuple[str, tuple[Schema, ...]]:
    tools, schemas = callable_tools(body), list(answer.schemas if answer else ())
    several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    opening = "" if calls.opening is None else f"<[{calls.opening}]>"
    spelt = ""
    if calls.closing is not None:
        one = f'{opening} "\\n" call "\\n" <[{calls.closing}]>'
        made = one + f' ("\\n" {one})*' * several
    elif opening:
        listed = '"[" call' + ' (", " call)*' * several + ' "]"'
        made, spelt = f"{opening} {listed}", f' | "{SPELT_OPENING}" {listed}'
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
        start = "TEXT? calls?" if opening else "TEXT? | calls"
    rules = [
        f"start: {start}{spelt}",
        f"calls: {made}",
        f"call: {' | '.join(f'c{i}' for i in range(len(tools)))}",
    ]
    # Text cannot start as a call does. Where a token opens calls, they may also follow text.
    barred = "\\{" if not opening else SPELT_OPENING if calls.closing is None else None
    rules.append("TEXT: /(?s:.+)/" + (f" & ~/{barred}(?s:.*)/" if barred else ""))
    for i, tool in enumerate(tools):
        head = literal(f'{{"name": "{tool.name}", "{calls.arguments_key}": ')
        schema = {"type": "object"} | tool.parameters if tool.parameters else NO_ARGUMENTS
        if schema["type"] != "object":
            raise RequestError(f"The parameters of {tool.name} in tools must have the type object.", "tools")
        if (
            adapts
            and schema.get("additionalProperties") != {}
            and not any(schema.get(name) for name in ("required", "minProperties", *NESTING))
        ):
            schema = NO_ARGUMENTS
        rules.append(f'c{i}: {head} a{i} "}}"')
        schemas.append(Schema(f"a{i}", _json(schema, "tools"), f"The function {tool.name} in tools"))
    return "\n".join(rules + ([f"answer: {answer.lark}"] if answer else [])), tuple(schemas)


def _json(schema: dict[str, Any] | str | None, param: str) -> str:
    try:
        fields = msgspec.json.decode(schema, type=dict[str, Any]) if isinstance(schema, str) else schema or {}
        return json.dumps(_exact(fields, param), ensure_ascii=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise RequestError(f"{param} is not a JSON object: {error}.", param) from error


def _exact(schema: Any, param: str, keyword: str | None = None) -> Any:
    """Draws in bounds that are too far out to be exact, and refuses any other number that large."""
    if isinstance(schema, list):
        return [_exact(each, param, keyword) for each in schema]
    if isinstance(schema, dict):
        inside = keyword in ("const", "enum")
        names = keyword in ("properties", "patternProperties", "$defs", "definitions")
        return {k: _exact(v, param, keyword if inside else None if names else k) for k, v in schema.items()}
    if not isinstance(schema, int | float) or abs(schema) <= LARGEST_EXACT:
        return schema
    bound = (keyword or "").lower().removeprefix("exclusive")
    if bound == ("maximum" if schema > 0 else "minimum"):
        return LARGEST_EXACT if schema > 0 else -LARGEST_EXACT
    if bound in ("minimum", "maximum", "const", "enum", "multipleof"):
        raise RequestError(
            f"{param} cannot be enforced: {keyword} has a number beyond 2^53.", param, "invalid_schema"
        )
    return schema


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
