"""Whether a chip has a kernel for a node, in the type that ATC may give it.

ATC may always widen a 16-bit float. It narrows float32 only under some precisions, and never in a node that is kept.
A node with no such AI Core kernel runs on the slower AI CPU, and the build fails if that has none either.
"""

from collections.abc import Sequence

from specc.ascend.chips.operators import Kernels, kernels_of
from specc.ascend.chips.target import Target
from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.schema import COMPARING


class PrecisionError(UnsupportedError):
    """The precision that the user chose leaves a node with no kernel, though the chip's default would not."""


def can_keep(node: Node, target: Target) -> bool:
    """Tells whether the chip can compute the node in float32."""
    kernels = _kernels(node, target)
    return kernels is None or "float" not in node.input().type_name or "float32" in kernels.ai_core | kernels.ai_cpu


def runs_on_ai_cpu(node: Node, is_kept: bool, target: Target) -> bool:
    kernels = _kernels(node, target)
    return kernels is not None and not _suits_ai_core(kernels, node.input().type_name, target.narrows and not is_kept)


def check_kernels(nodes: Sequence[Node], source: Node, target: Target) -> None:
    """Raises an `UnsupportedError` if ATC cannot build one of the nodes that were written for `source`."""
    for node in nodes:
        if (kernels := _kernels(node, target)) is None:
            continue
        name = node.input().type_name
        subject = "has" if node.op == source.op else f"needs {node.op}, which has"
        if target.keeps(source.origin.name) and not can_keep(node, target):
            raise UnsupportedError(f"is kept in float32, and {subject} no kernel for that on {target.soc}")
        if target.protects and target.narrows and _is_compared_with_operand(source) and not can_keep(node, target):
            raise UnsupportedError(f"is compared with its own operand, and {subject} only float16 on {target.soc}")
        if name in kernels.ai_cpu or _suits_ai_core(kernels, name, target.narrows):
            continue
        problem = f"{subject} no kernel for {name} on {target.soc}"
        if not _suits_ai_core(kernels, name, may_narrow=True):
            raise UnsupportedError(problem)
        kind = UnsupportedError if target.precision == target.family.precision else PrecisionError
        raise kind(f"{problem}, and the precision {target.precision} forbids float16", "--precision fp16 builds it")


def _is_compared_with_operand(node: Node) -> bool:
    """Tells whether a rounded result would meet the exact operand, as where a MaxPool finds the peaks of a heat map."""
    readers = (reader for value in node.results for reader, _ in value.uses())
    is_wide = node.has_input(0) and node.input().type_name == "float32"
    return is_wide and any(reader.op in COMPARING and node.input() in reader.operands for reader in readers)


def _kernels(node: Node, target: Target) -> Kernels | None:
    is_typed = not node.domain and node.has_input(0) and node.input().dtype
    return kernels_of(node.op, node.input().rank, target.family.key) if is_typed else None


def _suits_ai_core(kernels: Kernels, name: str, may_narrow: bool) -> bool:
    wider = {"float32"} if name in ("float16", "bfloat16") else set()
    narrower = {"float16"} if may_narrow and name in ("float32", "bfloat16") else set()
    return not kernels.ai_core.isdisjoint({name, *wider, *narrower})
