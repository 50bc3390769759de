"""Holding an answer to a grammar, with llguidance. The front checks a grammar, and every rank then follows it."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np

from specc.errors import SpeccError
from specc.generate.text import Text
from specc.generate.tokenizer import Tokenizer
from specc.serve.settings import MOST_GRAMMAR_BYTES
from specc.source.constant import Array

# Where whitespace is free, a model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns the right side of a rule, in llguidance's Lark, for the values of a JSON schema."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


class GrammarRules:
    """A request's `rules`: they forbid each token that the grammar does not allow after the answer so far."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher, self._consumed = matcher, 0

    def __call__(self, logits: Array, answer: Sequence[int]) -> Array:
        self._matcher.consume_tokens(list(answer[self._consumed :]))
        self._consumed = len(answer)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            cause = re.split(r"\n|\\n", self._matcher.get_error())[0]  # further lines quote the grammar
            raise SpeccError(f"the schema cannot be enforced: {cause:.300}")
        return np.where(allowed[: len(logits)], logits, -np.inf)


class Grammars:
    """The grammars of one model. llguidance's view of the vocabulary is made when the first is needed."""

    def __init__(self, text: Text, vocabulary: int) -> None:
        self._text, self._vocabulary = text, vocabulary
        self._tokenizer = lru_cache(maxsize=2)(self._load)

    def rules(self, grammar: str, end_tokens: Sequence[int]) -> GrammarRules:
        matcher = llguidance.LLMatcher(self._tokenizer(tuple(end_tokens)), grammar, log_level=0, limits=_LIMITS)
        return GrammarRules(matcher)

    def check(self, grammar: str, end_tokens: Sequence[int]) -> None:
        """Raises unless an answer can start to follow the grammar, and can end."""
        if len(grammar) > MOST_GRAMMAR_BYTES:
            raise SpeccError(f"the schemas of a request may have {MOST_GRAMMAR_BYTES >> 10} KiB at most")
        if not end_tokens:
            raise SpeccError("an answer that follows a schema needs an end token, which ignore_eos or the model lacks")
        self.rules(grammar, end_tokens)(np.zeros(self._vocabulary, np.float32), [])

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer((0,)).decode_bytes([token])

    def _load(self, end_tokens: tuple[int, ...]) -> llguidance.LLTokenizer:
        if not isinstance(tokenizer := self._text.tokenizer, Tokenizer):
            raise SpeccError("llguidance cannot read this model's tokenizer, which is no tokenizer.json")
        try:
            size = max(self._vocabulary, tokenizer.size)  # either may have ids that the other lacks
            return llguidance.LLTokenizer(tokenizer.as_json(), size, list(end_tokens))
        except ValueError as error:
            raise SpeccError(f"llguidance cannot read this model's tokenizer: {error!s:.200}") from None
