"""Computing at compile time the small tensors that shapes are made of, with symbols among their elements."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from specc.errors import UndecidableError, UnsupportedError
from specc.ir.graph import INDEX_TYPES, Node, is_small
from specc.ir.infer.kernels import run_node
from specc.ir.infer.shapes import clamped, windows
from specc.ir.infer.types import Type
from specc.ir.schema import RESHAPING, SPECC
from specc.layout.size import Size, at_least, floor_divide, is_static, is_unwieldy, maximum, minimum, product
from specc.source.constant import Array, numpy_type
from specc.source.seeds import RANDOM


def known_results(node: Node, types: Sequence[Type]) -> list[Array] | None:
    """The node's results, if they are small and certain."""
    if node.op in RANDOM or node.domain == SPECC or not types or not all(is_small(*kind[:2]) for kind in types):
        return None
    known = node.input().known if node.op == "CastLike" and types[0].dtype in INDEX_TYPES else None
    if known is not None and known.dtype.kind in "iuf" and np.all(np.abs(known) < 2**31):
        return [known.astype(numpy_type(types[0].dtype))]  # exporters cast a Range's bounds to a length's type
    reads_only_shape = node.op in ("Shape", "Size") and node.input().sizes is not None
    if not reads_only_shape and any(value.known is None for value in node.operands):
        return None
    if reads_only_shape or _is_index_arithmetic(node, types[0]):
        try:
            return [_fold_sizes(node, types[0])]
        except (UnsupportedError, IndexError, ValueError, TypeError, OverflowError):
            pass  # left to onnxruntime, now or at run time, which also reports what is wrong with it
    # A Loop may never end.
    return run_node(node) if all(value.constant for value in node.operands) and not node.subgraphs else None


def _is_index_arithmetic(node: Node, result: Type) -> bool:
    dtypes = [result.dtype, *(value.dtype for value in node.operands)]
    return not node.domain and node.op in _ON_SIZES and all(t in (*INDEX_TYPES, TensorProto.BOOL) for t in dtypes)


def _fold_sizes(node: Node, result: Type) -> Array:
    operands = [value.known.astype(object) for value in node.operands if value.known is not None]
    elements = np.asarray(_ON_SIZES[node.op](node, *operands), object)
    shape: Any = result.shape
    elements = np.broadcast_to(elements, shape) if node.op in ("Expand", "ConstantOfShape") else elements.reshape(shape)
    if is_static(elements.flat):
        return elements.astype(numpy_type(result.dtype))
    if result.dtype not in INDEX_TYPES or any(map(is_unwieldy, elements.flat)):
        raise UndecidableError
    return elements


def _each(function: Callable[[Size, Size], object]) -> Callable[..., Any]:
    return lambda _, left, right: np.frompyfunc(function, 2, 1)(left, right)


def _less(left: Size, right: Size) -> bool:
    if at_least(right, left + 1) or at_least(left, right):
        return not at_least(left, right)
    raise UndecidableError


def _equal(left: Size, right: Size) -> bool:
    if left == right or at_least(left, right + 1) or at_least(right, left + 1):
        return left == right
    raise UndecidableError


def _divide(left: Size, right: Size) -> Size:
    if not (at_least(left, 0) and at_least(right, 0)):
        raise UndecidableError  # ONNX rounds towards zero
    return floor_divide(left, right)


def _slice(node: Node, data: Array, *_: Array) -> Array:
    for dim, window in windows(node).items():
        data = data.take(np.array(range(*clamped(window, data.shape[dim])), np.int64), dim)  # type: ignore[arg-type]
    return data


def _same(_: Node, data: Array, *__: Array) -> Array:
    return data


_ON_SIZES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*RESHAPING, "Cast", "Expand"], _same),
    "Abs": lambda _, x: np.frompyfunc(lambda n: n if at_least(n, 0) else maximum(n, -n), 1, 1)(x),
    "Add": _each(operator.add),
    "Concat": lambda node, *parts: np.concatenate(parts, node.axis()),
    "ConstantOfShape": lambda node, _: onnx.numpy_helper.to_array(node.attrs["value"]).item(),
    "Div": _each(_divide),
    "Equal": _each(_equal),
    "Gather": lambda node, data, indices: np.take(data, indices.astype(np.int64), node.axis()),
    "Greater": _each(lambda left, right: _less(right, left)),
    "Less": _each(_less),
    "Max": _each(maximum),
    "Min": _each(minimum),
    "Mod": _each(lambda left, right: left - right * _divide(left, right)),
    "Mul": _each(operator.mul),
    "Neg": lambda _, x: x * -1,
    "ReduceProd": lambda _, x, *axes: product(x.flat),  # the result's shape refuses any but a full reduction
    "Shape": lambda node, *_: node.input().dims[node.attrs.get("start", 0) : node.attrs.get("end")],
    "Size": lambda node, *_: product(node.input().dims),
    "Slice": _slice,
    "Sub": _each(operator.sub),
    "Transpose": lambda node, data: data.transpose(node.attrs.get("perm")),
    "Where": lambda _, condition, left, right: np.where(condition.astype(bool), left, right),
}
