"""Function tools: how a model writes a call, and reading its calls back."""

import json
import re
from typing import Any, NamedTuple

from isobatch.protocol.bodies import ChatBody, Function
from isobatch.protocol.tokenizer import Tokenizer

# The tokens around each call, or the one before a list of calls.
MARKERS = [("<tool_call>", "</tool_call>"), ("<|tool_call|>", ""), ("[TOOL_CALLS]", "")]
# Granite 3.1 writes this as plain text, where its template asks for the token.
SPELT_OPENING = "<tool_call>"
_HEAD = re.compile(r'\{"name": "([\w-]+)", "\w+": ')


class CallFormat(NamedTuple):
    """Without an opening token, an answer that starts with a brace is a call."""

    opening: int | None = None
    closing: int | None = None
    arguments_key: str = "arguments"
    spelling: tuple[str, str] = ("", "")

    def starts_calls(self, text: str) -> bool:
        """Whether an answer that has no opening token is calls all the same."""
        return self.closing is None and text.startswith(self._start)

    def may_start_calls(self, text: str) -> bool:
        """The same of an answer that is still growing."""
        return self.closing is None and self._start.startswith(text[: len(self._start)])

    @property
    def _start(self) -> str:
        return "{" if self.opening is None else f'{SPELT_OPENING}[{{"name"'

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Earlier calls as the model would have written them, for a template that does not know how."""
        each = [
            json.dumps({"name": call["name"], self.arguments_key: call["arguments"]}, ensure_ascii=False)
            for call in calls
        ]
        opening, closing = self.spelling
        if closing:
            return "\n".join(f"{opening}\n{call}\n{closing}" for call in each)
        return f"{opening}[{', '.join(each)}]" if opening else "\n".join(each)


def call_format(template: str, tokenizer: Tokenizer) -> CallFormat:
    for opening, closing in MARKERS:
        if opening in template and (token := tokenizer.token_id(opening)) is not None:
            return CallFormat(token, tokenizer.token_id(closing), spelling=(opening, closing))
    return CallFormat(arguments_key="parameters" if '"parameters": ' in template else "arguments")


def callable_tools(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, str):
        return [] if body.tool_choice == "none" else functions
    return [function for function in functions if function.name == body.tool_choice.function.name]


def describe(tools: list[dict[str, Any]], calls: CallFormat) -> str:
    """For a template that passes over tools."""
    example = calls.write([{"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}])
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"You can call these functions:\n{listing}\nTo call one, answer only with: {example}"


def read_calls(text: str) -> list[tuple[str, str]]:
    """The name and the arguments' JSON of each call, in text that the grammar has already shaped."""
    calls, at = [], 0
    while head := _HEAD.search(text, at):
        at = json.JSONDecoder(parse_int=str).raw_decode(text, head.end())[1]
        calls.append((head[1], text[head.end() : at]))
    return calls
