"""One choice of a response, while its tokens arrive."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from isobatch.engine.request import Request, Score, Update
from isobatch.protocol.prompts import Prompt
from isobatch.protocol.text import TextBuilder


@dataclass(eq=False)
class Choice:
    prompt: Prompt
    request: Request
    builder: TextBuilder
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each token starts in the text."""
    prompt_scores: Sequence[Score] = ()
    cached_tokens: int = 0
    finish_reason: str | None = None

    def take(self, update: Update) -> None:
        self.prompt_scores, self.cached_tokens = update.prompt_scores, update.cached_tokens
        if update.token is not None:
            self.tokens.append(update.token)
            if update.score:
                self.scores.append(update.score)
                self.offsets.append(len(self.builder.text))
            if update.finish != "stop":  # A stop token counts, but is not part of the text.
                self.builder.add(update.token)
        if update.finish in ("stop", "length"):
            self.builder.close()
        self.finish_reason = "stop" if self.builder.stopped else update.finish
