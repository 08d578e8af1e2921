"""Holding a request to its grammar, token by token, with llguidance."""

import functools
import re
from typing import TYPE_CHECKING

from isobatch.engine.request import Finish
from isobatch.errors import RequestError
from isobatch.protocol.grammars import Grammar
from isobatch.protocol.language import Language
from isobatch.protocol.thinking import Phase, Thought

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

COMPILED_GRAMMARS = 64


class Guides:
    """Compiles each grammar once for each tenant, who could otherwise time what the others have used."""

    def __init__(self, language: Language) -> None:
        self._language = language
        self._compiled = functools.lru_cache(COMPILED_GRAMMARS)(self._compile)

    def guide(self, grammar: Grammar, phase: Phase, tenant: str) -> "Guide":
        matcher = self._compiled(grammar.lark, tenant)
        if matcher.is_error():
            # What follows the reason is a listing of our grammar, which the user never saw.
            reason = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", matcher.get_error(), flags=re.DOTALL)
            reason = reason.replace("NoExtensionBias", "it allows no answer.")
            raise RequestError(
                f"{grammar.param} cannot be enforced: {' '.join(reason.split())[:400]}",
                grammar.param,
                "invalid_schema",
            )
        return Guide(matcher, Thought(self._language.think, phase), self._language)

    def _compile(self, lark: str, tenant: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # Some grammars that allow nothing are found out only here.
        return matcher

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        language = self._language
        try:
            ends = sorted(language.end_tokens) or None
            size = max(language.vocab, language.tokenizer.size)  # It may have tokens that the model lacks.
            return LLTokenizer(language.tokenizer.definition, n_vocab=size, eos_token=ends)
        except ValueError as error:
            message = f"This model's tokeniser cannot be used for structured output: {error}"
            raise RequestError(message, code="unsupported_parameter") from error


class Guide:
    """An engine's `Constraint`. A reasoning model may think first, and the grammar applies after that."""

    def __init__(self, compiled: "LLMatcher", thought: Thought, language: Language) -> None:
        self._compiled = compiled
        self._thought = thought
        self._language = language

    @functools.cached_property
    def _matcher(self) -> "LLMatcher":
        return self._compiled.deep_copy()  # Not before it runs, since thousands of requests may be waiting.

    def allowed(self) -> bytes:
        think, vocab = self._thought.tokens, self._language.vocab
        size = -(-vocab // 32) * 4
        if self._thought.phase is Phase.THINKING:
            return _all_but(self._language.end_tokens, size)
        mask = self._matcher.compute_bitmask()[:size]
        if self._matcher.is_error():
            return bytes(size)
        if think and self._thought.phase is Phase.MAY_THINK:
            return (int.from_bytes(mask, "little") | 1 << think.opening).to_bytes(size, "little")
        return mask

    def advance(self, token: int | None) -> Finish | None:
        if token is not None and not self._thought.takes(token):
            self._matcher.consume_token(token)
        if self._matcher.is_error():
            return "stuck"
        done = token is not None and self._thought.phase is Phase.ANSWERING and self._matcher.is_stopped()
        return "complete" if done else None


@functools.cache
def _all_but(tokens: frozenset[int], size: int) -> bytes:
    return (~sum(1 << token for token in tokens) % (1 << 8 * size)).to_bytes(size, "little")
