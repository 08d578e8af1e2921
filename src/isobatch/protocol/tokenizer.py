"""A checkpoint's tokeniser: text to tokens, and tokens to bytes."""

import functools
import re
import secrets
import sys
from typing import Any

import tokenizers

from isobatch.checkpoint.vocabularies import BYTE_ALPHABET
from isobatch.errors import TOO_LONG, RequestError, SetupError

# Longer texts are counted in pieces first, so that one far over the limit is refused cheaply.
PIECE_CHARACTERS = 1 << 16
# More than a cut can add to the count.
TOKENS_PER_CUT = 64
# Only the library's calls for batches release the GIL, which a server's engine needs meanwhile.
LONG_CHARACTERS = 1 << 14


class Tokenizer:
    def __init__(self, model: str, definition: str, template: str = "") -> None:
        """`template` is any text that spells the tokens with which chats are marked up."""
        self._model, self.definition = model, definition
        self._backend = self._load()
        self.longest_text = sys.maxsize
        """In bytes of UTF-8. A server limits it, since the library's memory follows those and not tokens."""
        self._added: dict[int, Any] = self._backend.get_added_tokens_decoder()
        self._control = {token.content: id for id, token in self._added.items() if token.special}
        self._markup = self._control | {
            token.content: id for id, token in self._added.items() if _is_markup(token.content, template)
        }
        self.controls = frozenset(self._control)
        self.markup = frozenset(self._markup)
        """The spellings of the control tokens, and of those that act as such but are not marked special."""
        # Unguessable, so that no text can hold it. It never reaches the tokens.
        # Letters and digits only, since templates escape other characters with `string` or `tojson`.
        self._mark = secrets.token_hex(16)
        self._shielded = re.compile(f"{self._mark}data(\\d+)x")
        self._byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        self._bytes: dict[int, bytes] = {}
        self._anchor = self._ids("a")
        with_ends = self._backend.encode("a").ids
        start = next(
            (i for i in range(len(with_ends)) if with_ends[i:][: len(self._anchor)] == self._anchor), 0
        )
        self._opening, self._closing = with_ends[:start], with_ends[start + len(self._anchor) :]
        self.opening = "".join(self._backend.id_to_token(token) or "" for token in self._opening)
        """The spelling of the BOS token, if texts get one."""
        self.adds_space = b"".join(map(self.token_bytes, self._anchor)) == b" a"
        """Whether a text's first token starts with a space that is not part of the text."""

    def token_id(self, spelling: str) -> int | None:
        id: int | None = self._backend.token_to_id(spelling)
        return id

    def added_id(self, spelling: str) -> int | None:
        """Of a token that is matched whole wherever it is spelt."""
        token = self.token_id(spelling)
        return token if token in self._added else None

    def is_control(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def encode_prompt(self, text: str, limit: int) -> list[int]:
        """A raw prompt, in which control tokens count. It gets the tokeniser's BOS unless it has one."""
        self._refuse_long(text, limit)
        ids = self._ids(text)
        return (ids if ids[: len(self._opening)] == self._opening else self._opening + ids) + self._closing

    def start_of(self, text: str, limit: int) -> tuple[str, list[int]]:
        """Users' text and its tokens. Of a long one, only a start that has well over `limit` tokens."""
        size = PIECE_CHARACTERS
        while (
            len(ids := self._encode_shielded(self.shield(text[:size]))) < limit + TOKENS_PER_CUT
            and text[size:]
        ):
            size *= 4
        return text[:size], ids

    @property
    def single_frame(self) -> tuple[list[int], list[int]]:
        """The tokeniser's own tokens before and after a text."""
        return self._opening, self._closing

    @functools.cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int], int | None]:
        """Those before, between and after two texts, and how many between are in the first segment."""
        pair = self._backend.encode("a", "a")
        own = [i for i, added in enumerate(pair.special_tokens_mask) if not added]
        first, second = own[: len(self._anchor)], own[len(self._anchor) :]
        if not second:
            raise RequestError("The model's tokeniser cannot join two texts.", "model", "unsupported_model")
        ids, gap = pair.ids, slice(first[-1] + 1, second[0])
        segment = pair.type_ids[gap].count(0) if pair.type_ids[second[0]] else None
        return ids[: first[0]], ids[gap], ids[second[-1] + 1 :], segment

    def encode_continuation(self, text: str) -> list[int]:
        """Tokens that add exactly this text to another, or none if there are no such."""
        lead = "\n" * self.adds_space
        ids = self._encode_shielded(lead + text)[len(self._ids(lead)) :]
        return ids if b"".join(map(self.token_bytes, ids)) == text.encode() else []

    def shield(self, value: Any, spellings: frozenset[str] | None = None) -> Any:
        """Marks the tokens that users' text happens to spell, for `encode_chat` to keep as text.

        It takes a string or any JSON value. The tokens are the control tokens, unless others are given.
        """
        if isinstance(value, dict):
            return {self.shield(key, spellings): self.shield(item, spellings) for key, item in value.items()}
        if isinstance(value, list):
            return [self.shield(item, spellings) for item in value]
        if not isinstance(value, str):
            return value
        spelt = _any_of(self.controls if spellings is None else spellings)
        return spelt.sub(lambda found: f"{self._mark}data{self._markup[found[0]]}x", value)

    def without_controls(self, text: str) -> str:
        return _any_of(self.controls).sub("", text)

    def encode_chat(self, text: str, limit: int) -> list[int]:
        """A rendered chat, in which only the template's own control tokens count."""
        self._refuse_long(self._unshield(text), limit)
        return self._encode_shielded(text)

    def _encode_shielded(self, text: str) -> list[int]:
        if self._mark not in text:
            return self._ids(text)
        literal, real_ids = self._literal
        text = _any_of(self.markup).sub(lambda found: self._alias(self._markup[found[0]]), text)
        return [real_ids.get(id, id) for id in self._ids(self._unshield(text), literal)]

    def decode(self, tokens: list[int]) -> str:
        """For people to read. Control tokens are spelt out."""
        text: str = self._backend.decode(tokens, skip_special_tokens=False)
        return text

    @property
    def size(self) -> int:
        size: int = self._backend.get_vocab_size(with_added_tokens=True)
        return size

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        spelling: str = self._backend.id_to_token(token) or ""
        # Gemma's runs of spaces are added tokens, which its decoder still has to translate.
        if self.is_control(token) or (self._byte_level and token in self._added):
            return spelling.encode()
        if self._byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in spelling)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        # Decoders treat a text's first token specially, so decode this one after another.
        before: str = self._backend.decode(self._anchor)
        both: str = self._backend.decode([*self._anchor, token])
        return both[len(before) :].encode()

    def _load(self) -> tokenizers.Tokenizer:
        try:
            backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # The library raises nothing more specific.
            raise SetupError(f"tokenizer.json of {self._model} is damaged: {error}.") from error
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        return backend

    def _ids(self, text: str, backend: tokenizers.Tokenizer | None = None) -> list[int]:
        backend = backend or self._backend
        if len(text.encode(errors="replace")) > self.longest_text:
            message = f"A text has more than {self.longest_text:,} bytes, which is this server's limit."
            raise RequestError(message, code=TOO_LONG)
        if len(text) > LONG_CHARACTERS:
            return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        ids: list[int] = backend.encode(text, add_special_tokens=False).ids
        return ids

    def _refuse_long(self, text: str, limit: int) -> None:
        if limit == sys.maxsize:
            return
        count = 0
        for start in range(0, len(text) - PIECE_CHARACTERS, PIECE_CHARACTERS):
            count += len(self._ids(text[start : start + PIECE_CHARACTERS])) - TOKENS_PER_CUT
            if count > limit:
                message = f"The prompt has more tokens than the model's context of {limit:,}."
                raise RequestError(message, code=TOO_LONG)

    def _alias(self, token: int) -> str:
        return f"\ue000{self._mark}control{token}\ue001"

    def _unshield(self, text: str) -> str:
        return self._shielded.sub(lambda found: self._added[int(found[1])].content, text)

    @functools.cached_property
    def _literal(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that knows control tokens only by their aliases, and each alias's real id."""
        backend = self._load()
        backend.encode_special_tokens = True
        real_ids: dict[Any, int] = {}
        backend.add_special_tokens(sorted(self.markup - self.controls))
        for id in self._markup.values():
            real, alias = self._added[id], self._alias(id)
            backend.add_tokens(
                [tokenizers.AddedToken(alias, lstrip=real.lstrip, rstrip=real.rstrip, normalized=False)]
            )
            real_ids[backend.token_to_id(alias)] = id
        return backend, real_ids


def _is_markup(spelling: str, template: str) -> bool:
    """Ordinary added tokens, such as Gemma's <b> and its runs of spaces, are not."""
    if re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", spelling):
        return True
    bracketed = re.fullmatch(r"<.+>|\[.+\]", spelling)
    return bool(bracketed) and (spelling in template or spelling.replace("/", "", 1) in template)


@functools.lru_cache(32)
def _any_of(spellings: frozenset[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


_BYTE_OF = {letter: bytes([byte]) for byte, letter in BYTE_ALPHABET.items()}
