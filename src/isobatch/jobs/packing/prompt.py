"""The text of a packed prompt, and the form of its reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from isobatch.engine.sequence import shared_length
from isobatch.protocol.bodies import Message, RowBody
from isobatch.protocol.dialects.thinking import SWITCHES
from isobatch.protocol.labels import Labels
from isobatch.protocol.processor import Processor
from isobatch.protocol.prompts import prompts_of


@dataclass(frozen=True)
class PackedPrompt:
    """The text of a packed prompt that surrounds its items."""

    head: str = ""
    tail: str = ""
    system: str | None = None
    labels: Labels | None = None
    listed: str = ""

    def packed(self, items: Sequence[str], processor: Processor, reply_tokens: int = 1) -> list[int]:
        """Raises RequestError if the prompt and its reply do not fit the context."""
        answer = f"one of: {self.listed}" if self.labels else "its answer"
        form = f'Reply with one line for each item, in order: "Item N:" and {answer}.'
        return self.tokens([self.head, *_numbered(items), self.tail, form], processor, reply_tokens)

    def item_span(self, items: Sequence[str], prompt: list[int], processor: Processor) -> range:
        """The positions in `prompt` that hold the items, and the token after them."""
        start = shared_length(prompt, self.packed([""], processor))
        longer = self.packed([*items, ""], processor, 0) if len(prompt) + 16 < processor.context else prompt
        return range(start, min(shared_length(prompt, longer) + 1, len(prompt)))

    def tokens(self, paragraphs: Sequence[str], processor: Processor, reply_tokens: int) -> list[int]:
        system = [] if self.system is None else [Message("system", self.system)]
        text = "\n\n".join(filter(None, paragraphs)) + ("" if processor.template.source else "\n\n")
        body = RowBody(
            messages=[*system, Message("user", text)],
            max_tokens=reply_tokens,
            longest_answer=reply_tokens,
            chat_template_kwargs=dict.fromkeys(SWITCHES, False),
        )
        return prompts_of(body, processor)[0].tokens


def marker(index: int, processor: Processor) -> list[int]:
    """What the reply says before an answer. The engine writes it, so no item can forge or skip one."""
    return encode(f"\nItem {index + 1}:" if index else "Item 1:", processor)


def encode(text: str, processor: Processor) -> list[int]:
    return processor.tokenizer.encode_chat(processor.tokenizer.shield(text), processor.context)


def _numbered(items: Sequence[str]) -> list[str]:
    return [f"Item {number}:\n{item}" for number, item in enumerate(items, 1)]
