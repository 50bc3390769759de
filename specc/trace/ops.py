"""`specc.ops`: every ONNX operator by its name in snake case, the collectives, and softmax cross-entropy."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from onnx import defs, numpy_helper

from specc.errors import nearest
from specc.ir.schema import schema_of
from specc.schemas import spec_pb2 as pb
from specc.source.constant import onnx_type
from specc.trace import collectives
from specc.trace.graph import OPSET, current
from specc.trace.kernels import element_type, with_kernel
from specc.trace.places import error_here
from specc.trace.sharding import LayoutLike, check_layouts, is_strategy, named_layout, shard
from specc.trace.tensor import apply, apply_for, is_number, is_traced, lift, type_of

_Strategy = Sequence[LayoutLike]
_AS_FLOAT32 = {np.dtype(np.float64): np.dtype(np.float32)}
_VECTORS = frozenset(["K", "axes", "ends", "repeats", "shape", "starts", "steps"])  # inputs where 1 stands for [1]


@dataclass(frozen=True)
class Operator:
    """Takes ONNX's inputs by position or name, and its attributes by name. `outputs` asks for optional results."""

    schema: defs.OpSchema
    strategy: _Strategy | None = None
    out_strategy: _Strategy | None = None

    def shard(self, in_strategy: _Strategy, out_strategy: _Strategy | None = None) -> "Operator":
        """This operator with a strategy, or with named layouts, for its data operands and its results."""
        return replace(self, strategy=in_strategy, out_strategy=out_strategy)

    def __call__(self, *args: Any, outputs: int | None = None, **kwargs: Any) -> Any:
        schema, trace = self.schema, current()
        if len(args) == schema.max_input + 1 and len(names := schema.attributes.keys() - kwargs.keys()) == 1:
            args, kwargs = args[:-1], kwargs | {names.pop(): args[-1]}  # as in `transpose(x, (1, 0))`
        operands = self._operands(args, kwargs)
        attributes = {name: self._attribute(name, value) for name, value in kwargs.items()}
        if outputs is None and schema.name == "Split":
            outputs = kwargs.get("num_outputs") or len(operands[-1])
        operands, narrow = with_kernel(schema.name, operands)
        if schema.name == "Relu" and operands[0].dtype == np.int64:  # no wider type holds it
            results = [apply("Max", operands[0], np.int64(0))]
        else:
            results = apply_for(outputs or schema.min_output, schema.name, operands, attributes)
        keys = _annotation(self.strategy, "strategy", "inputs") | _annotation(
            self.out_strategy, "out_strategy", "outputs"
        )
        if keys:
            trace.annotate(results[0].value.name, **keys)
        results = [lift(result, narrow.get(index)) for index, result in enumerate(results)]
        return results[0] if len(results) == 1 else tuple(results)

    def _operands(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Takes the inputs out of `kwargs`. Python's numbers and lists get the dtype that the operator needs."""
        formals = self.schema.inputs
        is_variadic = len(formals) == 1 and self.schema.max_input > 1
        if is_variadic and len(args) == 1 and isinstance(args[0], tuple | list):
            args = args[0]  # as in `concat([a, b], axis=0)`
        given = [*args, *(kwargs.pop(formal.name, None) for formal in formals[len(args) :])]
        if len(given) > self.schema.max_input:
            raise TypeError(
                f"{self.schema.name} takes the inputs {[formal.name for formal in formals]}, and attributes by name"
            )
        while given and given[-1] is None:
            given.pop()
        slots = [(value, formals[min(index, len(formals) - 1)]) for index, value in enumerate(given)]
        bound = {formal.type_str: type_of(value) for value, formal in slots if _has_type(value)}
        return [_operand(value, formal, bound.get(formal.type_str)) for value, formal in slots]

    def _attribute(self, name: str, value: Any) -> Any:
        if (formal := self.schema.attributes.get(name)) is None:
            known = [*self.schema.attributes, *(each.name for each in self.schema.inputs)]
            raise TypeError(f'{self.schema.name} has no attribute or further input "{name}"; {nearest(name, known)}')
        kinds = defs.OpSchema.AttrType
        if isinstance(value, type | np.dtype) or (isinstance(value, str) and formal.type == kinds.INT):
            return onnx_type(np.dtype(value))
        if value is None or formal.type not in (kinds.TENSOR, kinds.FLOAT, kinds.FLOATS, kinds.INT, kinds.INTS):
            return value
        if formal.type == kinds.TENSOR:
            return numpy_helper.from_array(np.asarray(value))
        dtype = np.float64 if formal.type in (kinds.FLOAT, kinds.FLOATS) else np.int64
        return np.asarray(value).astype(dtype, casting="same_kind").tolist()

    def __repr__(self) -> str:
        return f"<ONNX operator {self.schema.name}>"


def _has_type(value: Any) -> bool:
    return not is_number(value) and (isinstance(value, np.ndarray | np.generic) or is_traced(value))


def _operand(value: Any, formal: Any, bound: np.dtype[Any] | None) -> Any:
    """`bound` is the dtype of another input that must have the same."""
    if formal.name in _VECTORS and type(value) is int:
        value = [value]
    return value if value is None or _has_type(value) else lift(value, bound or _default(value, formal))


def _default(value: Any, formal: Any) -> np.dtype[Any]:
    """The input's only type, or else int64 or float32."""
    if len(formal.types) == 1 and (name := min(formal.types)).startswith("tensor("):
        return element_type(name)
    dtype = type_of(value)
    return _AS_FLOAT32.get(dtype, dtype)


def _annotation(given: _Strategy | None, counted: str, named: str) -> dict[str, Any]:
    """The spec's key for it is `counted` if it is a strategy, and `named` if it names mesh axes."""
    if given is None:
        return {}
    check_layouts(given, counted, "tensor")
    if all(map(is_strategy, given)):
        return {counted: pb.Strategy(operands=[pb.Strategy.Cuts(pieces=pieces) for pieces in given])}
    if any(layout is None or (layout and is_strategy(layout)) for layout in given):
        raise TypeError(
            f"{counted} gives every tensor its numbers of pieces, or every tensor its mesh axes; got {given!r}"
        )
    return {named: pb.Layouts(layouts=map(named_layout, given))}


@dataclass(frozen=True)
class Composite:
    """An operator that is a function of others."""

    function: Callable[..., Any]

    def shard(self, in_strategy: _Strategy, out_strategy: _Strategy | None = None) -> Callable[..., Any]:
        return shard(self.function, in_strategy, out_strategy)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def softmax_cross_entropy(logits: Any, labels: Any) -> Any:
    """Each row's loss. `labels` are one-hot, or any probabilities, over the last dimension."""
    logits = lift(logits)
    labels = lift(labels, logits.dtype)
    if labels.shape != logits.shape:
        raise error_here(f"the labels are {labels.shape}, but must be one-hot, in the logits' shape {logits.shape}")
    # A class that is masked with -inf, and is not the label, adds nothing.
    return -np.where(labels == 0, 0, labels * apply("LogSoftmax", logits, axis=-1)).sum(-1)


@cache
def _operators() -> dict[str, Operator]:
    schemas = (schema_of(schema.name, OPSET) for schema in defs.get_all_schemas() if not schema.domain)
    return {schema.name.lower(): Operator(schema) for schema in schemas if schema and not schema.deprecated}


class Operators:
    """Underscores and case do not count: `matmul`, `mat_mul` and `MatMul` are one operator."""

    all_gather = staticmethod(collectives.all_gather)
    all_reduce = staticmethod(collectives.all_reduce)
    all_to_all = staticmethod(collectives.all_to_all)
    reduce_scatter = staticmethod(collectives.reduce_scatter)
    softmax_cross_entropy = Composite(softmax_cross_entropy)

    def __getattr__(self, name: str) -> Operator:
        if name.startswith("_") or (found := _operators().get(name.replace("_", "").lower())) is None:
            raise AttributeError(f'opset {OPSET} of ONNX has no operator "{name}"; {nearest(name, dir(self))}')
        return found

    def __dir__(self) -> list[str]:
        names = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", each.schema.name).lower() for each in _operators().values())
        return [*names, *(name for name in vars(Operators) if not name.startswith("_"))]


ops = Operators()
