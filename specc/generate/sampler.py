"""Turning logits into one request's tokens, by its own settings and seed, in transformers' steps and order."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import default_rng  # now, since NumPy would load it while a caller waits for the first token

from specc.generate.config import GenerationConfig
from specc.source.constant import Array

_FIRST_CANDIDATES = 64


class TokenSampler:
    """Chooses the tokens that follow one prompt. `adjust` changes the logits, and `choose` picks among the best.

    A draw adds Gumbel noise to each token's log-probability and takes the highest. The noise follows from the token's
    id, so rounding changes a draw only at a near tie. A place on the cumulative distribution would move with it.

    `seed` counts where the settings have none. Samplers with one seed draw other numbers for each `stream`.
    """

    def __init__(
        self, config: GenerationConfig, prompt: Sequence[int], vocabulary: int, seed: int, stream: int
    ) -> None:
        self._config, self._vocabulary = config, vocabulary
        self._tokens, self._prompt_length = list(prompt), len(prompt)
        self._random = default_rng([seed if config.seed is None else config.seed, stream])
        self._key = self._random.bit_generator.random_raw()

    def append(self, token: int) -> None:
        """Adds the chosen token to the text."""
        self._tokens.append(token)
        self._key = self._random.bit_generator.random_raw()

    @property
    def candidates(self) -> int:
        """How many of the best logits `choose` should be shown first."""
        config = self._config
        if not config.do_sample or self.draws_from_all:
            return 1
        if not config.top_k and (config.typical_p < 1 or config.epsilon_cutoff or config.eta_cutoff):
            return self._vocabulary
        return min(max(config.top_k + 1, _FIRST_CANDIDATES), self._vocabulary)  # one more shows whether it is a tie

    @property
    def draws_from_all(self) -> bool:
        """Whether no setting leaves a token out of the draw. `choose` must then be shown logits `with_noise`."""
        config = self._config
        cuts = config.top_k, config.top_p < 1, config.min_p, config.typical_p < 1, config.epsilon_cutoff
        return config.do_sample and not (any(cuts) or config.eta_cutoff)

    @property
    def needs_total(self) -> bool:
        """Whether tokens beyond the candidates count, so that `choose` must know their weight."""
        return self._config.do_sample and not self._config.top_k

    @property
    def adjusts(self) -> bool:
        """Whether `adjust` may change the next token's logits."""
        config = self._config
        always = config.sequence_bias or config.bad_words_ids or config.exponential_decay_length_penalty
        repeats = config.repetition_penalty != 1 or config.no_repeat_ngram_size or self._counts_tokens()
        return bool(always or repeats or self._is_too_short() or self._forced() or self._suppressed())

    def adjust(self, ids: Array, scores: Array) -> Array:
        """Returns the logits of these ids after biases, penalties and bans. Each rank can adjust its own."""
        config, ends = self._config, list(self._config.eos_token_id)
        logits = np.zeros(self._vocabulary, np.float32)
        logits[ids] = scores
        for sequence, bias in config.sequence_bias:
            if self._ends_with(sequence[:-1]):
                logits[sequence[-1]] += bias
        if (penalty := config.repetition_penalty) != 1:
            seen = logits[self._tokens]
            with np.errstate(all="ignore"):  # a best logit that is not finite is an error later
                logits[self._tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        if self._counts_tokens():
            tokens, counts = np.unique(self._tokens[self._prompt_length :], return_counts=True)
            logits[tokens] -= config.presence_penalty + config.frequency_penalty * counts
        logits[self._repeating() + self._completing_bad_words() + (ends if self._is_too_short() else [])] = -np.inf
        if forced := self._forced():
            logits[:] = -np.inf
            logits[forced] = 0
        if config.exponential_decay_length_penalty:
            start, factor = config.exponential_decay_length_penalty
            allowed = [end for end in ends if math.isfinite(logits[end])]
            logits[allowed] += np.abs(logits[allowed]) * (np.float32(factor) ** max(self._made - start, 0) - 1)
        logits[self._suppressed()] = -np.inf
        return logits[ids]

    def adjust_after(self, text: Sequence[int], logits: Array) -> Array:
        """Adjusts the whole vocabulary's logits for another answer to the same prompt, as a beam is."""
        self._tokens = list(text)
        return self.adjust(np.arange(self._vocabulary), logits)

    def pick(self, logits: Array) -> int:
        """Returns the next token, given the whole vocabulary's adjusted logits."""
        if not self._config.do_sample:
            return int(logits.argmax())
        if self.draws_from_all:
            return int(self.with_noise(np.arange(len(logits)), logits).argmax())
        count = min(self._config.top_k or len(logits), len(logits))
        least = np.partition(logits, -count)[-count]
        ids = np.flatnonzero(np.isfinite(logits) & (logits >= least))
        order = ids[np.argsort(-logits[ids], kind="stable")]
        return int(order[self.choose(order, logits[order], True, math.nan) or 0])

    def with_noise(self, ids: Array, scores: Array) -> Array:
        """Returns scores of which the highest is the token that is drawn. Each rank can add the noise to its own."""
        temperature = self._config.temperature  # it scales whichever term it makes smaller, which cannot overflow
        return scores.astype(np.float64) / max(temperature, 1) + gumbel(self._key, ids) * min(temperature, 1)

    def weights(self, scores: Array, top: float) -> Array:
        """Returns the probabilities at this temperature, as multiples of that of the logit `top`."""
        with np.errstate(over="ignore"):
            return np.exp((scores.astype(np.float64) - top) / self._config.temperature)

    def choose(self, ids: Array, scores: Array, is_all: bool, total: float) -> int | None:
        """Returns the index of the next token among the best logits, or `None` if it takes more of them to tell.

        `scores` fall, and every other logit is lower than the last. `is_all` says that no other can be drawn.
        Where `needs_total` holds, `total` is the weight of all logits.
        """
        config = self._config
        if not config.do_sample or self.draws_from_all:
            return 0
        weights = self.weights(scores, scores[0])
        rest = 0.0  # the weight of the tokens that can still be drawn, but are not among the scores
        if config.top_k:
            if len(scores) < config.top_k and not is_all:
                return None
            weights = weights[scores >= scores[: config.top_k][-1]]
        elif not is_all:
            rest = max(total - weights.sum(), 0)
        if config.top_p < 1:
            sums = weights.cumsum()
            last = np.searchsorted(sums, config.top_p * (sums[-1] + rest))
            if last == len(weights):
                return None
            weights, rest = weights[: last + 1], 0
        if config.min_p:
            if rest and weights[-1] >= config.min_p:
                return None
            weights = weights[weights >= config.min_p]
        with np.errstate(divide="ignore"):
            return int((np.log(_without_unusual(weights, config)) + gumbel(self._key, ids[: len(weights)])).argmax())

    @property
    def _made(self) -> int:
        return len(self._tokens) - self._prompt_length

    def _counts_tokens(self) -> bool:
        """Tells whether OpenAI's penalties apply, which count the answer's tokens and not the prompt's."""
        return bool(self._made and (self._config.presence_penalty or self._config.frequency_penalty))

    def _ends_with(self, tokens: Sequence[int]) -> bool:
        return not tokens or self._tokens[-len(tokens) :] == list(tokens)

    def _is_too_short(self) -> bool:
        if self._config.min_new_tokens is not None:
            return self._made < self._config.min_new_tokens
        return len(self._tokens) < self._config.min_length

    def _repeating(self) -> list[int]:
        """Returns the tokens that would repeat an n-gram of the text."""
        size = self._config.no_repeat_ngram_size
        if not 0 < size <= len(self._tokens):
            return []
        ngrams = sliding_window_view(np.array(self._tokens), size)
        return list(ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1])

    def _completing_bad_words(self) -> list[int]:
        """Returns the tokens that would complete a bad word. An end token alone is no bad word."""
        words = (word for word in self._config.bad_words_ids if word[1:] or word[0] not in self._config.eos_token_id)
        return [word[-1] for word in words if self._ends_with(word[:-1])]

    def _forced(self) -> list[int]:
        config = self._config
        if config.forced_eos_token_id and self._made + 1 == config.max_new_tokens:
            return list(config.forced_eos_token_id)
        return list(config.forced_bos_token_id) if len(self._tokens) == 1 else []

    def _suppressed(self) -> list[int]:
        config = self._config
        first = 1 if config.forced_bos_token_id and self._prompt_length == 1 else 0
        return [*config.suppress_tokens, *(config.begin_suppress_tokens if self._made == first else ())]


