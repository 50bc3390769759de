"""Keeping AllReduces inside a rank's segments, where the ranks share memory and onnxruntime can run them."""

from collections.abc import Set
from dataclasses import replace

import xxhash
from onnx import TensorProto

from specc.ir.collectives import Collective
from specc.ir.graph import Graph, Node
from specc.ir.schema import SPECC
from specc.ir.write_node import value_info, write_node
from specc.passes.rewrite import Editor
from specc.runtime.schedule import Transfer
from specc.runtime.transfers import read_step

SHARED = "ai.specc.shared"  # the domain of the operator in `backends/shared`


def channel_key(group: tuple[int, ...]) -> int:
    """Returns the number by which the operator finds a group's memory."""
    return xxhash.xxh3_64_intdigest(repr(group).encode()) >> 1


def inline_all_reduces(graph: Graph, rank: int, ranks: int, neighbours: Set[int]) -> dict[Node, Transfer]:
    """Replaces each sum of float32 among `neighbours` by the operator, and returns the transfer of each new node.

    onnxruntime chooses the order of independent nodes, and drops some that nothing reads. So each operator passes a
    token to the next, and the last token before a cut becomes an output.
    """
    emit, inlined, token = Editor(graph, graph.opsets | {SHARED: 1}), dict[Node, Transfer](), ""
    for node in [*(node for node in graph.nodes if node.domain == SPECC), None]:
        step = node and read_step(write_node(node), rank, ranks)
        if node and isinstance(step, Transfer) and _can_inline(step, node, neighbours):
            emit.start(node)
            token = _replace(emit, node, token or emit.constant(0, TensorProto.FLOAT), channel_key(step.group))
            inlined[emit.added[-1]] = replace(step, is_inlined=True)
        elif token:
            graph.outputs.append(emit.value(token))
            token = ""
    if inlined:
        graph.opsets[SHARED] = 1
    return inlined


def _can_inline(transfer: Transfer, node: Node, neighbours: Set[int]) -> bool:
    is_sum = (transfer.op, transfer.reduction) == (Collective.ALL_REDUCE, "sum")
    is_shared = len(transfer.group) > 1 and neighbours >= set(transfer.group)
    return is_sum and is_shared and value_info(node.output()).type.tensor_type.elem_type == TensorProto.FLOAT


def _replace(emit: Editor, node: Node, token: str, channel: int) -> str:
    """Puts the operator in the node's place, and returns its token. The result keeps the type that it has."""
    unused, passed = map(emit.value, emit.ops(2, "AllReduce", node.input().name, token, domain=SHARED, channel=channel))
    passed.dtype, passed.sizes = TensorProto.FLOAT, ()
    emit.added[-1].write(0, node.output())
    del emit.graph.values[unused.name]
    emit.graph.retire([node])
    return passed.name
