"""Making the quantisation blocks of MatMulNBits smaller, so that the ranks can split its input features evenly.

Zero points share bytes, so they are unpacked until each rank has its own. And blocks that straddle the heads of the
attention before them are made smaller, which repeats their scales.
"""

import math

import numpy as np
from onnx import TensorProto

from specc.errors import warn
from specc.ir.derived import BitFields, MappedRows
from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import INT8_ACTIVATIONS, SMALLEST_BLOCK
from specc.layout.size import evaluate
from specc.passes.rewrite import Editor, rewrite
from specc.source.constant import Constant


def free_quantized_blocks(graph: Graph) -> bool:
    return graph.tensor_ranks > 1 and rewrite(graph, _freed, ops={"MatMulNBits"})


def _freed(emit: Editor, node: Node) -> list[str] | None:
    if node.has_input(4) or node.attrs.get("weight_prepacked"):
        return None
    stored = {index: node.input(index).constant for index in (1, 2, 3) if node.has_input(index)}
    (rows, length, block), bits = (node.attrs[name] for name in ("N", "K", "block_size")), node.attrs.get("bits", 4)
    is_fixed = not emit.graph.kept.isdisjoint([node, *node.operands[1:]]) or {*emit.graph.defaults} & {*node.operands}
    if is_fixed or length % block or 8 % bits or not rows:
        return None
    repeats, is_packed = _repeats(node, length // block), 3 in stored and node.input(3).dtype == TensorProto.UINT8
    if None in stored.values() or (repeats == 1 and not (is_packed and bits < 8)):
        return None
    if repeats > 1 and node.attrs.get("accuracy_level") == INT8_ACTIVATIONS:
        warn(
            f"so that heads can be split, attention's result is rounded to 8 bits in blocks of {block // repeats}, "
            f"not {block}; that moves the outputs as much as the rounding does"
        )
    shape = rows, length // block * repeats

    def freed(index: int, constant: Constant) -> Constant:
        if index == 1:
            return MappedRows(constant, [*shape, block * bits // 8 // repeats], np.asarray)
        if index == 3 and is_packed:
            return BitFields(constant, shape, bits, repeats)
        return MappedRows(constant, shape, lambda scales: scales.repeat(repeats, 1))

    weights = [
        emit.weight(f"{node.input(at).name}/blocks", freed(at, it)) if repeats > 1 or at == 3 else node.input(at).name
        for at, it in stored.items()
        if it
    ]
    return emit.again(node, node.input().name, *weights, label="blocks", block_size=block // repeats)


def _repeats(node: Node, blocks: int) -> int:
    """Into how many each block must be divided, for the ranks to share the heads as far as those allow."""
    groups = _groups(node.input())
    wanted = math.gcd(groups, node.graph.tensor_ranks)
    wanted = groups if math.gcd(groups, blocks) == 1 == wanted else wanted
    repeats = wanted // math.gcd(wanted, blocks)
    smaller, rest = divmod(node.attrs["block_size"], repeats)
    return repeats if smaller >= SMALLEST_BLOCK and not rest else 1


def _groups(value: Value) -> int:
    """The KV heads of the attention that gives the value, or its heads where the graph does not say."""
    node = value.producer()
    if node and node.op.endswith("Attention"):
        return int(node.attrs.get("kv_num_heads", node.attrs.get("num_heads", 1)))
    if node and node.op == "Reshape" and node.input().rank == value.rank + 1:
        return evaluate(node.input().dims[-2])
    return 1
