"""A checkpoint's text processing: its tokeniser, chat template and stop ids. It needs no weights."""

import datetime
from dataclasses import dataclass, replace

import msgspec

from isobatch.checkpoint.files import ModelFiles
from isobatch.errors import SetupError
from isobatch.models.common import ModelConfig
from isobatch.models.heads import ModelTask
from isobatch.protocol.conventions import CURRENT, Conventions
from isobatch.protocol.dialects import thinking
from isobatch.protocol.dialects.chat_template import ChatTemplate
from isobatch.protocol.dialects.tools import CallFormat, call_format
from isobatch.protocol.tokenizer import Tokenizer


class _Spelling(msgspec.Struct):
    content: str


class _SpecialTokens(msgspec.Struct):
    bos_token: str | _Spelling | None = None
    eos_token: str | _Spelling | None = None
    unk_token: str | _Spelling | None = None
    pad_token: str | _Spelling | None = None

    def spellings(self) -> dict[str, str]:
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        return {name: value if isinstance(value, str) else value.content for name, value in given.items()}


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] = []


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] = []


@dataclass(frozen=True)
class Processor:
    tokenizer: Tokenizer
    template: ChatTemplate
    end_tokens: frozenset[int]
    special_tokens: dict[str, str]
    think: thinking.ThinkTokens | None
    calls: CallFormat
    vocab: int
    context: int
    task: ModelTask
    lower_case: bool
    sources: dict[str, object]
    """What these were built from, for the fingerprint."""
    conventions: Conventions = CURRENT

    @property
    def embeds(self) -> bool:
        return self.task == "embed"

    def under(self, conventions: Conventions) -> "Processor":
        return self if conventions == self.conventions else replace(self, conventions=conventions)


def load_processor(files: ModelFiles, config: ModelConfig, date: datetime.date) -> Processor:
    definition = files.text("tokenizer.json")
    if definition is None:
        raise SetupError(
            f"{files.name} has no tokenizer.json. Saving its tokeniser with transformers writes one."
        )
    special = files.parse("special_tokens_map.json", _SpecialTokens).spellings()
    special |= files.parse("tokenizer_config.json", _SpecialTokens).spellings()

    source = (
        files.text("chat_template.jinja") or files.parse("tokenizer_config.json", _Templates).chat_template
    )
    if isinstance(source, list):
        source = next((named.template for named in source if named.name == "default"), "")
    tokenizer = Tokenizer(files.name, definition, f"{source}{thinking.OPENING}")

    declared = [tokenizer.token_id(special["eos_token"])] if "eos_token" in special else []
    for file in ("config.json", "generation_config.json"):
        ids = files.parse(file, _Ends).eos_token_id
        declared += [ids] if isinstance(ids, int) else ids
    ends = frozenset(id for id in declared if id is not None)

    opening, closing = tokenizer.token_id(thinking.OPENING), tokenizer.token_id(thinking.CLOSING)
    return Processor(
        tokenizer=tokenizer,
        template=ChatTemplate(source, special, date),
        end_tokens=ends,
        special_tokens=special,
        think=None if opening is None or closing is None else thinking.ThinkTokens(opening, closing),
        calls=call_format(source, tokenizer),
        vocab=config.vocab_size,
        context=config.context,
        task=config.TASK,
        lower_case=config.lower_case,
        sources={"tokenizer": [definition, sorted(ends)], "template": [source, special]},
    )
