"""Warning of nodes that ATC accepts, but may compile into something slow or inexact."""

from collections.abc import Collection, Iterable

import numpy as np

from specc.ascend.chips.target import Target
from specc.ascend.legalise.findings import Findings
from specc.ascend.legalise.kernels import runs_on_ai_cpu
from specc.ascend.legalise.precision import FLOAT16_MAX
from specc.ir.graph import FLOATS, Node
from specc.ir.schema import SPECC
from specc.source.constant import Constant

_IN_FLOAT16 = ("fp16", "mixed_float16")


def note_doubts(nodes: Iterable[Node], kept: Collection[Node], target: Target, findings: Findings) -> None:
    for node in (node for node in nodes if node.domain != SPECC):
        _doubt(node, node in kept, target, findings)
        note_doubts((inner for body in node.subgraphs for inner in body), kept, target, findings)


def _doubt(node: Node, is_kept: bool, target: Target, findings: Findings) -> None:
    constants = (value.constant for value in node.operands if value.constant)
    if target.precision in _IN_FLOAT16 and not (is_kept or target.protects) and any(map(_overflows, constants)):
        findings.doubt(
            node,
            f"reads a constant beyond {FLOAT16_MAX:.0f}, the largest float16, and the precision is {target.precision}",
            "leave --precision out, or keep the node with --keep-dtype",
        )
    if runs_on_ai_cpu(node, is_kept, target):
        problem = f"has no AI Core kernel for {node.input().type_name} on {target.soc}"
        findings.doubt(node, problem, "ATC will use the slower AI CPU")


def _overflows(constant: Constant) -> bool:
    if constant.dtype not in FLOATS:
        return False
    magnitudes = (np.abs(block.astype(np.float32)) for _, block in constant.blocks())
    return any(((block > FLOAT16_MAX) & np.isfinite(block)).any() for block in magnitudes)
