"""What ONNX and onnxruntime know of operators."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx
from onnx import TensorProto, defs, helper

CONTRIB = "com.microsoft"
NCHWC = "com.microsoft.nchwc"  # what onnxruntime's optimiser writes for the CPU that it runs on
SPECC = "ai.specc"

EXPERTS = "Experts"  # of the domain `ai.specc`. Only a plan has it: ranks get the nodes of its body.
MIXTURES = frozenset(["MoE", "QMoE", EXPERTS])
SMALLEST_BLOCK = 16  # of MatMulNBits
INT8_ACTIVATIONS = 4  # its `accuracy_level`
OLDEST_OPSET = 9  # that rules can write in: they need Where, which came with it


UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1 Floor Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""".split()  # noqa: SIM905
)

# The operators that only move data, each set within the next. `RESHAPING` keeps the first operand's elements in their
# order, `REARRANGING` keeps each of them once, and `MOVING` may also drop or repeat some.
RESHAPING = frozenset(["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"])
REARRANGING = RESHAPING | {"Transpose"}
MOVING = REARRANGING | {"Expand", "Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split", "Tile"}
CASTING = frozenset(["Cast", "CastLike"])
COMPARING = frozenset(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"])

# The operators that add up products of their operands' elements.
PRODUCTS = frozenset(["Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"])

# The operators whose operands all broadcast to the result's shape.
BROADCASTING = frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or PRelu Pow Sub Sum Where Xor""".split()  # noqa: SIM905
)


def normal_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


@cache
def schema_of(op: str, opset: int, domain: str = "") -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, opset, domain)
    except defs.SchemaError:
        return None


def is_unchanged(op: str, older: int, newer: int) -> bool:
    """Whether a standard operator has one definition in both opsets."""
    before, after = schema_of(op, older), schema_of(op, newer)
    return before is not None and after is not None and before.since_version == after.since_version


@cache
def input_positions(op: str, opset: int, domain: str = "") -> dict[str, int]:
    """Where the operator takes each named input. Later opsets turned many attributes into inputs."""
    schema = schema_of(op, opset, domain) or (domain not in ("", SPECC) and runtime_operators().get((domain, op)))
    return {formal.name: index for index, formal in enumerate(schema.inputs)} if schema else {}


@cache
def runtime_operators() -> dict[tuple[str, str], Any]:
    """The newest schema of every operator that onnxruntime defines, by domain and name."""
    from onnxruntime.capi import onnxruntime_pybind11_state

    schemas = sorted(onnxruntime_pybind11_state.get_all_operator_schema(), key=lambda schema: schema.since_version)
    return {(schema.domain, schema.name): schema for schema in schemas}


def is_operator(op: str, opset: int, domain: str) -> bool:
    """Tells whether ONNX or onnxruntime defines it. onnxruntime then ignores a model's function of the same name."""
    return schema_of(op, opset, domain) is not None or (domain == CONTRIB and (domain, op) in runtime_operators())


def parse_type(text: str, shape: Sequence[int | str | None] = ()) -> onnx.TypeProto:
    """Reads `seq(tensor(float))`. onnxruntime reports an unknown rank as no dimensions."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(parse_type(inner))
    if kind == "map":
        key, _, element = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), parse_type(element))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value((inner or kind).upper()), shape or None)
