"""Lookups and scatters. Where the indexed axis is split, each rank answers for the indices in its own block."""

from collections.abc import Sequence

from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.builder import Builder
from specc.ir.graph import Node
from specc.ir.schema import CONTRIB
from specc.layout.size import Size
from specc.rules.equation import leading
from specc.rules.local import Local, zero_unless
from specc.rules.notation import dims, loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


def _own_indices(local: Local, operand: int, length: Size) -> tuple[str, str, str]:
    """The indices as int64, the same counted from the start of this rank's block of `v`, and which fall inside it."""
    emit = local.emit
    given = emit.cast(local.input(operand), local.node.input(operand).dtype, TensorProto.INT64)
    wrapped = emit.op(
        "Where", emit.op("Less", given, emit.scalar(0)), emit.op("Add", given, emit.scalar(length)), given
    )
    shifted = emit.op("Sub", wrapped, local.offset("v"))
    return given, shifted, between(emit, shifted, 0, local.size("v"))


def between(emit: Builder, indices: str, start: Size, stop: Size) -> str:
    above, below = emit.op("Greater", indices, emit.scalar(start - 1)), emit.op("Less", indices, emit.scalar(stop))
    return emit.op("And", above, below)


def _masked_indices(local: Local, operand: int, length: Size) -> tuple[str, str]:
    """Indices that are safe in this rank's block, and which of them are real."""
    emit = local.emit
    given, shifted, is_mine = _own_indices(local, operand, length)
    # An index outside the whole table stays as it is, so that it fails here as it does in the source.
    elsewhere = emit.op("Where", between(emit, given, -length, length), emit.scalar(0), given)
    return emit.op("Where", is_mine, shifted, elsewhere), is_mine


def _with_trailing(emit: Builder, mask: str, rank: int, trailing: int) -> str:
    return emit.op("Unsqueeze", mask, axes=range(rank, rank + trailing)) if trailing else mask


def look_up(local: Local, table: int = 0, indices: int = 1, axis: int = 0) -> str:
    """The entries that are in this rank's block of the loop `v`, and zeros for the others."""
    emit, node, data = local.emit, local.node, local.node.input(table)
    safe, is_mine = _masked_indices(local, indices, data.dims[axis])
    trailing = 0 if node.op == "GatherElements" else data.rank - axis - 1
    is_mine = _with_trailing(emit, is_mine, node.input(indices).rank, trailing)
    found = emit.op("Gather", local.input(table), safe) if table else local.again(local.input(), safe)[0]
    return zero_unless(emit, is_mine, found, local.result_dtype())


def _lookup(node: Node, equation: str, matrix: Sequence[str] | None = None) -> Rule:
    def localise(local: Local) -> str | Sequence[str]:
        return look_up(local, axis=local.node.axis()) if local.is_split("v") else local.again()

    reduction = "max" if node.input().dtype == TensorProto.BOOL else "sum"
    return loops(
        node,
        equation,
        reduced=["v"],
        in_blocks=["v"],
        reduction=reduction,
        moves=True,
        matrix=matrix,
        localise=localise,
    )


@rule_for("Gather")
def gather(node: Node) -> Rule:
    axis, rank, indices = node.axis(), node.input().rank, " ".join(leading(node.input(1).rank, "i"))
    data = dims(rank, {axis: "v"})
    return _lookup(node, f"{data}, {indices} -> {dims(rank, {axis: indices})}", f"{indices} {data}".split())


@rule_for("GatherBlockQuantized", CONTRIB)
def quantized_gather(node: Node) -> Rule:
    """The table is split only along the axis that is indexed, and only if its blocks run along another."""
    axis, rank, indices = node.axis(0, "gather_axis"), node.input().rank, " ".join(leading(node.input(1).rank, "i"))
    others = dict.fromkeys(range(rank), "_")
    data = dims(rank, others | {axis: "v"})

    def localise(local: Local) -> str | Sequence[str]:
        return look_up(local, axis=axis) if local.is_split("v") else local.again()

    return loops(
        node,
        f"{data}, {indices}, {data}, {data} -> {dims(rank, others | {axis: indices})}",
        broadcast=True,
        reduced=["v"] if axis != node.axis(1, "quantize_axis") else [],
        in_blocks=["v"],
        reduction="sum",
        localise=localise,
    )


