"""How much a rank holds of a value, and how much it computes, reads and writes for a node."""

import math
from collections.abc import Mapping

from specc.cost.hardware import Work
from specc.ir.graph import Node, Value
from specc.ir.infer.recurrence import delta_net_heads, linear_attention_heads
from specc.ir.schema import MIXTURES
from specc.layout.layout import Layout
from specc.layout.size import Shape, evaluate, product
from specc.rules.rule import Kind, Rule, widened
from specc.source.constant import bits_of


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_VIEWS = _ops("Dropout Flatten Identity Reshape Shape Size Squeeze Unsqueeze")
_READ_WHAT_THEY_GIVE = _ops("EmbedLayerNormalization Gather GatherBlockQuantized GatherElements GatherND Slice")
_FUNCTIONS = _ops(
    "BiasGelu Cos Elu Erf Exp FastGelu Gelu Log LogSoftmax Mish QuickGelu Selu Sigmoid Sin Softmax Softplus Swish Tanh"
    " GroupNormalization InstanceNormalization LayerNormalization RMSNormalization SimplifiedLayerNormalization"
    " GatedRMSNorm LinearAttentionGate SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
_RECURRENCES = {"GatedDeltaNet": delta_net_heads, "LinearAttention": linear_attention_heads}
_PRODUCTS_A_TOKEN = 3  # with a recurrence's state: by the key, for the update, and by the query


def copying(size: float) -> Work:
    """A kernel that reads and writes that many bytes."""
    return Work(kernels=1, bytes=2 * size)


class WorkCounter:
    """Counts bytes and operations at given lengths. A symbol that is left out has its assumed length."""

    def __init__(self, lengths: Mapping[str, int] | None = None) -> None:
        self.lengths = lengths
        self._elements: dict[tuple[Layout, Shape, int], int] = {}

    def elements(self, layout: Layout, shape: Shape, rank: int = 0) -> int:
        """What `rank` holds. Rank 0 holds the most."""
        key = (layout, shape, rank)
        if (count := self._elements.get(key)) is None:
            count = self._elements[key] = evaluate(product(layout.local_shape(shape, rank)), self.lengths)
        return count

    def bytes(self, value: Value, layout: Layout, rank: int = 0, dtype: int = 0) -> float:
        """Returns the size of what `rank` holds, in `dtype` if that is given."""
        return self.elements(layout, value.dims, rank) * bits_of(dtype or value.dtype) / 8 if value.dtype else 0

    def work(self, node: Node, rule: Rule, assignment: Layout, rank: int = 0) -> Work:
        """Views are free, and so is what follows from the weights alone: a runtime works that out once."""
        if node.op in _VIEWS or all(value.from_weights for value in node.results):
            return Work()
        sizes = [
            self.bytes(value, rule.layout(tensor, assignment) if tensor else Layout.replicated(value.rank), rank)
            if value
            else 0
            for value, tensor in zip(node.reads + node.writes, rule.operands + rule.results, strict=True)
        ]
        read, written = sizes[: len(node.reads)], sum(sizes[len(node.reads) :])
        if node.op in _READ_WHAT_THEY_GIVE:
            read = [min(size, written) for size in read]
        share = self.elements(assignment, rule.sizes, rank) / max(self._count(rule.sizes), 1)
        flops = self.matrix_flops(node, rule) * share
        is_widened = rule.in_float32 and rule.is_shared(assignment)
        first = node.operands[0].dtype if flops else 0
        is_narrow = bool(flops) and bits_of(widened(first) if is_widened else first) <= 16
        functions = self._count(node.results[0].dims) * share if node.op in _FUNCTIONS else 0
        return Work(1, flops * (not is_narrow), flops * is_narrow, functions, sum(read) + written)

    def matrix_flops(self, node: Node, rule: Rule) -> int:
        """For the whole node."""
        if not node.operands:
            return 0
        first, made = node.operands[0], self._count(node.results[0].dims)
        kernels = node.operands[1:2] if node.op == "CausalConvWithState" else node.operands[1:]
        if "Conv" in node.op and (kernel := max(kernels, key=lambda v: v.rank, default=first)).rank > 2:
            return 2 * (self._count(first.dims) if "Transpose" in node.op else made) * self._count(kernel.dims[1:])
        if node.op in _RECURRENCES:
            return _PRODUCTS_A_TOKEN * 2 * made * _RECURRENCES[node.op](node).key_size if rule.loops else 0
        if node.op.endswith("Attention") and first.rank > 2:
            projections = 6 * made * self._count(first.dims[-1:]) if rule.features else 0
            return projections + 4 * made * self._key_length(node)
        if node.op in MIXTURES:
            return 2 * self._count(first.dims[:-1]) * int(node.attrs.get("k", 1)) * self._expert_size(node)
        if node.op == "Einsum":
            return 2 * self._count(rule.sizes) * any(loop.kind is Kind.REDUCED for loop in rule.loops)
        if "MatMul" in node.op or "Gemm" in node.op:
            return 2 * made * self._count(_contracted(first, rule))
        return 0

    def _expert_size(self, node: Node) -> int:
        """The weights of one expert."""
        stacks = [value for value in node.operands if value.from_weights and value.rank > 2]
        if node.op == "QMoE":
            stacks = [node.input(index) for index in (2, 5, 8) if node.has_input(index)]
        per_byte = 8 // node.attrs.get("expert_weight_bits", 4) if node.op == "QMoE" else 1
        return int(per_byte * sum(self._count(value.dims[1:]) for value in stacks))

    def _key_length(self, node: Node) -> int:
        """The sequence is the last dimension but one of queries, keys and caches. The longest stands for the keys'."""
        tensors = [value for value in (*node.operands[:3], *node.results[1:3]) if value.rank > 2]
        return max(evaluate(value.dims[-2], self.lengths) for value in tensors)

    def _count(self, shape: Shape) -> int:
        return math.prod(evaluate(length, self.lengths) for length in shape)


def _contracted(left: Value, rule: Rule) -> Shape:
    """The dimension of a product's left operand that is summed over: its last, unless it is transposed."""
    tensor = rule.operands[0]
    is_transposed = tensor and tensor.dims and rule.features and rule.features[0] in tensor.dims[0]
    return left.dims[:1] if is_transposed else left.dims[-1:]
