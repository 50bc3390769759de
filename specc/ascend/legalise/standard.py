"""Standard operators that ATC's parsers refuse or misread in some form."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.schema import RESHAPING
from specc.passes.decompose.registry import DECOMPOSITIONS, register
from specc.passes.opset import CONVERSIONS, convert, is_training
from specc.passes.rewrite import Editor, is_empty, lengths
from specc.source.seeds import RANDOM

_PLAIN_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
_MAPPED_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")


RULES = DECOMPOSITIONS | CONVERSIONS
rule = partial(register, RULES)


@rule(*RESHAPING)
def _reshape(emit: Editor, node: Node) -> str | list[str]:
    if node.input().container:
        return convert(emit, node)
    return emit.reshape(node.input().name, node.output().dims, node.input().dims)


@rule("Transpose")
def _transpose(emit: Editor, node: Node) -> str:
    return emit.transpose(node.input().name, node.attrs.get("perm", range(node.input().rank)[::-1]))


@rule("Concat")
def _concat(emit: Editor, node: Node) -> str | list[str]:
    parts = [value.name for value in node.operands if not is_empty(value)]
    return parts[0] if len(parts) == 1 else convert(emit, node, parts, axis=node.axis())


@rule("Split")
def _split(emit: Editor, node: Node) -> list[str]:
    axis = node.axis()
    parts = [value for value in node.results if not is_empty(value)]
    sizes = [lengths(value)[axis] for value in parts]
    pieces = iter(emit.ops(len(parts), "Split", node.input().name, axis=axis, split=sizes))
    return [next(pieces) if value in parts else "" for value in node.writes]


@rule(*_PLAIN_REDUCTIONS, *_MAPPED_REDUCTIONS)
def _reduce(emit: Editor, node: Node) -> str:
    """ATC may misread absent axes, and ignores `noop_with_empty_axes`."""
    value, axes = node.input(), node.parameter("axes")
    dtype = TensorProto.INT32 if value.dtype == TensorProto.BOOL else value.dtype
    x = emit.cast(value.name, value.dtype, dtype)
    if not axes and (node.attrs.get("noop_with_empty_axes") or not value.rank):
        result = emit.op(node.op, emit.reshape(x, [1, *value.dims]), axes=[0], keepdims=0)
    else:
        axes = [axis % value.rank for axis in axes or range(value.rank)]
        result = emit.op(node.op, x, axes=axes, keepdims=node.attrs.get("keepdims", 1))
    return emit.cast(result, dtype, value.dtype)


@rule("ArgMax", "ArgMin")
def _arg_extreme(emit: Editor, node: Node) -> str | list[str]:
    if not node.attrs.get("select_last_index"):
        return convert(emit, node)
    length = lengths(node.input())[node.axis()]
    mirrored = emit.op("Gather", node.input().name, emit.sizes(range(length)[::-1]), axis=node.axis())
    return emit.op("Sub", emit.scalar(length - 1), *convert(emit, node, [mirrored], select_last_index=None))


@rule("Gemm")
def _gemm(emit: Editor, node: Node) -> str | list[str]:
    """ATC does not apply `alpha` where there is no C."""
    alpha = node.attrs.get("alpha", 1.0)
    if node.has_input(2) or alpha == 1:
        return convert(emit, node)
    (product,) = convert(emit, node, alpha=1.0)
    return emit.times(product, node.input(), alpha)


@rule("GatherND")
def _gather_nd(emit: Editor, node: Node) -> list[str]:
    """ATC has no `batch_dims`, so the batch's coordinates join the indices."""
    batch_dims, shape = node.attrs.get("batch_dims", 0), lengths(node.input(1))
    if not batch_dims:
        return convert(emit, node)
    batch = emit.constant(np.stack(list(np.indices(shape[:-1], np.int64)[:batch_dims]), -1))
    indices = emit.op("Concat", batch, node.input(1).name, axis=len(shape) - 1)
    return convert(emit, node, [node.input().name, indices], batch_dims=None)


@rule("ScatterND")
def _scatter_nd(emit: Editor, node: Node) -> list[str]:
    if node.attrs.get("reduction") == "mul":
        raise UnsupportedError("has reduction=mul, which ATC refuses")
    return convert(emit, node)


def int64_indices(emit: Editor, node: Node) -> list[str] | None:
    """ATC's parsers give these int32 indices, whatever the model declares."""
    if node.op not in ("ArgMin", "TopK") or not node.results[-1].is_read:
        return None
    *values, indices = emit.again(node)
    return [*values, emit.op("Cast", indices, to=TensorProto.INT64)]


@rule("MatMul")
def _matmul(emit: Editor, node: Node) -> str | list[str]:
    """An outer product, as of positions and frequencies, needs no matrix unit, which on some chips has only float16."""
    left, right = node.operands
    if min(left.rank, right.rank) > 1 and left.dims[-1] == 1:
        return emit.op("Mul", left.name, right.name)
    return convert(emit, node)


@rule("LSTM", "GRU")
def _recurrent(emit: Editor, node: Node) -> list[str]:
    """ATC's parsers pass on only the direction and the size. A GRU's kernel resets after its linear layer."""
    directions = 2 if node.attrs.get("direction") == "bidirectional" else 1
    usual = ["sigmoid", "tanh", "tanh"][: 3 if node.op == "LSTM" else 2] * directions
    differs = {
        "layout": node.attrs.get("layout"),
        "activations": [name.lower() for name in node.attrs.get("activations", usual)] != usual,
        "clip": "clip" in node.attrs,
        "input_forget": node.attrs.get("input_forget"),
        "linear_before_reset=0": node.op == "GRU" and not node.attrs.get("linear_before_reset"),
    }
    if dropped := [name for name, is_set in differs.items() if is_set]:
        raise UnsupportedError(f"has {dropped[0]}, which ATC would drop without a word")
    return convert(emit, node)


@rule("TopK")
def _top_k(emit: Editor, node: Node) -> list[str]:
    return convert(emit, node, k=None, K=[lengths(node.output())[node.axis(-1)]])


@rule("DepthToSpace", "SpaceToDepth")
def _move_blocks(emit: Editor, node: Node) -> str | list[str]:
    return node.input().name if node.attrs["blocksize"] == 1 else convert(emit, node)


@rule(*RANDOM)
def _random(emit: Editor, node: Node) -> str | Sequence[str] | None:
    """The host draws random numbers, so that seeds mean what they do in the bundle and ranks agree where they must."""
    if node.op == "Dropout" and not is_training(node):
        return CONVERSIONS["", node.op](emit, node)
    raise UnsupportedError("draws random numbers, and a seed in an OM model would not give onnxruntime's")


@rule("Mod")
def _mod(emit: Editor, node: Node) -> list[str]:
    if "float" in node.input().type_name and not node.attrs.get("fmod"):
        raise UnsupportedError("takes floats with fmod=0, which no opset of ATC's has")
    return convert(emit, node)
