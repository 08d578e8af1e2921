"""From a validated body to the engine's requests."""

from collections.abc import Iterable
from typing import NamedTuple, cast

from isobatch.errors import RequestError
from isobatch.protocol.bodies import ChatBody, CompletionBody, Message
from isobatch.protocol.language import Language

MAX_CHOICES = 2048


class Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    text: str | None = None
    """As the caller wrote it, if it was a completion's text."""


def prompts_of(body: ChatBody | CompletionBody, language: Language, vocab: int, context: int) -> list[Prompt]:
    field = "messages" if isinstance(body, ChatBody) else "prompt"
    limit = body.max_tokens
    if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
        limit = body.max_completion_tokens
    _check_tokens(body.logit_bias, vocab, "logit_bias")
    _check_tokens(body.stop_token_ids, vocab, "stop_token_ids")
    prompts = []
    for tokens, text in _tokenised(body, language, context):
        if not tokens:
            raise RequestError(f"{field} is empty.", field)
        _check_tokens(tokens, vocab, field)
        if len(tokens) + (1 if limit is None else limit) > context:
            asked = "" if limit is None else f" and max_tokens is {limit:,}"
            raise RequestError(
                f"The prompt has {len(tokens):,} tokens{asked}, but the model's context is {context:,}.",
                field,
                "context_length_exceeded",
            )
        prompts.append(Prompt(tokens, context - len(tokens) if limit is None else limit, text))
    return prompts


def _tokenised(
    body: ChatBody | CompletionBody, language: Language, context: int
) -> Iterable[tuple[list[int], str | None]]:
    tokenizer = language.tokenizer
    if isinstance(body, ChatBody):
        messages = [{key: tokenizer.shield(text) for key, text in _plain(m).items()} for m in body.messages]
        yield tokenizer.encode_chat(language.template.render(messages), context), None
        return
    items = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len({type(item) for item in items}) > 1:
        raise RequestError(
            "prompt must be a string, or a list of strings, token ids or lists of ids.", "prompt"
        )
    prompts = cast(list[str | list[int]], [items] if isinstance(items[0], int) else items)
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError(f"The number of prompts times n must be at most {MAX_CHOICES:,}.", "prompt")
    for prompt in prompts:
        yield (
            (tokenizer.encode_prompt(prompt, context), prompt) if isinstance(prompt, str) else (prompt, None)
        )


def _plain(message: Message) -> dict[str, str]:
    content = message.content
    plain = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
    }
    return plain if message.name is None else plain | {"name": message.name}


def _check_tokens(tokens: Iterable[int], vocab: int, field: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab:
            raise RequestError(f"{field} has the token id {token}, but ids run from 0 to {vocab - 1}.", field)
