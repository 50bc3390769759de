"""Mixtures of experts. Splitting the experts `e`, or the hidden features `f` of each, leaves a partial sum."""

import itertools
from collections.abc import Sequence

from specc.ir.builder import Builder
from specc.ir.graph import Graph, Node, Value
from specc.ir.routing import ROUTER_WEIGHTS, has_plain_integers, route
from specc.ir.schema import CONTRIB, EXPERTS, SPECC
from specc.ir.write_node import write_attributes
from specc.layout.size import Size, evaluate, product
from specc.rules.equation import leading
from specc.rules.indexing import between
from specc.rules.local import Local, zero_unless
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


@rule_for(EXPERTS, SPECC)
def experts(node: Node) -> Rule:
    """A rank runs the body for each expert that it has. `passes.canonicalise.experts` describes the operands."""
    rows, first_stack = node.attrs["rows"], len(node.inputs) - node.attrs["stacks"]

    def words(index: int, value: Value) -> str:
        first = "r" if index < rows else "e" if index >= first_stack else "_"
        return first + " _" * (value.rank - 1) if first != "_" or index == 0 else "-"

    def localise(local: Local) -> str:
        emit, body, dtype = local.emit, local.node.attrs["body"], node.output().dtype
        total, (zeros, *shared) = local.input(), map(local.unwidened, range(first_stack))
        for row in range(evaluate(local.size("e"))):
            weights = (local.row(index, row) for index in range(first_stack, len(node.inputs)))
            if local.dtype() == dtype:
                total = _inlined(emit, body, [total, *shared, *weights])
            else:  # each expert works in its own type, and only their sum is wider
                work = _inlined(emit, body, [zeros, *shared, *weights])
                total = emit.op("Add", total, emit.cast(work, dtype, local.dtype()))
        return total

    operands = list(itertools.starmap(words, enumerate(node.operands)))
    return loops(
        node,
        f"{', '.join(operands)} -> {operands[0]}",
        reduced=["e"],
        reduction="sum",
        features=("e", "e"),
        experts="e",
        localise=localise,
    )


def _inlined(emit: Builder, body: Graph, operands: Sequence[str]) -> str:
    names = dict(zip(body.inputs, operands, strict=True))
    names |= {value: emit.constant(value.constant.array()) for value in body.values.values() if value.constant}
    for node in body:
        names |= {value: emit.fresh(f"{emit.scope}/{node.op}") for value in node.results}
        reads, writes = ([names[value] if value else "" for value in side] for side in (node.inputs, node.writes))
        emit.node(node.op, reads, writes, node.domain, write_attributes(node))
    return names[body.outputs[0]]


@rule_for("MoE QMoE", CONTRIB)
def fused_experts(node: Node) -> Rule:
    """`f` counts whole blocks of quantized weights. The router's rows are the tokens, merged."""
    routed, is_plain = f"{'*'.join(leading(node.input().rank - 1))} _", node.op == "MoE"
    bias = 5 if is_plain else 7
    sliced = _sliced_plain(node) if is_plain else _sliced_quantized(node)
    stacks = (
        sliced.get(index) or "e" + " _" * (value.rank - 1) if value else "-" for index, value in enumerate(node.inputs)
    )
    words = [routed if index in (1, ROUTER_WEIGHTS) else word for index, word in enumerate(stacks)]

    def localise(local: Local) -> str | Sequence[str]:
        emit, indices = local.emit, range(len(local.node.inputs))
        if local.is_split("e") and not local.is_split("f"):  # whole experts work in their own type
            return _own_experts(local, list(map(local.unwidened, indices)), node.input().dtype)
        operands = list(map(local.input, indices))
        if local.is_split("f") and local.node.has_input(bias):
            operands[bias] = zero_unless(emit, local.is_first("f"), operands[bias], local.dtype(bias))
        return _own_experts(local, operands, local.dtype()) if local.is_split("e") else local.again(*operands)

    return loops(
        node,
        f"... h, {', '.join(words[1:])} -> ... h",
        reduced=["e", "f"],
        whole=["h"] if _has_plain_routing(node) else ["h", "e"],
        in_blocks=["e"],
        reduction="sum",
        features=("h", "f" if sliced else "e"),
        experts="e",
        localise=localise,
    )


