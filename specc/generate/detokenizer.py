"""Turning an answer's tokens into text, one at a time."""

from collections.abc import Sequence

from specc.generate.marian import MarianTokenizer
from specc.generate.tokenizer import Tokenizer

# What loses its spaces where a tokenizer asks for `clean_up_tokenization_spaces`, in transformers' order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_LONGEST_START = max(map(len, _SPACED)) - 1


class Detokenizer:
    """Gives the text that each token adds, as soon as no later token can change it.

    A token's text can depend on the tokens before it, as a leading space does. `context` has those before the answer.
    """

    def __init__(self, tokenizer: Tokenizer | MarianTokenizer, context: Sequence[int]) -> None:
        self._tokenizer, self._context = tokenizer, list(context)
        self._waiting: list[int] = []  # the tokens of a character that is not yet complete
        self._uncleaned = ""

    def add(self, token: int) -> str:
        self._waiting.append(token)
        piece = self._decoded()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._context, self._waiting = self._waiting, []
        if not self._tokenizer.cleans_spaces:
            return piece
        self._uncleaned += piece
        return "" if " " in self._uncleaned[-_LONGEST_START:] else self._cleaned()

    def finish(self) -> str:
        """Returns the text that was held back. An incomplete character becomes U+FFFD."""
        self._uncleaned += self._decoded()
        return self._cleaned() if self._tokenizer.cleans_spaces else self._uncleaned

    def _decoded(self) -> str:
        """Returns the waiting tokens' text. A bad byte among them would spoil the context's bytes, so it goes alone."""
        before, whole = map(self._tokenizer.decode, (self._context, self._context + self._waiting))
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(self._waiting)

    def _cleaned(self) -> str:
        text, self._uncleaned = self._uncleaned, ""
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text
