"""Telling which branches of its Ifs a model takes, by nodes whose names show in onnxruntime's profile."""

from typing import NamedTuple

import onnx

from specc.ir.source.walk import all_nodes, every_node


class Branch(NamedTuple):
    node: str
    result: str  # the If's first
    side: str

    def __str__(self) -> str:
        return f'the {self.side} of node "{self.node or self.result}" (If)'


def has_branches(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "If" for node in all_nodes(every_node(model)))


def mark_branches(model: onnx.ModelProto) -> dict[str, Branch]:
    """Gives a node of each branch a name of its own, in place, and returns the branches by those names."""
    marks: dict[str, Branch] = {}
    for node in [node for node in all_nodes(every_node(model)) if node.op_type == "If" and node.output]:
        for attribute in (attribute for attribute in node.attribute if attribute.g.output):
            mark, body, first = f"specc_branch_{len(marks)}_", attribute.g, attribute.g.output[0]
            if first.type.WhichOneof("value") in (None, "tensor_type"):
                body.node.add(op_type="Identity", name=mark, input=[first.name], output=[mark])
                first.name = mark
            elif body.node:  # older opsets have no Identity for a sequence
                body.node[-1].name = mark
            marks[mark] = Branch(node.name, node.output[0], attribute.name)
    return marks