def _first_layer(node: Node, hidden: Size, unit: int) -> tuple[str, int]:
    """The word for the first layer's rows, and how many of them stand together for one of `f`."""
    if node.input(2).dims[1] == hidden:
        return f"f*{unit}", unit
    return (f"2*f*{unit}", unit) if node.parameter("swiglu_fusion") == 2 else (f"f*{2 * unit}", 2 * unit)


def _sliced_plain(node: Node) -> dict[int, str]:
    """The words of the operands that have `f`. Older files give the shapes transposed, and so have none."""
    if node.input(2).dims[2] != node.input().dims[-1] or node.input(4).dims[1] != node.input().dims[-1]:
        return {}
    rows, _ = _first_layer(node, node.input(4).dims[2], 1)
    return {2: f"e {rows} _", 3: f"e {rows}", 4: "e _ f", 6: "e f _", 7: "e f"}


def _sliced_quantized(node: Node) -> dict[int, str]:
    """As `_sliced_plain`."""
    bits, width = node.parameter("expert_weight_bits", 4), node.input().dims[-1]
    if not has_plain_integers(node) or 8 % bits:
        return {}
    per_byte, (_, made, stored), has_blocks = 8 // bits, node.input(5).dims, node.input(6).rank == 3
    if made != width or node.input(2).dims[2] * per_byte != width:
        return {}
    blocks = per_byte if node.has_input(12) else 1  # that share a byte of zero points
    unit = blocks * evaluate(stored) * per_byte // evaluate(node.input(6).dims[2]) if has_blocks else per_byte
    words = {5: f"e _ f*{unit // per_byte}"} | ({6: f"e _ f*{blocks}", 12: "e _ f"} if has_blocks else {})
    first, third = _first_layer(node, stored * per_byte, unit), (f"f*{unit}", unit)
    for (weights, scales, bias, zeros), (rows, together) in (((2, 3, 4, 11), first), ((8, 9, 10, 13), third)):
        packed = f"e {rows} _" if has_blocks else f"e {rows.removesuffix(str(together))}{together // per_byte}"
        words |= {weights: f"e {rows} _", scales: f"e {rows}" + " _" * has_blocks, bias: f"e {rows}", zeros: packed}
    return words


def _has_plain_routing(node: Node) -> bool:
    """Whether `route` gives what the operator does on every provider. On the CPU, QMoE always normalises a softmax."""
    is_agreed = node.op == "MoE" or node.has_input(ROUTER_WEIGHTS) or node.parameter("normalize_routing_weights")
    return bool(is_agreed) and not node.parameter("use_sparse_mixer") and node.graph.opsets[""] >= 11


def _own_experts(local: Local, operands: Sequence[str], dtype: int) -> str:
    """Runs the operator, in `dtype`, on one row for each token that is routed to one of this rank's experts."""
    emit, (*tokens, width) = local.emit, local.operand_shape()
    weights = operands[ROUTER_WEIGHTS] if local.node.has_input(ROUTER_WEIGHTS) else ""
    chosen, shares = route(emit, local.node, operands[1], weights, local.dtype())
    own, count = emit.op("Sub", chosen, local.offset("e")), local.size("e")
    places = emit.op("Transpose", emit.op("NonZero", between(emit, own, 0, count)))
    rows = emit.reshape(operands[0], [product(tokens), width], local.operand_shape())
    rows = emit.op("Gather", rows, emit.op("Gather", places, emit.scalar(0), axis=1))
    numbers = emit.op("Unsqueeze", emit.op("GatherND", own, places), axes=[1])
    scores = emit.op("Cast", emit.op("Equal", numbers, emit.sizes(range(evaluate(count)))), to=dtype)
    stacks = ("" if index == ROUTER_WEIGHTS else operands[index] for index in range(2, len(operands)))
    (results,) = local.again(rows, scores, *stacks, k=1, normalize_routing_weights=1)
    results = emit.cast(results, dtype, local.dtype())
    results = emit.op("Mul", results, emit.op("Unsqueeze", emit.op("GatherND", shares, places), axes=[1]))
    slots = emit.filled(0, local.dtype(), [product(tokens), local.node.parameter("k", 1), width])
    total = emit.op("ReduceSum", emit.op("ScatterND", slots, places, results), axes=[1], keepdims=0)
    return emit.reshape(total, local.result_shape(), [product(tokens), width])
