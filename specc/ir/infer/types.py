"""The types and shapes of one node's results."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, shape_inference

from specc.ir.graph import Node, Value
from specc.ir.infer.huawei import HUAWEI, is_huawei, is_integer_product
from specc.ir.infer.kernels import opsets_of, output_types, run_node
from specc.ir.infer.shapes import PartialShape, has_formula, symbolic_shapes
from specc.ir.infer.validate import check_node, invalid
from specc.ir.phases import MARKER
from specc.ir.schema import SPECC, schema_of
from specc.ir.write_node import write_node, write_type
from specc.layout.size import Size, evaluate, is_unwieldy
from specc.source.constant import numpy_type, onnx_type

_MOST_TRIAL_BYTES = 64 << 20
_Types = dict[str, onnx.TypeProto]


class Type(NamedTuple):
    """A tensor's element type and shape, or else the type of a sequence, a map or an optional."""

    dtype: int = onnx.TensorProto.UNDEFINED
    shape: PartialShape | None = None
    container: onnx.TypeProto | None = None


def read_type(proto: onnx.TypeProto, lengths: Callable[[str], Size | None]) -> Type:
    """`lengths` gives the size that a dimension's name stands for."""
    if not proto.HasField("tensor_type"):
        return Type(container=proto if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else lengths(d.dim_param) for d in tensor.shape.dim
    ]
    return Type(tensor.elem_type, shape if tensor.HasField("shape") else None)


def result_types(node: Node) -> list[Type]:
    """One type for each of the node's outputs."""
    check_node(node)
    if is_huawei(node):
        types = _infer_huawei(node)
    elif is_integer_product(node):
        types = [kind._replace(dtype=onnx.TensorProto.INT32) for kind in _ask_libraries(node, onnx.TensorProto.FLOAT)]
    elif node.domain != SPECC:
        types = _ask_libraries(node)
    else:  # the types of what is no collective are declared
        types = [Type(value.dtype) for value in node.operands[:1] if node.op not in ("HostCall", MARKER)]
    types += [Type()] * (len(node.writes) - len(types))
    try:
        shapes = symbolic_shapes(node)
    except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError):
        raise invalid(node, "its attributes or constant operands do not suit these shapes") from None
    for index, (kind, shape) in enumerate(zip(types, shapes, strict=False)):
        # Where a formula exists, the libraries' numbers are not to be trusted, even if it gives none.
        types[index] = kind._replace(shape=[None if is_unwieldy(length) else length for length in shape])
    return types[: len(node.writes)]


def _infer_huawei(node: Node) -> list[Type]:
    try:
        return [Type(*kind) for kind in HUAWEI[node.op].types(node)]
    except IndexError:
        raise invalid(node, "an operand has too few dimensions") from None


def _ask_libraries(node: Node, dtype: int = 0) -> list[Type]:
    """With a `dtype`, as if every operand had it."""
    # They carry names through but cannot read our sizes, so each distinct size gets a plain name.
    names: dict[Size, str] = {}

    def type_of(value: Value) -> onnx.TypeProto:
        if not value.dtype:
            return value.container or onnx.TypeProto()
        return write_type(
            dtype or value.dtype, value.sizes, lambda size: names.setdefault(size, f"specc_size_{len(names)}")
        )

    types = {value: type_of(value) for value in node.operands}
    schema = schema_of(node.op, node.opset, node.domain)
    found = _infer_standard(node, schema, types) if schema else _infer_contrib(node, types)
    sizes = {name: size for size, name in names.items()}
    results = [read_type(found[it.name], sizes.get) if it and it.name in found else Type() for it in node.writes]
    return [kind._replace(container=kind.container and _without_names(kind.container)) for kind in results]


def element_of(container: onnx.TypeProto) -> onnx.TypeProto:
    """The type inside any sequences and optionals."""
    while (field := container.WhichOneof("value")) in ("sequence_type", "optional_type"):
        container = getattr(container, field).elem_type
    return container


def _without_names(container: onnx.TypeProto) -> onnx.TypeProto:
    """The plain names mean something else to the next node."""
    for dim in (dim for dim in element_of(container).tensor_type.shape.dim if dim.dim_param):
        dim.ClearField("dim_param")
    return container


def _infer_standard(node: Node, schema: onnx.defs.OpSchema, types: Mapping[Value, onnx.TypeProto]) -> _Types:
    named = {value.name: kind for value, kind in types.items()}
    data = {value.name: value.constant.embedded() for value in types if value.constant and value.known is not None}
    imports = [helper.make_opsetid(*opset) for opset in opsets_of(node).items()]
    try:
        return shape_inference.infer_node_outputs(schema, write_node(node), named, data, opset_imports=imports)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        if not all(value.dtype or value.container for value in node.operands) or node.subgraphs:
            return {}  # the fault may be in what we could not tell it
        if "ShapeInferenceError" in str(error) and (found := _infer_by_running(node)):
            return found
        raise invalid(node, str(error).strip().splitlines()[0]) from None


def _infer_by_running(node: Node) -> _Types:
    """Exporters write what onnxruntime runs, and it takes more than ONNX allows. One trial tells types and ranks."""
    if any(not value.dtype or value.sizes is None or value.nbytes > _MOST_TRIAL_BYTES for value in node.operands):
        return {}
    feeds = {
        value: value.known
        if value.constant and value.known is not None
        else np.ones([evaluate(length) for length in value.dims], numpy_type(value.dtype))
        for value in node.operands
    }
    return {
        value.name: helper.make_tensor_type_proto(onnx_type(result.dtype), [None] * result.ndim)
        for value, result in zip(node.results, run_node(node, feeds) or [], strict=False)
        if isinstance(result, np.ndarray)
    }


def _infer_contrib(node: Node, types: Mapping[Value, onnx.TypeProto]) -> _Types:
    """onnxruntime is the judge of its own operators. Where it infers no rank, one trial tells."""
    found = output_types(node, {it: kind for it, kind in types.items() if not it.constant or it.known is None})
    ranked = {name: kind for name, kind in found.items() if kind.tensor_type.HasField("shape")}
    has_all = len(ranked) == len(node.results) or has_formula(node)
    return found if has_all else found | _infer_by_running(node) | ranked
