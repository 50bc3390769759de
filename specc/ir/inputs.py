"""A model's inputs, with their defaults and the dimensions and values that the user bound."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx

from specc.errors import Faults, SpeccError, nearest
from specc.ir.graph import SETTINGS, Value
from specc.ir.infer.types import read_type
from specc.ir.input_shape import dims_of_shapes
from specc.ir.schema import input_positions, normal_domain
from specc.layout.size import Size, shape_text, symbol
from specc.source.constant import Array, numpy_type

# Exporters write these for a length that has no name, so two of them need not be equal.
_NO_NAMES = frozenset(["", "?", "None", "-1"])
_FIRST_IR_WITH_DEFAULTS = 4


def declared_inputs(graph: onnx.GraphProto, dims: Mapping[str, Size]) -> list[Value]:
    """The inputs that a caller must give. A dimension with no name is called after its place: `x.0`."""
    names: set[str] = set()

    def length(*known_as: str) -> Size:
        names.update(known_as)
        return next((dims[name] for name in known_as if name in dims), symbol(known_as[0]))

    inputs = []
    for info in _required(graph):
        kind = read_type(info.type, lambda _: None)
        if not kind.dtype and kind.container is None:
            raise SpeccError(f'the input "{info.name}" has no type')
        if kind.dtype and kind.shape is None and (rank := _rank_given(info.name, dims)):
            kind = kind._replace(shape=[length(f"{info.name}.{dim}") for dim in range(rank)])
        shape = kind.shape and [length(*names_of(info, d)) if n is None else n for d, n in enumerate(kind.shape)]
        inputs.append(Value(info.name, kind.dtype, None if shape is None else tuple(shape), kind.container))  # type: ignore[arg-type]
    faults = Faults()
    for name in sorted(dims.keys() - names):
        faults.add(SpeccError(f'no input has a symbolic dimension "{name}"', nearest(name, names)))
    faults.raise_any()
    return inputs


def names_of(info: onnx.ValueInfoProto, dim: int) -> list[str]:
    """What binds a symbolic dimension: its name, or else its place and then the placeholder that it has."""
    written = info.type.tensor_type.shape.dim[dim].dim_param
    return [f"{info.name}.{dim}", *filter(None, [written])] if written in _NO_NAMES else [written]


def _required(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer} | {sparse.values.name for sparse in graph.sparse_initializer}
    return [info for info in graph.input if info.name not in stored]


def _rank_given(name: str, dims: Mapping[str, Size]) -> int:
    """An input of unknown rank has as many dimensions as are bound."""
    return next(rank for rank in itertools.count() if f"{name}.{rank}" not in dims)


def default_inputs(model: onnx.ModelProto) -> list[str]:
    """The inputs that have a stored value, which a caller may replace."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return [
        info.name for info in model.graph.input if info.name in stored and model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    ]


def settings(nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> set[str]:
    """The values whose elements decide a shape or a branch, however indirectly."""
    producers, pending = {}, []
    for node in nodes:
        producers.update(dict.fromkeys(node.output, node))
        domain = normal_domain(node.domain)
        positions = input_positions(node.op_type, opsets.get(domain, 1), domain)
        pending += [name for key, at in positions.items() if key in SETTINGS for name in node.input[at : at + 1]]
        pending += node.input if node.op_type == "ConstantOfShape" else ()
    found: set[str] = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            if name in producers and producers[name].op_type not in ("Shape", "Size"):
                pending += producers[name].input
    return found


def bound_dims(
    graph: onnx.GraphProto, dims: Mapping[str, int] | None, shapes: Mapping[str, Sequence[int]] | None
) -> dict[str, int]:
    """What `--dim` and `--input-shape` together bind in a model."""
    inputs = {
        value.name: None if value.sizes is None else [n if isinstance(n, int) else str(n) for n in value.sizes]
        for value in (declared_inputs(graph, {}) if shapes else ())
        if value.dtype
    }
    return dims_of_shapes(shapes or {}, inputs, dims or {})


def fixed_arrays(model: onnx.ModelProto, fix: Mapping[str, str], dims: Mapping[str, Size]) -> dict[str, Array]:
    """The constants that `--fix` asks for, in place of inputs or of their defaults."""
    inputs = {value.name: value for value in (declared_inputs(model.graph, dims) if fix else ())}
    defaults = set(default_inputs(model)) & fix.keys()
    inputs |= {t.name: Value(t.name, t.data_type, tuple(t.dims)) for t in model.graph.initializer if t.name in defaults}
    return {name: _fixed_array(name, text, inputs) for name, text in fix.items()}


def _fixed_array(name: str, text: str, inputs: Mapping[str, Value]) -> Array:
    """One number fills a static shape."""
    if name not in inputs:
        raise SpeccError(f'cannot fix "{name}": the model has no such input', nearest(name, inputs))
    value = inputs[name]
    try:
        given = np.asarray(json.loads(text.lower()))
        array = given.astype(numpy_type(value.dtype))
        if array.dtype.kind in "biu" and not np.array_equal(array, given):
            raise ValueError
        if value.sizes is None:
            return array
        lengths = array.shape if array.ndim == value.rank else (1,) * value.rank
        shape = [want if isinstance(want, int) else have for want, have in zip(value.dims, lengths, strict=True)]
        return np.array(np.broadcast_to(array, shape))
    except (ValueError, TypeError, KeyError, OverflowError):
        raise SpeccError(
            f'cannot fix "{name}" to {text}',
            f"it is {value.type_name} {shape_text(value.sizes)}; give a number, true, false, or nested lists of them",
        ) from None
