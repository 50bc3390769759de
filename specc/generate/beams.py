"""The bookkeeping of beam search without sampling. It keeps the texts that transformers' `generate` keeps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specc.errors import SpeccError
from specc.source.constant import Array


class _Finished(NamedTuple):
    score: np.float32
    tokens: list[int]


class Beams:
    """Searches for the most probable answer to one prompt, of at most `new_tokens` tokens, with `count` beams.

    `running` has the texts whose next logits are needed, best first. Each extends the text that `parents` points to in
    the previous `running`. `early_stopping` is true, false or "never", as in transformers.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        count: int,
        new_tokens: int,
        end_tokens: Sequence[int],
        length_penalty: float = 1.0,
        early_stopping: bool | str = False,
    ) -> None:
        self._prompt_length, self._count, self._new_tokens = len(prompt), count, new_tokens
        self._end_tokens, self._length_penalty, self._early_stopping = set(end_tokens), length_penalty, early_stopping
        self.running: list[list[int]] = [list(prompt)] if new_tokens > 0 else []
        self.parents: list[int] = []
        self._sums = np.zeros(1, np.float32)  # the log-probability of each running text
        self._finished: list[_Finished] = []  # best first

    @property
    def is_done(self) -> bool:
        return not self.running

    @property
    def best(self) -> list[int]:
        """The new tokens of the best finished answer, with its end token if it has one."""
        return self._finished[0].tokens[self._prompt_length :] if self._finished else []

    def advance(self, log_probabilities: Array) -> None:
        """Extends the running texts by one token, given a row of log-probabilities for each."""
        sums = np.asarray(log_probabilities, np.float32) + self._sums[:, None]
        length = len(self.running[0]) + 1 - self._prompt_length
        enough = self._count * (1 + len(self._end_tokens))  # so many that `count` go on even if every beam can end
        kept: list[tuple[int, int]] = []
        for place, (parent, token) in enumerate(_largest(sums, enough)):
            if token not in self._end_tokens and length < self._new_tokens:
                kept.append((parent, token))
            elif place < self._count:
                score = self._score(sums[parent, token], length)
                self._finished.append(_Finished(score, [*self.running[parent], token]))
        if not kept and not self._finished:
            raise SpeccError("no token can come next: the settings forbid every one")
        self._finished = sorted(self._finished, key=lambda answer: -answer.score)[: self._count]
        kept = kept[: self._count] if kept and self._may_improve(sums[kept[0]], length) else []
        self.running = [[*self.running[parent], token] for parent, token in kept]
        self.parents = [parent for parent, _ in kept]
        self._sums = np.array([sums[choice] for choice in kept], np.float32)

    def _score(self, total: np.float32, length: int) -> np.float32:
        with np.errstate(all="ignore"):
            return total / np.float32(np.float64(length) ** self._length_penalty)

    def _may_improve(self, best_sum: np.float32, length: int) -> bool:
        """Says whether the search should go on, given the log-probability of the best running text."""
        if len(self._finished) < self._count:
            return True
        if self._early_stopping is True:
            return False
        gains_by_length = self._early_stopping == "never" and self._length_penalty > 0
        return bool(self._score(best_sum, self._new_tokens if gains_by_length else length) > self._finished[-1].score)


def _largest(scores: Array, count: int) -> list[tuple[int, int]]:
    """Returns the row and column of the `count` largest scores, largest first, without those of minus infinity."""
    flat = scores.ravel()
    if not flat.max() < np.inf:
        raise SpeccError("the model's logits hold NaN or infinity")
    # argpartition is slow on many equal values, which a forced token leaves.
    places = np.flatnonzero(flat > -np.inf)
    if len(places) > count:
        places = np.sort(places[np.argpartition(flat[places], -count)[-count:]])
    return [divmod(int(place), scores.shape[1]) for place in places[np.argsort(-flat[places], kind="stable")]]
