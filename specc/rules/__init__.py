"""How each operator may be split. One file holds one family; `equation` and `notation` say how to read them."""

import dataclasses
from collections.abc import Callable, Mapping

from specc.errors import warn
from specc.ir.graph import Graph, Node
from specc.ir.schema import OLDEST_OPSET
from specc.rules import (  # noqa: F401 - importing a family registers it
    attention,
    control,
    convolution,
    elementwise,
    experts,
    fused,
    images,
    indexing,
    joining,
    losses,
    matmul,
    normalisation,
    quantization,
    reduction,
    selection,
    sequences,
    shaping,
    traced,
)
from specc.rules.registry import rule_of, slots
from specc.rules.rule import Rule

__all__ = ["Rules", "linear_in", "rule_of", "rules_of", "slots"]

Rules = Mapping[Node, Rule]


def rules_of(graph: Graph, in_float32: bool = False) -> dict[Node, Rule]:
    """Like nodes share one rule, and with it everything that is cached by rule. `in_float32` widens split products."""
    if (opset := graph.opsets[""]) < OLDEST_OPSET:
        warn(f"nodes of opset {opset} run replicated; onnx.version_converter can raise it to {OLDEST_OPSET}")
    alike = {node.signature: node for node in graph.nodes}
    shared = {signature: rule_of(node) for signature, node in alike.items()}
    for signature, rule in shared.items() if in_float32 else ():
        is_product = rule.reduction == "sum" and rule.lookup is None and not alike[signature].subgraphs
        if is_product and not rule.moves and not rule.fixed:
            shared[signature] = dataclasses.replace(rule, in_float32=True)
    return {node: shared[node.signature] for node in graph.nodes}


def linear_in(rules: Rules) -> Callable[[Node], bool]:
    """Tells the nodes that `column` and `row` can apply to."""
    return lambda node: rules[node].features is not None
