"""Seeding random operators, so that all ranks draw the same numbers.

The compiler pins a seed on each node that has none, and marks it. Verification runs both sides with those seeds. A
session mixes a salt of its own into the marked ones, so that it draws afresh as the source does.
"""

import itertools
import zlib
from collections.abc import Iterable

import onnx
import xxhash
from onnx import helper

from specc.source.structure import callee, functions_of
from specc.source.walk import all_nodes, every_node

RANDOM = frozenset(
    ["Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
)


_PINNED = "specc.pinned"  # the doc string of a seed that is not the user's
_SEEDS = 2**23  # a seed is a float32, which holds every integer up to here


def is_random(model: onnx.ModelProto) -> bool:
    return bool(_drawing(every_node(model)))


def salt_seeds(model: onnx.ModelProto, salt: int) -> None:
    """Mixes the salt into each pinned seed, in place. The user's own seeds stay."""
    for node in _drawing(every_node(model)):
        for seed in (attribute for attribute in node.attribute if attribute.name == "seed"):
            number = helper.get_attribute_value(seed)
            # The bundles of earlier releases have no marks, but their seeds follow from the names in the same way.
            if seed.doc_string == _PINNED or number == _named("".join(node.output[:1]).removesuffix("/local")):
                seed.CopyFrom(_attribute(node, xxhash.xxh3_64_intdigest(str(int(number)).encode(), salt) % _SEEDS))


def seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy of it in which every random node has a seed.

    Two calls of one function must draw different numbers, so each gets its own copy, in a domain of its own.
    """
    if not _unseeded(every_node(model)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    functions, numbers, taken = functions_of(model), itertools.count(), set[int]()

    def seed_body(owner: onnx.ModelProto | onnx.FunctionProto, nodes: Iterable[onnx.NodeProto], scope: str) -> bool:
        is_changed = bool(_unseeded(nodes))
        _seed(nodes, scope, taken)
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


def _seed(nodes: Iterable[onnx.NodeProto], scope: str, taken: set[int]) -> None:
    """Gives each random node that has no seed one made from its result's name, which two subgraphs may both use."""
    for node in _unseeded(nodes):
        number = next(it for it in itertools.count(_named("".join([scope, *node.output[:1]]))) if it not in taken)
        taken.add(number)
        node.attribute.append(_attribute(node, number))


def _named(name: str) -> int:
    return zlib.crc32(name.encode()) % _SEEDS


def _attribute(node: onnx.NodeProto, number: int) -> onnx.AttributeProto:
    return helper.make_attribute("seed", number if node.op_type == "Dropout" else float(number), _PINNED)


def _drawing(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Returns the nodes that may draw numbers. A Dropout does so only if it is given a training mode."""
    return [it for it in all_nodes(nodes) if it.op_type in RANDOM and (it.op_type != "Dropout" or len(it.input) > 2)]


def _unseeded(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [node for node in _drawing(nodes) if all(attribute.name != "seed" for attribute in node.attribute)]
