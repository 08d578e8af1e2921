"""Holding a request to its grammar, token by token, with llguidance."""

import functools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from isobatch.engine.request import Finish
from isobatch.errors import RequestError
from isobatch.protocol.dialects.thinking import Phase, Thought
from isobatch.protocol.grammars.grammar import Grammar
from isobatch.protocol.grammars.schemas import Unenforceable
from isobatch.protocol.processor import Processor

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# What each tenant's cache may hold. The latest grammar always stays.
COMPILED_GRAMMARS, COMPILED_BYTES = 64, 64 << 20
# llguidance's memory, roughly: for each character of the rules, and for each item that an array must count.
CHARACTER_BYTES, ITEM_BYTES = 64, 256
_COUNTS = re.compile(r'"m(?:in|ax)(?:Items|Properties)": ?([0-9]{1,6})\b')


class Compiled(NamedTuple):
    matcher: "LLMatcher"
    size: int
    copy_size: int
    """Estimates in bytes. Each running request has a copy."""


class Guides:
    """Compiles each grammar once for each tenant, who could otherwise time or evict the others'."""

    def __init__(self, processor: Processor) -> None:
        self._processor, self._mutex = processor, threading.Lock()
        self._caches: defaultdict[str, dict[Grammar, Compiled | str]] = defaultdict(dict)

    def guide(self, grammar: Grammar, phase: Phase, tenant: str) -> "Guide":
        cache = self._caches[tenant]
        compiled = (known := cache.get(grammar)) or self._compile(grammar)
        with self._mutex:
            cache.pop(grammar, None)
            cache[grammar] = compiled
            while not known and len(cache) > 1 and _is_full(cache.values()):
                del cache[next(iter(cache))]
        if isinstance(compiled, str):
            raise RequestError(compiled, grammar.param, "invalid_schema")
        return Guide(compiled, Thought(self._processor.think, phase), self._processor)

    def _compile(self, grammar: Grammar) -> Compiled | str:
        """The compiled grammar or its error, so that a refusal is cached too."""
        from llguidance import LLMatcher, LLParserLimits

        from isobatch.protocol.grammars.json_grammar import adapted_rules, plain_rule, reason_of

        rules, write = [grammar.lark], adapted_rules if grammar.adapts else plain_rule
        for schema in grammar.schemas:
            try:
                rules.append(write(schema.rule, json.loads(schema.text)))
            except Unenforceable as error:
                return f"{schema.blame} cannot be enforced: {error}"
            except (RecursionError, TypeError, AttributeError, LookupError):
                return f"{schema.blame} is nested too deep, or has a keyword with a value of the wrong type."
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, "\n".join(rules), log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some grammars that allow nothing are found out only here.
        if matcher.is_error():
            return f"{grammar.param} cannot be enforced: {reason_of(matcher.get_error())}"
        characters = sum(map(len, rules))
        items = ITEM_BYTES * sum(
            int(count) for each in grammar.schemas for count in _COUNTS.findall(each.text)
        )
        return Compiled(matcher, CHARACTER_BYTES * characters + items, 2 * characters + items)

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        processor = self._processor
        try:
            ends = sorted(processor.end_tokens) or None
            size = max(processor.vocab, processor.tokenizer.size)  # It may have tokens that the model lacks.
            return LLTokenizer(processor.tokenizer.definition, n_vocab=size, eos_token=ends)
        except ValueError as error:
            message = f"This model's tokeniser cannot be used for structured output: {error}"
            raise RequestError(message, code="unsupported_parameter") from error


class Guide:
    """An engine's `Constraint`. A reasoning model may think first, and the grammar applies after that."""

    def __init__(self, compiled: Compiled, thought: Thought, processor: Processor) -> None:
        self.compiled = compiled
        self._thought = thought
        self._processor = processor

    @functools.cached_property
    def _matcher(self) -> "LLMatcher":
        # Not before it runs, since thousands of requests may be waiting.
        return self.compiled.matcher.deep_copy()

    def release(self) -> None:
        """For a request that has ended, but whose response may wait long for others."""
        vars(self).pop("_matcher", None)

    def allowed(self) -> bytes:
        think, vocab = self._thought.tokens, self._processor.vocab
        size = -(-vocab // 32) * 4
        if self._thought.phase is Phase.THINKING:
            return _all_but(self._processor.end_tokens, size)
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


def _is_full(cache: Collection[Compiled | str]) -> bool:
    size = sum(each.size for each in cache if isinstance(each, Compiled))
    return len(cache) > COMPILED_GRAMMARS or size > COMPILED_BYTES


@functools.cache
def _all_but(tokens: frozenset[int], size: int) -> bytes:
    return (~sum(1 << token for token in tokens) % (1 << 8 * size)).to_bytes(size, "little")
