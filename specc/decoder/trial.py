"""Running a part of a decoder's graph on made-up tensors, to see what it computes."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from specc.decoder.inputs import CallSize, DecoderInputs
from specc.errors import UnsupportedError
from specc.ir.graph import HALVES, Value
from specc.ir.infer.kernels import run_node
from specc.ir.infer.node import infer_node
from specc.ir.schema import SPECC
from specc.layout.size import evaluate, product
from specc.source.constant import Array, numpy_type

_MOST_ELEMENTS = 1 << 24


class Trials:
    """Runs nodes with the mask and the positions of a real call. Layers that are alike are tried once."""

    def __init__(self, inputs: DecoderInputs) -> None:
        self._inputs = inputs
        self._forms: dict[Hashable, int] = {}
        self._verdicts: dict[Hashable, bool] = {}
        self._arrays: dict[Hashable, Array] = {}

    def agree(self, pairs: Mapping[Value, Value], operands: Sequence[Value], trials: Sequence[CallSize]) -> bool:
        """Whether both values of each pair are the same function of the operands."""
        forms = {value: self._number((index, value.dtype, value.sizes)) for index, value in enumerate(operands)}
        try:
            key = (*(self._form(value, forms) for pair in pairs.items() for value in pair), *trials)
            if key not in self._verdicts:
                self._verdicts[key] = False
                self._verdicts[key] = all(self._agree(pairs, operands, trial) for trial in trials)
        except UnsupportedError:
            return False
        return self._verdicts[key]

    def value_of(self, value: Value, trial: CallSize) -> Array:
        """Computes a value that follows from the mask and the positions. Raises `UnsupportedError` for any other."""
        if (key := (self._form(value, {}), trial)) not in self._arrays:
            lengths = self._inputs.lengths(trial)
            self._arrays[key] = _evaluated(value, self._feeds(trial, lengths), lengths)
        return self._arrays[key]

    def _agree(self, pairs: Mapping[Value, Value], operands: Sequence[Value], trial: CallSize) -> bool:
        lengths, random = self._inputs.lengths(trial), np.random.default_rng(0)
        arrays = self._feeds(trial, lengths)
        for value in operands:
            shape = [evaluate(length, lengths) for length in value.dims]
            arrays[value] = random.normal(size=shape).astype(numpy_type(value.dtype))
        for old, new in pairs.items():
            want, got = (_evaluated(value, arrays, lengths).astype(np.float64) for value in (old, new))
            tolerance = 5e-3 if old.dtype in HALVES else 2e-5
            if want.shape != got.shape or not np.abs(want - got).max() <= tolerance * np.abs(want).max():
                return False
        return True

    def _feeds(self, trial: CallSize, lengths: Mapping[str, int]) -> dict[Value, Array]:
        rows = {self._inputs.mask: np.ones(1), self._inputs.positions: np.arange(trial.past, trial.past + trial.new)}
        return {
            value: np.broadcast_to(row, [evaluate(n, lengths) for n in value.dims]).astype(numpy_type(value.dtype))
            for value, row in rows.items()
            if value
        }

    def _form(self, value: Value, forms: dict[Value, int]) -> int:
        """A number that is equal for values that are computed alike."""
        if value not in forms:
            if value.known is not None:
                forms[value] = self._number((value.dtype, value.sizes, *value.known.flat))
            elif (node := value.producer()) is None:
                forms[value] = self._number(value)
            elif node.domain == SPECC:
                raise UnsupportedError
            else:
                operands = [self._form(each, forms) if each else None for each in node.reads]
                forms[value] = self._number((node.domain, node.op, node.settings, node.writes.index(value), *operands))
        return forms[value]

    def _number(self, form: Hashable) -> int:
        return self._forms.setdefault(form, len(self._forms))


def _evaluated(value: Value, arrays: dict[Value, Array], lengths: Mapping[str, int]) -> Array:
    if value in arrays:
        return arrays[value]
    if value.constant:
        return value.constant.array()
    if value.known is not None:
        sizes = [evaluate(size, lengths) for size in value.known.flat]
        return np.array(sizes, numpy_type(value.dtype)).reshape(value.known.shape)
    if (node := value.producer()) is None:
        raise UnsupportedError
    feeds = {each: _evaluated(each, arrays, lengths) for each in node.operands if each in arrays or not each.constant}
    infer_node(node)
    if evaluate(product(value.dims), lengths) > _MOST_ELEMENTS or (results := run_node(node, feeds)) is None:
        raise UnsupportedError
    arrays.update(zip(node.results, results, strict=True))
    return arrays[value]