@rule_for("GatherElements")
def gather_elements(node: Node) -> Rule:
    data, picked = (dims(node.input().rank, {node.axis(): word}) for word in "vi")
    return _lookup(node, f"{data}, {picked} -> {picked}")


@rule_for("GatherND")
def gather_nd(node: Node) -> Rule:
    batch, indices = node.parameter("batch_dims", 0), node.input(1).dims
    if not indices or not isinstance(depth := indices[-1], int):
        raise UnsupportedError
    shared, picked = leading(batch, "b"), leading(len(indices) - batch - 1, "i")
    rest = leading(node.input().rank - batch - depth)
    words = ([*shared, *"_" * depth, *rest], [*shared, *picked, "_"], [*shared, *picked, *rest])
    return loops(node, "{}, {} -> {}".format(*map(" ".join, words)), moves=True)


def _scatter(node: Node, equation: str, updates: Sequence[str], axis: int) -> Rule:
    """Only adding can be done by parts: of the updates, which leaves a partial sum, or of the indexed axis."""
    how, is_number = node.parameter("reduction", "none"), node.input().dtype != TensorProto.BOOL
    linear = ((0, 2),) if how in ("add", "none") and is_number else ()
    if how != "add" or not is_number:
        return loops(node, equation, whole=["v"], linear=linear)

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split("v"):
            return local.again()
        emit, data = local.emit, local.node.input()
        indices, is_mine = _masked_indices(local, 1, data.dims[axis])
        if local.node.op == "ScatterND":
            is_mine = _with_trailing(
                emit, emit.op("Squeeze", is_mine, axes=[len(updates)]), len(updates), data.rank - 1
            )
        return local.again(local.input(), indices, zero_unless(emit, is_mine, local.input(2), local.dtype()))

    return loops(
        node,
        equation,
        reduced=updates,
        in_blocks=["v"],
        reduction="sum",
        bias_operands=(0,),
        linear=linear,
        localise=localise,
        in_float32=True,
    )


@rule_for("ScatterND")
def scatter_nd(node: Node) -> Rule:
    indices = node.input(1).dims
    if not indices or not isinstance(depth := indices[-1], int):
        raise UnsupportedError
    picked, rest = leading(len(indices) - 1, "i"), leading(node.input().rank - depth)
    data = [*("v" if depth == 1 else "_" * depth), *rest]
    equation = "{0}, {1} _, {2} -> {0}".format(*map(" ".join, (data, picked, picked + rest)))
    return _scatter(node, equation, picked, 0)


@rule_for("Scatter ScatterElements")
def scatter_elements(node: Node) -> Rule:
    data, picked = (dims(node.input().rank, {node.axis(): word}) for word in "vi")
    return _scatter(node, f"{data}, {picked}, {picked} -> {data}", ["i"], node.axis())


@rule_for("TensorScatter")
def tensor_scatter(node: Node) -> Rule:
    words = dims(node.input().rank, {node.axis(-2): "_"})
    return loops(node, f"{words}, {words}, d0 -> {words}")


@rule_for("OneHot")
def one_hot(node: Node) -> Rule:
    names, axis = leading(node.input().rank), node.parameter("axis", -1) % (node.input().rank + 1)

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split("v"):
            return local.again()
        _, shifted, is_mine = _own_indices(local, 0, local.node.output().dims[axis])
        emit, indices, depth = local.emit, local.node.input(0), local.node.input(1)
        own = emit.op("Where", is_mine, shifted, emit.scalar(local.size("v")))  # past the end gives a row all off
        return local.again(
            emit.cast(own, TensorProto.INT64, indices.dtype), emit.constant(local.size("v"), depth.dtype)
        )

    return loops(
        node,
        f"{' '.join(names)}, -, - -> {' '.join([*names[:axis], 'v', *names[axis:]])}",
        free=["v"],
        in_blocks=["v"],
        matrix=[*names, "v"],
        strategy_on_result=True,
        localise=localise,
    )


@rule_for("Compress")
def compress(node: Node) -> Rule:
    if "axis" not in node.attrs:
        raise UnsupportedError
    words = dims(node.input().rank, {node.axis(): "_"})
    return loops(node, f"{words}, _ -> {words}", least=dict.fromkeys(words.split(), 1))
