"""How each operator may be split. One file holds one family; `equation` and `notation` say how to read them."""

import dataclasses
from collections.abc import Callable, Container, Mapping

from onnx import TensorProto

from specc.errors import warn
from specc.ir.graph import HALVES, Graph, Node, Value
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
    stateful,
    traced,
)
from specc.rules.registry import rule_of, slots
from specc.rules.rule import Rule

__all__ = ["Rules", "linear_in", "partial_dtype", "rule_of", "rules_of", "slots"]

Rules = Mapping[Node, Rule]

# The types that each value of `reduce_in` widens. bfloat16 has the range of float32, so by default it stays.
_WIDENED: dict[str, Container[int]] = {"": [TensorProto.FLOAT16], "float32": HALVES, "float16": ()}


def rules_of(graph: Graph, reduce_in: str = "") -> dict[Node, Rule]:
    """Gives each node its rule. Like nodes share one, and with it everything that is cached by rule.

    `reduce_in` is the spec's choice of a type for the partial sums of 16-bit products.
    """
    if (opset := graph.opsets[""]) < OLDEST_OPSET:
        warn(f"nodes of opset {opset} run replicated; onnx.version_converter can raise it to {OLDEST_OPSET}")
    alike = {node.signature: node for node in graph.nodes}
    shared = {signature: _with_safe_sums(node, _WIDENED[reduce_in]) for signature, node in alike.items()}
    return {node: shared[node.signature] for node in graph.nodes}


def _with_safe_sums(node: Node, narrow: Container[int]) -> Rule:
    """Returns the node's rule, set to keep partial sums in float32 if the node adds up numbers of a `narrow` type."""
    rule = rule_of(node)
    is_product = rule.reduction == "sum" and rule.lookup is None and not rule.moves and not rule.fixed
    adds_up = is_product or node.op in ("Add", "Sub", "Sum")
    is_narrow = any(value.dtype in narrow for value in node.results)
    return dataclasses.replace(rule, in_float32=True) if adds_up and is_narrow else rule


def partial_dtype(rules: Rules, value: Value) -> int:
    """Returns the type that a value has if splitting its own node leaves it partial."""
    node = value.producer()
    return rules[node].partial_dtype(value.dtype) if node else value.dtype


def linear_in(rules: Rules) -> Callable[[Node], bool]:
    """Tells the nodes that `column` and `row` can apply to."""
    return lambda node: rules[node].features is not None
