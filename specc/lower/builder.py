"""Emitting one graph that serves many ranks.

The graph is written for one rank, which it may depend on in two ways. A `PerRank` value, such as a group or an offset,
is stamped in afterwards for each rank. A `decide` call lets the structure depend on the rank, and records the question:
every rank that gives the same answers is of the same kind and shares the graph.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from specc.ir.builder import Builder
from specc.ir.graph import FLOATS
from specc.ir.schema import SPECC
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, group
from specc.layout.padding import rounded_up
from specc.layout.size import Shape, Size, Symbol
from specc.source.constant import Array, numpy_type


@dataclass(frozen=True)
class PerRank:
    """An operand's elements, or an attribute's integers, as a function of the rank."""

    of: Callable[[int], Any]


class RankBuilder(Builder):
    """A builder for all the ranks whose graphs have the same structure. Their own numbers are stamped in later."""

    def __init__(
        self, rank: int, opsets: Mapping[str, int], taken: Iterable[str], read_symbol: Callable[[Symbol], str]
    ) -> None:
        super().__init__(opsets, taken, read_symbol)
        self.rank = rank
        self.types: dict[str, tuple[int, Sequence[Size] | None]] = {}  # what goes into value_info
        self.collectives = 0
        self.padded: Symbol | None = None  # the length that is rounded up wherever it is cut
        self.is_for_one_rank = False
        self._node_names: set[str] = set()
        self._questions: dict[Hashable, tuple[Callable[[int], Hashable], Hashable]] = {}
        self._stamps: list[Callable[[int], None]] = []
        self._groups: dict[Axes, list[onnx.AttributeProto]] = {}
        self._shapes: dict[tuple[Layout, Shape], Shape] = {}

    def decide(self, key: Hashable, question: Callable[[int], Hashable]) -> None:
        """Lets what is emitted depend on this rank's answer. `key` tells one question from another."""
        if key not in self._questions:
            self._questions[key] = question, question(self.rank)

    def tie_to_rank(self) -> None:
        """Lets what is emitted depend on the rank in any way."""
        self.is_for_one_rank = True
        self.decide("rank", int)

    def serves(self, rank: int) -> bool:
        return all(question(rank) == answer for question, answer in self._questions.values())

    def add_stamp(self, stamp: Callable[[int], None]) -> None:
        self._stamps.append(stamp)

    def stamp(self, rank: int) -> None:
        """Makes `proto` that of `rank`."""
        for stamp in self._stamps:
            stamp(rank)
        for axes, attributes in self._groups.items():
            members = group(axes, rank)
            if tuple(attributes[0].ints) != members:
                attributes[0].ints[:] = members
                for attribute in attributes[1:]:
                    attribute.CopyFrom(attributes[0])

    def local_shape(self, layout: Layout, shape: Shape) -> Shape:
        if (layout, shape) not in self._shapes:
            for _, cut in layout.placed():
                if not cut.is_even:
                    self.decide(cut[1:], lambda rank, cut=cut: len(cut.held(rank)))  # type: ignore[misc]
            self._shapes[layout, shape] = layout.local_shape(rounded_up(self.padded, layout, shape), self.rank)
        return self._shapes[layout, shape]

    def is_empty(self, layout: Layout, shape: Shape) -> bool:
        """Whether the layout leaves this rank nothing."""
        return any(n == 0 and cuts for n, cuts in zip(self.local_shape(layout, shape), layout.dims, strict=True))

    def per_rank_constant(self, elements: Callable[[int], Array], name: str = "") -> str:
        name, tensor = name or self.fresh("constant"), self.proto.initializer.add()
        self.add_stamp(lambda rank: tensor.CopyFrom(numpy_helper.from_array(elements(rank), name)))
        return name

    def operand(self, value: Any) -> str:
        if isinstance(value, PerRank):
            return self.per_rank_constant(lambda rank: np.asarray(value.of(rank), np.int64))
        return super().operand(value)

    def set_attribute(self, node: onnx.NodeProto, name: str, value: Any) -> None:
        if isinstance(value, PerRank):
            attribute = node.attribute.add()
            self.add_stamp(lambda rank: attribute.CopyFrom(onnx.helper.make_attribute(name, value.of(rank))))
        else:
            super().set_attribute(node, name, value)

    def resolved(self, tensor: str, source: int, target: int) -> str:
        """Casts a finished reduction from the type that it was partial in. An integer saturates, as in onnxruntime."""
        narrow = self.cast(tensor, source, target)
        if source == target or target in FLOATS:
            return narrow
        limits = np.iinfo(numpy_type(target))
        for inside, limit in (("Less", limits.max), ("Greater", limits.min)):
            fits = self.op(inside, tensor, self.constant(limit, source))
            narrow = self.op("Where", fits, narrow, self.constant(limit, target))
        return narrow

    def node_name(self, name: str) -> str:
        """`name` the first time, so that tools can point back at the source node. Two alike would be invalid."""
        while name in self._node_names:
            name += "'"
        self._node_names.add(name)
        return name

    def rename(self, tensor: str, name: str, since: int) -> None:
        """Renames a result of the nodes from number `since` on, or else copies the tensor to that name."""
        recent = self.proto.node[since:]
        if not any(tensor in node.output for node in recent):
            self.node("Identity", [tensor], [name])
            return
        for names in (names for node in recent for names in (node.input, node.output) if tensor in names):
            names[:] = [name if each == tensor else each for each in names]
        if tensor in self.types:
            self.types[name] = self.types.pop(tensor)

    def communicate(self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> onnx.NodeProto:
        self.collectives += 1
        return self.node(op, inputs, outputs, SPECC, attributes)

    def collective(self, op: str, tensor: str, axes: Axes, dtype: int, shape: Sequence[Size], **attributes: Any) -> str:
        """`shape` is that of the result."""
        result = self.fresh(f"{self.scope}/{op}")
        node = self.communicate(op, [tensor], [result], **attributes)
        self._groups.setdefault(axes, []).append(node.attribute.add(name="group", type=onnx.AttributeProto.INTS))
        self.types[result] = dtype, shape
        return result
