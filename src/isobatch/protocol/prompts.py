"""From a validated body to the tokens of its prompts. It needs no weights."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from isobatch.engine.request import Image
from isobatch.errors import TOO_LONG, RequestError, plural
from isobatch.protocol.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    PoolingBody,
    RowBody,
    TableBody,
    TextBody,
    Use,
    items_of,
)
from isobatch.protocol.dialects.chats import render_chat
from isobatch.protocol.dialects.thinking import Phase
from isobatch.protocol.images import with_images
from isobatch.protocol.labels import LabelTree, label_tree
from isobatch.protocol.pooling_prompts import pooled_prompts
from isobatch.protocol.processor import Processor

DOES: dict[Use, str] = {
    "generate": "writes text",
    "embed": "gives embeddings",
    "classify": "classifies texts",
    "rerank": "scores texts or pairs of them",
}
NEEDS: dict[Use, str] = {
    "generate": "cannot write text",
    "embed": "is not an embedding model",
    "classify": "has no classification head",
    "rerank": "is not a reranker",
}


class Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    text: str | None = None
    """As the caller wrote it, if it was a completion's text."""
    phase: Phase = Phase.ANSWERING
    images: tuple[Image, ...] = ()
    cut: bool = False
    second_segment: int = 0


def check_use(processor: Processor, use: Use) -> None:
    if use not in processor.uses:
        does, wanted = DOES[processor.uses[-1]], NEEDS[use]
        raise RequestError(f"This model {does} and {wanted}.", "model", "unsupported_model")


def prompts_of(
    body: Body, processor: Processor, on_prompt: Callable[[int], None] = lambda _: None
) -> list[Prompt]:
    """`on_prompt` hears of each prompt's length before the next is tokenised, and may refuse it."""
    if isinstance(body, TableBody) and body.prompts:
        return body.prompts
    check_use(processor, body.USE)
    prompts = []
    if isinstance(body, PoolingBody):
        for each in pooled_prompts(body, processor):
            _check_tokens(each.tokens, processor, "input")
            prompts.append(Prompt(each.tokens, 0, cut=each.cut, second_segment=each.second_segment))
            on_prompt(len(each.tokens))
        return prompts
    field, context = "messages" if isinstance(body, ChatBody) else "prompt", processor.context
    limit = body.max_tokens
    if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
        limit = body.max_completion_tokens
    if isinstance(body, RowBody) and body.labels:
        limit = labels_of(body, processor).depth
    _check_tokens(body.logit_bias, processor, "logit_bias")
    _check_tokens(body.stop_token_ids, processor, "stop_token_ids")
    longest = body.longest_answer if isinstance(body, RowBody) else context
    # A table's rows are cut to fit instead, so there the whole answer must have room.
    whole = isinstance(body, RowBody) or not processor.conventions.dialects
    for prompt in _tokenised(body, processor):
        if not (tokens := prompt.tokens):
            raise RequestError(f"{field} is empty.", field)
        _check_tokens(tokens, processor, field)
        needed = 1 if limit is None else limit if whole else min(limit, 1)
        if len(tokens) + needed > context:
            count = plural(len(tokens), "token")
            asked = f" and max_tokens is {limit:,}" if limit is not None and whole else ""
            raise RequestError(
                f"The prompt has {count}{asked}, but the model's context is {context:,}.",
                field,
                TOO_LONG,
            )
        on_prompt(len(tokens))
        prompts.append(
            prompt._replace(max_tokens=min(context - len(tokens), longest if limit is None else limit))
        )
    return prompts


def labels_of(body: RowBody, processor: Processor) -> LabelTree:
    spaced = not processor.template.source and not str(body.messages[-1].content)[-1:].isspace()
    assert body.labels
    tree = label_tree(body.labels, processor.tokenizer, spaced)
    _check_tokens(tree.tokens, processor, "labels")
    return tree


def _tokenised(body: TextBody, processor: Processor) -> Iterable[Prompt]:
    tokenizer = processor.tokenizer
    if isinstance(body, ChatBody):
        text, phase = render_chat(body, processor)
        tokens, images = with_images(text, body, processor, processor.context)
        yield Prompt(tokens, 0, None, phase, images)
        return
    assert isinstance(body, CompletionBody)
    for prompt in items_of(body.prompt, "prompt", body.n):
        if isinstance(prompt, str):
            yield Prompt(tokenizer.encode_prompt(prompt, processor.context), 0, prompt)
        else:
            yield Prompt(prompt, 0)


def _check_tokens(tokens: Iterable[int], processor: Processor, field: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < processor.vocab:
            message = f"{field} has the token id {token}, but ids run from 0 to {processor.vocab - 1}."
            raise RequestError(message, field)
