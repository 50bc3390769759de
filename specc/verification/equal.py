"""What it means for a result to equal its reference."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from specc.ir.graph import HALVES
from specc.layout.size import shape_text
from specc.runtime.backend import HostValue
from specc.source.constant import Array, limits_of
from specc.source.walk import all_nodes, every_node, node_tensors

HALF_TOLERANCE = 1e-2  # where anything is computed in 16 bits
ROUNDINGS = 10  # how many times the effect of one rounding an output may be off by
NEAR_ZERO = 1e-3  # beside 1, or beside the tensors that an output comes from

_MASK = 1e30  # beyond it a number stands for infinity, as in an attention mask
_LEAST_MASK = 9e3  # exporters also mask with -1e4, -65504 and -1e9
_MASK_GAP = 100  # times all that is not masked
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_BLOCK = 1 << 20


class Gap(NamedTuple):
    """How far a result is from its reference.

    `error` is relative to the reference's largest value. `cause` is empty where the two are equal.
    """

    error: float
    cause: str = ""


def default_tolerance(model: onnx.ModelProto) -> float:
    graph = model.graph
    nodes = every_node(model)
    types = {tensor.data_type for tensor in (*graph.initializer, *node_tensors(nodes))}
    types.update(info.type.tensor_type.elem_type for info in (*graph.input, *graph.output))
    types.update(a.i for node in all_nodes(nodes) for a in node.attribute if a.name in _TYPE_ATTRIBUTES)
    return HALF_TOLERANCE if types & HALVES else 1e-4


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def scale_of(reference: HostValue) -> float:
    """What the tolerance is a share of: the largest value that is no mask, or 1 where those are all zeros."""
    if not isinstance(reference, np.ndarray) or not is_float(reference):
        return 1.0
    ceiling = _MASK
    while (largest := _largest(reference, ceiling)) >= _LEAST_MASK:
        # Masks stand alike, far above the rest. Some are added twice, so there can be several levels.
        level = largest * (1 - 1 / _MASK_GAP)
        while (rest := _largest(reference, level)) >= _LEAST_MASK and _is_multiple(largest, rest):
            level = rest * (1 - 1 / _MASK_GAP)
        if rest * _MASK_GAP > level or not _has_any(reference, level):
            break
        ceiling = level
    return largest or 1.0


def _largest(array: Array, ceiling: float) -> float:
    return float(max((np.max(it, where=it <= ceiling, initial=0) for it in map(np.abs, _blocks(array))), default=0))


def _has_any(array: Array, ceiling: float) -> bool:
    return any((np.abs(block) <= ceiling).any() for block in _blocks(array))


def _is_multiple(larger: float, smaller: float) -> bool:
    return any(abs(larger / smaller - ratio) < 1 / _MASK_GAP for ratio in (1.5, 2, 3))


def is_constant(value: HostValue) -> bool:
    """Whether it shows next to nothing: it is empty, a single zero, or has one value apart from NaN and infinities."""
    if not isinstance(value, np.ndarray):
        return False
    plain = value[np.isfinite(value)] if is_float(value) else value.ravel()
    if value.size == 1 and plain.size:
        return is_float(value) and not plain.any()
    return bool((plain == plain[:1]).all())


def gap(got: HostValue, want: HostValue, tolerance: float, scale: float | None = None) -> Gap:
    """Give the `scale` of the whole tensor where `want` is a piece of it."""
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        gaps = [gap(*pair, tolerance) for pair in zip(got, want, strict=True)]
        return max(gaps, key=lambda found: (bool(found.cause), found.error), default=Gap(0))
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        return gap(np.array([got[key] for key in want]), np.array(list(want.values())), tolerance)
    if _form(got) != _form(want) or isinstance(want, dict):
        return Gap(math.inf, f"it is {_form(got)}, not {_form(want)}")
    if want is None:
        return Gap(0)
    if is_float(want):
        return _float_gap(got, want, tolerance, scale or scale_of(want))
    unequal = np.flatnonzero(got != want)
    if not unequal.size:
        return Gap(0)
    return Gap(math.inf, f"{unequal.size} of {want.size} elements differ; {_example(got, want, int(unequal[0]))}")


def is_rounding(error: float, moved: float) -> bool:
    """Tells whether rounding can explain an error, given how far one rounding has `moved` the source's own result."""
    return error <= ROUNDINGS * moved < math.inf


def distance(first: Array, second: Array) -> float:
    """The largest difference between ordinary numbers in the same place."""
    with np.errstate(invalid="ignore"):
        pairs = zip(_blocks(first), _blocks(second), strict=True)
        return max((_largest(a - b, _MASK) for a, b in pairs), default=0.0)


def epsilon_of(array: Array) -> float:
    return float(limits_of(array.dtype).eps)


def tiniest_of(array: Array) -> float:
    """The least normal number, below which kernels may flush to zero."""
    return float(limits_of(array.dtype).tiny)


def nudged(value: HostValue, steps: Array | int) -> HostValue:
    """A float tensor moved by `steps` in its last bit. A whole number may be a mask or a size, and stays."""
    if not isinstance(value, np.ndarray) or not is_float(value):
        return value
    wide = value.astype(np.float64)
    return np.asarray(wide * (1 + steps * (wide != wide.round()) * epsilon_of(value)), value.dtype)


def _float_gap(got: Array, want: Array, tolerance: float, scale: float) -> Gap:
    worst, where = 0.0, 0
    for index, (have, need) in enumerate(zip(_blocks(got), _blocks(want), strict=True)):
        special, start = ~(np.abs(need) <= _MASK), index * _BLOCK
        misplaced = special == (np.abs(have) <= _MASK)
        misplaced[special] |= ~np.isclose(have[special], need[special], rtol=tolerance, atol=0, equal_nan=True)
        if misplaced.any():
            example = _example(got, want, start + int(misplaced.argmax()))
            return Gap(math.inf, f"a NaN, an infinity or a mask value is out of place; {example}")
        apart = np.abs(np.subtract(have, need, where=~special, out=np.zeros_like(need)))
        apart *= scale / np.fmax(np.abs(need), scale).clip(max=_MASK)  # a mask is measured by its own size
        worst, where = max((worst, where), (float(apart.max()), start + int(apart.argmax())))
    error = worst / scale
    if error <= tolerance:
        return Gap(error)
    return Gap(error, f"it is off by {error:.2g} of the largest reference value; {_example(got, want, where)}")


def _blocks(array: Array) -> Iterator[Array]:
    """In float64, a little at a time: logits can be most of the memory."""
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK].astype(np.float64) for start in range(0, flat.size, _BLOCK))


def _form(value: HostValue) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {shape_text(value.shape)}"
    if isinstance(value, dict):
        return f"a map of {list(value)[:8]}"
    return "empty" if value is None else f"a sequence of {len(value)}"


def _example(got: Array, want: Array, position: int) -> str:
    index = shape_text(map(int, np.unravel_index(position, want.shape)))
    return f"at {index} it has {got.flat[position]!s} for {want.flat[position]!s}"
