"""The table of decompositions. Each writes plain nodes, and gives the tensors that stand for the node's results."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import TypeVar

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.passes.rewrite import RewriteRule

DECOMPOSITIONS: dict[tuple[str, str], RewriteRule] = {}
_Rule = TypeVar("_Rule", bound=RewriteRule)


def register(table: dict[tuple[str, str], RewriteRule], *ops: str, domain: str = "") -> Callable[[_Rule], _Rule]:
    def add(rule: _Rule) -> _Rule:
        table.update(((domain, op), rule) for op in ops)
        return rule

    return add


decomposition = partial(register, DECOMPOSITIONS)


def refuse_extras(
    node: Node,
    inputs: Container[int] = (),
    outputs: Container[int] = (),
    attributes: Sequence[str] = (),
) -> None:
    """Refuses the optional operands, results and attributes that a rule does not implement."""
    used = [f"operand {index}" for index, value in enumerate(node.inputs) if index in inputs and value]
    used += [
        f"result {index}" for index, value in enumerate(node.writes) if index in outputs and value and value.is_read
    ]
    used += [name for name in attributes if node.attrs.get(name)]
    if used:
        raise UnsupportedError(f"cannot be decomposed, as it uses {used[0]}", "export the model without this fusion")
