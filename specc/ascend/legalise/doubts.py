"""What ATC will take, but may compile into something slow or inexact."""

from collections.abc import Iterable

import numpy as np

from specc.ascend.chips.operators import kernel_types
from specc.ascend.chips.target import Target
from specc.ascend.legalise.findings import Findings
from specc.ascend.legalise.precision import FLOAT16_MAX
from specc.ir.constant import Constant
from specc.ir.graph import FLOATS, Node
from specc.ir.schema import RANDOM, SPECC

_IN_FLOAT16 = ("fp16", "mixed_float16")


def note_doubts(nodes: Iterable[Node], target: Target, findings: Findings) -> None:
    for node in (node for node in nodes if node.domain != SPECC):
        _doubt(node, target, findings)
        note_doubts((inner for body in node.subgraphs for inner in body), target, findings)


def _doubt(node: Node, target: Target, findings: Findings) -> None:
    if node.op in RANDOM:
        findings.doubt(node, "will draw other numbers on Ascend than on onnxruntime")
    if target.precision in _IN_FLOAT16 and any(_overflows(value.constant) for value in node.operands if value.constant):
        findings.doubt(
            node,
            f"reads a constant beyond {FLOAT16_MAX:.0f}, the largest float16, and the precision is {target.precision}",
            "if it becomes infinite, a product with 0 is NaN; use --precision origin, or a smaller constant",
        )
    if node.operands and not _has_kernel(node.op, name := node.operands[0].type_name, target):
        problem = f"has no AI Core kernel for {name} on {target.soc}"
        findings.doubt(node, problem, "ATC will use the slower AI CPU, or fail with EZ3002 or EZ3003")


def _has_kernel(op: str, type_name: str, target: Target) -> bool:
    types = kernel_types(op, target.family.key)
    may_narrow = type_name == "float32" and target.precision != "origin"
    return types is None or type_name in types or (may_narrow and "float16" in types)


def _overflows(constant: Constant) -> bool:
    if constant.dtype not in FLOATS:
        return False
    magnitudes = (np.abs(block.astype(np.float32)) for _, block in constant.blocks())
    return any(((block > FLOAT16_MAX) & np.isfinite(block)).any() for block in magnitudes)
