"""Proving that a mask depends only on how far each key lies behind each query.

Then one row of the mask shows all of it, and padding before a text changes nothing. A mask for chunks, or one that
always shows the first tokens, has no such proof.

The proof follows each integer that tells a place in the text. It is a sum of multiples of three numbers: the place of
its own element, the count of cached tokens and the count of new ones. Where all three cancel, only a distance is left.
"""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from specc.decoder.inputs import CallSize, DecoderInputs
from specc.ir.graph import INDEX_TYPES, Node, Use, Value
from specc.ir.schema import CASTING, COMPARING, REARRANGING
from specc.layout.size import evaluate
from specc.source.constant import Array

_PLACE, _DISTANCE = np.array([1, 0, 0]), np.zeros(3, int)


def place_dependent(inputs: DecoderInputs, with_positions: bool = True) -> set[Value]:
    """Returns the values, other than activations, that may depend on places and not only on distances.

    Without `with_positions`, only places among the cache's slots count: padding moves those, and not the positions.
    """
    position = _PLACE if with_positions else _DISTANCE
    places, found = {inputs.positions: position} if inputs.positions else {}, set[Value]()
    from_mask = {inputs.mask}

    def place_of(value: Value) -> Array:
        if value.known is not None and inputs.is_length(value):
            return np.array([0, *inputs.rates(value.known.flat[-1])])
        return places.get(value, _DISTANCE)

    for node in inputs.side_nodes():
        data = [value for index, value in enumerate(node.reads) if value and not Use(node, index).is_setting]
        from_mask.update(() if from_mask.isdisjoint(data) else node.results)
        if node.op.startswith("Scatter") or (node.op.startswith("Gather") and data[0] in from_mask):
            del data[1]  # exporters copy and assign slices of a mask by indices
        elif node.op == "Gather" and not data[1].is_fixed:
            del data[0]  # how much of a table was sliced off changes no lookup
        if node.op == "CumSum" and data[0] in from_mask:
            place: Array | None = position
        elif node.op == "Range":
            place = _range_place(node, place_of(node.input()), inputs)
        else:
            place = _result_place(node, list(map(place_of, data))) if found.isdisjoint(data) else None
        if place is None or _slices_table(node):
            found.update(node.results)
        else:
            places.update(dict.fromkeys(node.results, place))
    return found | {value for value, place in places.items() if place.any()}


def mask_constants(inputs: DecoderInputs) -> set[int]:
    """Returns the whole numbers that attention's masks are made with, such as the width of a window or a chunk."""
    found = {node.attrs.get("local_window_size", 0) for node in inputs.graph}
    empty = inputs.lengths(CallSize(0, 0, 0))
    for node in inputs.side_nodes():
        if any(inputs.counts_tokens(value.dims) for value in node.results):
            numbers = (it.known for it in node.operands if it.known is not None and it.dtype in INDEX_TYPES)
            found.update(abs(evaluate(it.item(), empty)) for it in numbers if it.size == 1)
    return found


def _range_place(node: Node, start: Array, inputs: DecoderInputs) -> Array | None:
    if not inputs.counts_tokens(node.output().dims):
        return start if all(value.is_fixed for value in node.operands) else None
    if (step := node.input(2).known) is None or step != 1:
        return None
    is_over_new = inputs.rates(node.output().dims[0])[0] == 0  # so that its index starts after the cached tokens
    return np.asarray(start + _PLACE - [0, is_over_new, 0])


def _result_place(node: Node, operands: Sequence[Array]) -> Array | None:
    """Returns `None` if the result is another function of a place."""
    if not any(place.any() for place in operands):
        return _DISTANCE
    if node.op in ("Add", "Sub"):
        return np.asarray(operands[0] + operands[1] * (1 if node.op == "Add" else -1))
    if node.op in COMPARING:
        return _DISTANCE if np.array_equal(operands[0], operands[1]) else None
    is_cast = node.op in CASTING and node.output().dtype != TensorProto.BOOL
    return operands[0] if is_cast or node.op in REARRANGING | {"Expand", "Slice"} else None


def _slices_table(node: Node) -> bool:
    """Tells whether the node cuts a stored table by the text's length, unless all its diagonals are constant."""
    if node.op != "Slice" or not node.input().from_weights or all(it.constant for it in node.operands[1:]):
        return False
    if (stored := node.input().constant) is None or len(stored.shape) < 2 or min(stored.shape[-2:]) < 2:
        return True
    table = stored.array()
    return not np.array_equal(table[..., 1:, 1:], table[..., :-1, :-1])