def gumbel(key: int, ids: Array) -> Array:
    """Returns standard Gumbel noise for each id. Unlike NumPy's generators, SplitMix64 can start at any place."""
    bits = (ids.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> shift) * factor
    return -np.log(-np.log(((bits >> 12) + 0.5) / 2**52))


def _without_unusual(weights: Array, config: GenerationConfig) -> Array:
    """Sets to 0 the weights that typical sampling, the epsilon cutoff and the eta cutoff leave out."""
    if config.typical_p < 1:
        chances = weights / weights.sum()
        with np.errstate(divide="ignore"):
            distances = np.abs(np.log(chances) + _entropy(chances))
        order = distances.argsort()
        last = np.searchsorted(chances[order].cumsum()[:-1], config.typical_p)
        weights = np.where(distances <= distances[order[last]], weights, 0)
    if 0 < config.epsilon_cutoff < 1:
        weights = _at_least(weights, config.epsilon_cutoff)
    if 0 < (eta := config.eta_cutoff) < 1:
        weights = _at_least(weights, min(eta, math.sqrt(eta) * math.exp(-_entropy(weights / weights.sum()))))
    return weights


def _at_least(weights: Array, chance: float) -> Array:
    """Keeps the weights that have this probability or more, and always the largest."""
    return np.where(weights >= min(chance * weights.sum(), weights.max()), weights, 0)


def _entropy(chances: Array) -> float:
    possible = chances[chances > 0]
    return float(-(possible * np.log(possible)).sum())
