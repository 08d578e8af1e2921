"""From a chat's messages and tools to the text of its prompt."""

from typing import Any

import msgspec

from isobatch.errors import RequestError
from isobatch.files.json_lines import parse_object
from isobatch.protocol import thinking
from isobatch.protocol.bodies import ChatBody, Message, RowBody
from isobatch.protocol.language import Language
from isobatch.protocol.thinking import Phase
from isobatch.protocol.tools import describe

Json = dict[str, Any]


def render_chat(body: ChatBody, language: Language) -> tuple[str, Phase]:
    """Text for `Tokenizer.encode_chat`, and the phase that it leaves a reasoning model in."""
    template, shield = language.template, language.tokenizer.shield_all
    messages = [shield(_plain(message)) for message in body.messages]
    if isinstance(body, RowBody) and not template.source:  # A base model continues the text.
        return language.tokenizer.opening + "\n\n".join(m["content"] for m in messages), Phase.ANSWERING
    if "tool_calls" not in template.source:
        for message in messages:
            if calls := message.pop("tool_calls", None):
                message["content"] += language.calls.write([call["function"] for call in calls])
    tools, variables = shield(msgspec.to_builtins(body.tools)), shield(body.chat_template_kwargs)
    text = template.render(messages, tools or None, variables)
    if tools and text == template.render(messages, None, variables):
        text = template.render(_told(messages, describe(tools, language.calls)), None, variables)
    if text.endswith(thinking.UNADDRESSED) and language.tokenizer.token_id(thinking.CHANNEL) is not None:
        thinks = any(variables.get(switch) is True for switch in thinking.SWITCHES)
        return text if thinks else text + thinking.FINAL, Phase.ANSWERING
    if not language.think:
        return text, Phase.ANSWERING
    return thinking.settle(text, any(variables.get(switch) is False for switch in thinking.SWITCHES))


def _plain(message: Message) -> Json:
    content = message.content or ""
    plain = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _arguments(call.function.arguments)},
            }
            for call in message.tool_calls or []
        ]
        or None,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _arguments(text: str) -> object:
    """Templates expect an object where OpenAI has a string."""
    try:
        return parse_object((text or "{}").encode())
    except RequestError as error:
        raise RequestError(
            "The arguments of an earlier tool call are not a JSON object.", "messages"
        ) from error


def _told(messages: list[Json], text: str) -> list[Json]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
