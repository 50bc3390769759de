"""An encoder of text: its inputs for a text, and the embedding or the score among its outputs."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specc.bundle.ports import tensor_named, unit_of
from specc.bundle.read import DTYPES
from specc.errors import SpeccError
from specc.generate.request import checked_tokens
from specc.generate.tokenizer import Tokenizer
from specc.runtime.buckets import accepted, ranges_of
from specc.runtime.schedule import Program
from specc.serve.model import ServedModel
from specc.serve.settings import most_characters
from specc.source.constant import Array
from specc.source.limits import LONGEST_ENCODED_TEXT
from specc.source.text_files import MODULES, POOLING, SENTENCE_CONFIG, TOKEN_IDS

# The modes of sentence-transformers, in the order in which it joins them, each with its flag in older files.
_POOLINGS: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.max(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda states: np.average(states, 0, np.arange(1, len(states) + 1))),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLED, _STATES = "sentence_embedding", ("token_embeddings", "last_hidden_state")
_MASK, _TYPES = "attention_mask", "token_type_ids"  # positions are not fed, since models differ in where they start


class EncodedText(NamedTuple):
    """The model's inputs for a text of `length` tokens."""

    feeds: dict[str, Array]
    length: int


class Head(NamedTuple):
    """The output that a route needs, and what makes a text's vector of it, given the text's length."""

    output: str
    vector: Callable[[Array, int], Array]


