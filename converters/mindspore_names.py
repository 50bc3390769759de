"""How MindSpore's `<Op>_<parameter>` corresponds to the nodes of an ONNX graph."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from specc.ir.graph import Node, Value

PerDim = TypeVar("PerDim")

# For each ONNX operator, MindSpore's names for it where they differ. The first is the one that is written.
_PRIMITIVES = {
    "MatMul": ("MatMul", "BatchMatMul", "MatMulExt", "BatchMatMulExt", "Dense"),
    "Gemm": ("MatMul", "Dense"),
    "Add": ("Add", "BiasAdd", "AddExt"),
    "Sub": ("Sub", "SubExt"),
    "Div": ("Div", "RealDiv"),
    "Conv": ("Conv2D", "Conv3D"),
    "Gather": ("Gather", "EmbeddingLookup"),
    "LayerNormalization": ("LayerNorm",),
    "RMSNormalization": ("RmsNorm",),
    "BatchNormalization": ("BatchNorm",),
    "PRelu": ("PReLU",),
}
_PASSING = ("Cast", "Identity", "Transpose")


class Reader(NamedTuple):
    """A node that works on a parameter, which reaches it as `value`."""

    node: Node
    parameter: Value
    value: Value
    order: tuple[int, ...]  # for each dimension of `value`, the parameter's

    def undone(self, dims: Sequence[PerDim]) -> list[PerDim]:
        """What is given for each dimension of `value`, in the order of the parameter's."""
        return [dims[self.order.index(dim)] for dim in range(len(dims))]


def onnx_operators(primitive: str) -> set[str]:
    return {primitive} | {op for op, names in _PRIMITIVES.items() if primitive in names}


def primitive_of(node: Node) -> str:
    names = _PRIMITIVES.get(node.op, (node.op,))
    is_second = (node.op == "MatMul" and node.output().rank > 2) or (node.op == "Conv" and node.output().rank == 5)
    return names[is_second]


def scales_a_layer_norm(reader: Reader) -> bool:
    """Whether it is the Mul of a LayerNorm that an exporter wrote out: (x - mean) / deviation * scale."""
    owners = [
        value.producer() for value in reader.node.operands if value is not reader.value and reader.node.op == "Mul"
    ]
    for op, operand in (("Div", 0), ("Sub", 1)):
        owners = [owner.input(operand).producer() for owner in owners if owner and owner.op == op]
    return any(owner and owner.op == "ReduceMean" for owner in owners)


def is_bias(reader: Reader) -> bool:
    """Whether MindSpore's layers add it with BiasAdd. An Add may be just that, so it goes by their name for one."""
    node = reader.node
    is_third = node.op in ("Gemm", "Conv") and node.has_input(2) and node.input(2) is reader.value
    return reader.value.rank == 1 and (is_third or (node.op == "Add" and reader.parameter.name.endswith("bias")))


def readers_of(parameter: Value) -> Iterator[Reader]:
    """Looks through casts and transposes, which exporters put between a weight and its layer."""
    pending = [(parameter, tuple(range(parameter.rank)))]
    for value, order in pending:
        for node in dict.fromkeys(use.node for use in value.uses()):
            if node.op not in _PASSING:
                yield Reader(node, parameter, value, order)
            elif node.op == "Transpose":
                permutation = node.parameter("perm") or range(value.rank)[::-1]
                pending.append((node.output(), tuple(order[dim] for dim in permutation)))
            else:
                pending.append((node.output(), order))
