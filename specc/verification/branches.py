"""Telling which branches of its Ifs a model takes, and making it take the others."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from specc.source.walk import all_nodes, every_node

# For some Ifs, by name, the value that replaces the condition.
Conditions = Mapping[str, bool]


class Branch(NamedTuple):
    """One side of an If, which may lie inside a branch of another."""

    node: str  # the If's name, as the compiler gives it
    result: str  # the If's first
    side: str
    around: "Branch | None"  # the branch that holds the If

    def __str__(self) -> str:
        return f'the {self.side} of node "{self.node}" (If)'

    @property
    def conditions(self) -> dict[str, bool]:
        """The conditions under which this branch runs."""
        return (self.around.conditions if self.around else {}) | {self.node: self.side == "then_branch"}


def has_branches(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "If" for node in all_nodes(every_node(model)))


def mark_branches(model: onnx.ModelProto) -> dict[str, Branch]:
    """Names a node of each branch so that it shows in onnxruntime's profile. Returns the branches by those names."""
    marks: dict[str, Branch] = {}
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for branch, body in [found for nodes in bodies for found in _branches(nodes) if found[1].output]:
        mark, first = f"specc_branch_{len(marks)}_", body.output[0]
        if first.type.WhichOneof("value") in (None, "tensor_type"):
            body.node.add(op_type="Identity", name=mark, input=[first.name], output=[mark])
            first.name = mark
        elif body.node:  # older opsets have no Identity for a sequence
            body.node[-1].name = mark
        marks[mark] = branch
    return marks


def forcible(model: onnx.ModelProto) -> set[str]:
    """Returns the Ifs that can be found again in a bundle: those outside functions whose name no other has."""
    counts = Counter(name for name, _ in _ifs(model.graph.node))
    return {name for name, count in counts.items() if count == 1}


def force_branches(graph: onnx.GraphProto, conditions: Conditions) -> set[str]:
    """Gives Ifs constant conditions, in place, and returns the names of those that the graph has."""
    # A package's segments number their nodes, and describe each by its name in the source.
    described, found = {f'node "{name}" (If)': name for name in conditions}, set[str]()
    for own, node in list(_ifs(graph.node)):
        node.name = own  # its position is about to change
        if (name := described.get(node.doc_string, own)) in conditions:
            node.input[0] = f"specc_condition_{len(graph.node)}"
            value = numpy_helper.from_array(np.array(conditions[name]))
            graph.node.insert(0, helper.make_node("Constant", [], node.input, value=value))
            found.add(name)
    return found


def _name_of(node: onnx.NodeProto, position: int) -> str:
    return node.name or f"If_{position}"


def _ifs(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, onnx.NodeProto]]:
    for position, node in enumerate(nodes):
        if node.op_type == "If":
            yield _name_of(node, position), node
        for attribute in node.attribute:
            yield from _ifs(attribute.g.node)


def _branches(
    nodes: Iterable[onnx.NodeProto], around: Branch | None = None
) -> Iterator[tuple[Branch, onnx.GraphProto]]:
    for position, node in enumerate(nodes):
        for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
            inner = around
            if node.op_type == "If" and node.output:
                inner = Branch(_name_of(node, position), node.output[0], attribute.name, around)
                yield inner, attribute.g
            yield from _branches(attribute.g.node, inner)