class SentenceEncoder:
    """A model as an encoder of text. If it is none, that is raised when it is used. `pooling` overrides its files."""

    def __init__(self, model: ServedModel, pooling: str | None) -> None:
        self._programs, self._text, self._pooling = model.programs, model.text, pooling
        self._signature = model.programs[0].signature
        if pooling:
            _ = self.embedding  # so that a flag that cannot work is told at the start

    def encode(self, name: str, given: str | tuple[str, str] | Sequence[int]) -> EncodedText:
        """Takes a text, a pair of texts or token ids. A text is padded only to a length that the graphs require."""
        if isinstance(given, str | tuple):
            tokens, types = self._tokenizer.encode_with_types(self._as_read(name, given))
        else:
            tokens = checked_tokens(name, given, self._tokenizer.size)
            types = [0] * len(tokens)
        lengths = [it for program in self._programs if (it := _fitting(program, len(tokens)))]
        if not tokens or not lengths or len(tokens) > self._longest:
            limit = f"1 to {self._longest}" if lengths else "fewer, at the lengths that it was built for"
            raise SpeccError(f"{name} has {len(tokens)} tokens, but the model takes {limit}")
        columns = {TOKEN_IDS: tokens, _MASK: [1] * len(tokens), _TYPES: types}
        inputs, batch = self._signature.inputs, tensor_named(self._signature.inputs, TOKEN_IDS).shape[0]
        rows = 1 if self._signature.pads_batch else batch.size or unit_of(self._signature, batch.symbol)
        width = min(lengths) if any(tensor.name == _MASK for tensor in inputs) else len(tokens)
        feeds = {tensor.name: np.zeros((rows, width), DTYPES[tensor.dtype]) for tensor in inputs}
        for key, array in feeds.items():
            array[:, : len(tokens)] = columns[key]
        return EncodedText(accepted(self._programs, feeds)[1], len(tokens))

    @cached_property
    def embedding(self) -> Head:
        """The head that gives a vector of length 1."""
        _ = self._tokenizer
        ranks = {tensor.name: len(tensor.shape) for tensor in self._signature.outputs if "float" in tensor.dtype}
        if _POOLED in ranks and not self._pooling:
            return Head(_POOLED, lambda output, _: _normalised(output[0]))
        states = [name for name, rank in ranks.items() if rank == 3 and name != "logits"]
        if not (states := [name for name in _STATES if name in states] or states[: len(states) == 1]):
            raise SpeccError(f'this model gives no embeddings: it has no output "{_STATES[-1]}"')
        pools = [_POOLINGS[mode][1] for mode in self._modes()]

        def vector(output: Array, length: int) -> Array:
            return _normalised(np.concatenate([pool(output[0, :length].astype(np.float32)) for pool in pools]))

        return Head(states[0], vector)

    @cached_property
    def score(self) -> Head | None:
        """The head of a cross-encoder. Its score is the logit's sigmoid, unless its settings ask for the logit."""
        _ = self._tokenizer
        shapes = {tensor.name: [length.size for length in tensor.shape[1:]] for tensor in self._signature.outputs}
        if (output := next((name for name, shape in shapes.items() if shape == [1]), None)) is None:
            return None
        config = self._text.fields("config.json")
        named = config.get("sentence_transformers", {}).get("activation_fn")
        if str(named or config.get("sbert_ce_default_activation_function")).endswith("Identity"):
            return Head(output, lambda logits, _: logits[0].astype(np.float64))
        return Head(output, lambda logits, _: np.exp(-np.logaddexp(0, -logits[0].astype(np.float64))))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        names = {tensor.name for tensor in self._signature.inputs if len(tensor.shape) == 2}
        if len(names & {TOKEN_IDS, _MASK, _TYPES}) < len(self._signature.inputs) or TOKEN_IDS not in names:
            raise SpeccError(
                f'this model is no encoder of text, which takes "{TOKEN_IDS}" and at most a mask and types'
            )
        if not isinstance(tokenizer := self._text.tokenizer, Tokenizer):
            raise SpeccError("an encoder of text needs a tokenizer.json")
        return tokenizer

    @cached_property
    def _longest(self) -> int:
        """The length at which sentence-transformers would cut a text, or else the tokenizer."""
        cut = self._text.fields(SENTENCE_CONFIG).get("max_seq_length")
        cut = cut or self._text.fields("tokenizer_config.json").get("model_max_length")
        most = self._text.positions or LONGEST_ENCODED_TEXT
        return min(most, cut) if isinstance(cut, int) else most

    def _as_read(self, name: str, given: str | tuple[str, ...]) -> str | tuple[str, ...]:
        """Returns the texts as sentence-transformers gives them to the tokenizer."""
        if not isinstance(given, str):
            return tuple(str(self._as_read(name, part)) for part in given)
        if len(given) > most_characters(self._longest):
            raise SpeccError(f"{name} has {len(given):,} characters, but the model takes {self._longest} tokens")
        return given.lower() if self._lowers else given

    @cached_property
    def _lowers(self) -> bool:
        return bool(self._text.fields(SENTENCE_CONFIG).get("do_lower_case"))

    def _modes(self) -> list[str]:
        if self._pooling:
            return ["lasttoken" if self._pooling == "last" else self._pooling]
        kinds = (str(module.get("type")).rpartition(".")[2] for module in self._text.listed(MODULES))
        if others := [kind for kind in kinds if kind not in _KNOWN_MODULES]:
            fix = f'export it with the output "{_POOLED}"'
            raise SpeccError(f"this model's embeddings need its module {others[0]}, which the graph lacks", fix)
        config = self._text.fields(POOLING)
        modes = config.get("pooling_mode") or [it for it in _POOLINGS if config.get(f"pooling_mode_{_POOLINGS[it][0]}")]
        modes = modes if isinstance(modes, list) else [modes]
        if not modes or not all(isinstance(mode, str) and mode in _POOLINGS for mode in modes):
            raise SpeccError("the model's files do not say how to pool its tokens, so the server needs --pooling")
        return modes


def _fitting(program: Program, count: int) -> int | None:
    """Returns the least length that the program takes and that holds so many tokens."""
    length = tensor_named(program.signature.inputs, TOKEN_IDS).shape[1]
    if length.size:
        return length.size if count <= length.size else None
    low, high = ranges_of([program]).get(length.symbol, (0, None))
    padded = max(low, count + -count % unit_of(program.signature, length.symbol))
    return padded if high is None or padded <= high else None


def _normalised(vector: Array) -> Array:
    wide = vector.astype(np.float64)
    return np.asarray(wide / max(float(np.linalg.norm(wide)), 1e-12), np.float32)
