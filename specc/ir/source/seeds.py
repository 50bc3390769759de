"""Seeding random operators, so that every rank, and the model that they are compared with, draws the same numbers."""

import itertools
import zlib
from collections.abc import Iterable

import onnx
from onnx import helper

from specc.ir.schema import RANDOM
from specc.ir.source.structure import callee, functions_of
from specc.ir.source.walk import all_nodes, every_node


def is_random(model: onnx.ModelProto) -> bool:
    return any(node.op_type in RANDOM for node in all_nodes(every_node(model)))


def seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy of it in which every random node has a seed.

    Two calls of one function must draw different numbers, so each gets its own copy, in a domain of its own.
    """
    if not _unseeded(every_node(model)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    functions, numbers = functions_of(model), itertools.count()

    def seed_body(owner: onnx.ModelProto | onnx.FunctionProto, nodes: Iterable[onnx.NodeProto], scope: str) -> bool:
        is_changed = bool(_unseeded(nodes))
        _seed(nodes, scope)
        for call in all_nodes(nodes):
            if function := functions.get(callee(call)):
                own = onnx.FunctionProto()
                own.CopyFrom(function)
                own.domain = f"specc.seeded.{next(numbers)}"
                if seed_body(own, own.node, own.domain):
                    call.domain, is_changed = own.domain, True
                    owner.opset_import.add(domain=own.domain, version=1)
                    if owner is not copy:  # onnxruntime looks for it there once it has inlined the owner
                        copy.opset_import.add(domain=own.domain, version=1)
                    copy.functions.append(own)
        return is_changed

    seed_body(copy, copy.graph.node, "")
    return copy


def _seed(nodes: Iterable[onnx.NodeProto], scope: str) -> None:
    """Gives each random node that has no seed one made from its result's name, in place."""
    for node in _unseeded(nodes):
        number = zlib.crc32("".join([scope, *node.output[:1]]).encode()) % 2**23
        node.attribute.append(helper.make_attribute("seed", number if node.op_type == "Dropout" else float(number)))


def _unseeded(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [
        node
        for node in all_nodes(nodes)
        if node.op_type in RANDOM
        and (node.op_type != "Dropout" or len(node.input) > 2)  # it is random only with a training mode
        and all(attribute.name != "seed" for attribute in node.attribute)
    ]
