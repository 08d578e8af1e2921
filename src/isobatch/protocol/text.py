"""Growing a text from tokens, up to the first stop string."""

import codecs
from collections.abc import Sequence

from isobatch.protocol.tokenizer import Tokenizer


class TextBuilder:
    """Its text is always valid: bytes wait until they complete a character, or become U+FFFD."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        starts_text: bool = False,
        controls: bool = False,
    ) -> None:
        """`starts_text` is false for a continuation. `controls` spells out control tokens."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._controls = controls
        self._drop_space = starts_text and tokenizer.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.text = ""
        self.stopped = False

    def add(self, token: int) -> None:
        data = self._tokenizer.token_bytes(token)
        if self._tokenizer.is_control(token):
            data = data if self._controls else b""
        elif self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        self._extend(self._decoder.decode(data))

    def close(self) -> None:
        if not self.stopped:
            self._extend(self._decoder.decode(b"", final=True))

    def settled(self, start: int, end: int) -> str:
        """The text from `start` to `end`, less any ending that a stop string begins with."""
        text = self.text[start:end]
        for at in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return text[:at]
        return text

    def _extend(self, new: str) -> None:
        searched = len(self.text)
        self.text += new
        starts = [self.text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops]
        if found := [start for start in starts if start >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
