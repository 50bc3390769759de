"""What a rule is: an operator's loops, and each operand and result as a product of them.

How a node is split is a layout over its loops, called an assignment. A rule translates between that and the layouts of
the node's tensors. Checking, propagating, searching, costing and lowering all go through those two translations.
"""

import enum
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from onnx import TensorProto

from specc.ir.collectives import Collective
from specc.ir.graph import HALVES
from specc.layout.cut import Cut, Cuts, block_axes, blocks, shortest_length
from specc.layout.layout import Layout, Placed, compare
from specc.layout.mesh import Axes
from specc.layout.size import Shape, Size, can_divide, is_integral, quotient

if TYPE_CHECKING:
    from specc.rules.local import Local

Localise = Callable[["Local"], str | Sequence[str]]


class Kind(enum.Enum):
    """What splitting a loop leads to."""

    FREE = "pass-through"
    REDUCED = "reduced"  # the result is partial
    SHARED = "shared"  # the ranks exchange statistics, such as a row's maximum
    WINDOWED = "windowed"  # each rank needs a halo from its neighbours
    WHOLE = "whole"  # must not be split


ANY_KIND, FREE_ONLY = frozenset(Kind), frozenset([Kind.FREE])


def splittable_kinds(collectives: Container[str]) -> frozenset[Kind]:
    """Halos travel by AllToAllV."""
    return ANY_KIND if Collective.ALL_TO_ALL_V in collectives else ANY_KIND - {Kind.WINDOWED}


def widened(dtype: int) -> int:
    """The type to add up in: a sum of 16-bit floats can overflow where the result would not."""
    return TensorProto.FLOAT if dtype in HALVES else dtype


class Window(NamedTuple):
    """How a loop over output positions slides along the first operand."""

    extent: int
    stride: int
    before: int  # the padding in front

    def reach(self, positions: range) -> range:
        """The input positions that are read, padding included."""
        start = positions.start * self.stride - self.before
        return range(start, start + (len(positions) - 1) * self.stride + self.extent)


class Loop(NamedTuple):
    """A loop variable of an operator, with its length and what splitting it leads to."""

    name: str
    size: Size
    kind: Kind
    in_blocks: bool = False  # a rank's piece must be one run, because the node needs its offset
    least: int = 0  # the shortest piece that the node can work on
    window: Window | None = None

    def admits(self, cuts: Cuts) -> bool:
        if self.kind is Kind.WHOLE:
            return not cuts
        if not isinstance(self.size, int):
            uneven = [cut for cut in cuts if not cut.is_even]  # which must fall on a factor that is a number
            is_possible = all(isinstance(quotient(self.size, cut.outer), int) for cut in uneven)
            shortest = math.prod(cut.size // cut.pieces for cut in uneven)
            return not cuts or (is_possible and not self.in_blocks and shortest >= self.least)
        is_contiguous = not self.in_blocks or block_axes(cuts, self.size) is not None
        return is_contiguous and shortest_length(cuts, self.size) >= self.least


class Indexing(NamedTuple):
    """One tensor of a rule: for each dimension, the loops whose product it is, major first."""

    shape: Shape
    dims: tuple[tuple[int, ...], ...]

    @property
    def loops(self) -> set[int]:
        return {loop for dim in self.dims for loop in dim}


class Exchange(NamedTuple):
    """Statistics that the node combines over every split loop that they do not have."""

    tensor: Indexing
    dtype: int
    combine: str | int  # a reduction, or the axis to gather along


@dataclass(frozen=True, eq=False)
class Rule:
    """How an operator may be split: its loops, and each operand and result as a product of them."""

    loops: tuple[Loop, ...]
    operands: tuple[Indexing | None, ...]  # `None` for one that is absent or only configures the operator
    results: tuple[Indexing | None, ...]
    matrix: tuple[int, ...] = ()  # the loops in the order of MindSpore's device matrix
    reduction: str = ""  # what reduced loops leave pending
    is_mean: bool = False  # the sum over the reduced loops is divided by their length
    linear: tuple[tuple[int, ...], ...] = ()  # each a set of operands that may all stay partial sums
    moves: bool = False  # the first operand's elements are only moved, so any reduction may stay pending
    bias_operands: tuple[int, ...] = ()  # operands, such as a bias, that only one member of a partial sum may add
    exchanges: tuple[Exchange, ...] = ()
    features: tuple[int, int] | None = None  # a linear layer's loops over input and output features
    experts: int | None = None  # the loop over the experts of a mixture
    strategy_on_result: bool = False  # MindSpore writes the first operand's strategy over the result
    localise: Localise | None = None  # emits one rank's share, where repeating the node would not do
    fixed: Layout | None = None  # the only assignment that the node can have; it is always localised
    in_float32: bool = False  # a 16-bit node's partial sums are computed and held in float32
    in_float64: bool = False  # an integer node's partial results are held in float64, and saturate when resolved
    broadcasts: bool = False  # an operand's length of 1 stands for any
    is_fallback: bool = False  # the operator has no rule, or none for these shapes

    @cached_property
    def tensors(self) -> tuple[Indexing | None, ...]:
        """The operands and then the results. A position in these is called a slot."""
        return self.operands + self.results

    @cached_property
    def sizes(self) -> Shape:
        return tuple(loop.size for loop in self.loops)

    @cached_property
    def unsplit(self) -> Layout:
        return Layout.replicated(len(self.loops))

    @cached_property
    def lookup(self) -> int | None:
        """The loop over the rows of a table that the node indexes."""
        is_indexed = (it.in_blocks and it.kind in (Kind.REDUCED, Kind.SHARED) for it in self.loops)
        return next((index for index, found in enumerate(is_indexed) if found and index != self.experts), None)

    @cached_property
    def has_windows(self) -> bool:
        return any(loop.window for loop in self.loops)

    @cached_property
    def only_if_annotated(self) -> frozenset[int]:
        """The loops that propagation and the search leave whole, since float64 rounds large integers by their order."""
        reduced = (index for index, loop in enumerate(self.loops) if loop.kind is Kind.REDUCED)
        return frozenset(reduced if self.in_float64 else ())

    @property
    def linear_operands(self) -> tuple[tuple[int, ...], ...]:
        """The sets of operands that may stay partial sums: those of `linear`, and the one that `moves` passes on."""
        return (*self.linear, (0,)) if self.moves else self.linear

    def partial_dtype(self, dtype: int) -> int:
        """Returns the type that a result of type `dtype` has while it is partial."""
        return TensorProto.DOUBLE if self.in_float64 else widened(dtype) if self.in_float32 else dtype

    def index(self, name: str) -> int:
        return next(index for index, loop in enumerate(self.loops) if loop.name == name)

    def offsets(self, dim: tuple[int, ...]) -> Iterator[tuple[int, Size]]:
        """Each loop of a dimension, with the product of those before it."""
        offset: Size = 1
        for loop in dim:
            yield loop, offset
            offset = offset * self.loops[loop].size

    @lru_cache(maxsize=16384)  # noqa: B019 - repeated layers share their rules
    def place_in(self, tensor: Indexing, loop: int, outer: Size) -> tuple[int, Size] | None:
        """The dimension that has a factor of the loop, and the factor's `outer` there."""
        places = ((dim, on, offset) for dim, loops in enumerate(tensor.dims) for on, offset in self.offsets(loops))
        return next(((dim, offset * outer) for dim, on, offset in places if on == loop), None)

    @lru_cache(maxsize=16384)  # noqa: B019
    def lift(self, tensor: Indexing, layout: Layout) -> Layout:
        """As much of a tensor's layout as falls on single loops, as a layout over the loops."""
        placed: list[Placed] = []
        for dim, length, cuts in zip(tensor.dims, tensor.shape, layout.dims, strict=True):
            if cuts and dim and self.loops[dim[0]].window:
                placed += [(dim[0], cut) for cut in blocks(self.loops[dim[0]].size, block_axes(cuts, length) or ())]
            else:
                placed += [part for cut in cuts for part in self._lift_cut(dim, cut)]
        return Layout.of(len(self.loops), placed)

    def _lift_cut(self, dim: tuple[int, ...], cut: Cut) -> Iterator[Placed]:
        for loop, offset in self.offsets(dim):
            outer = quotient(cut.outer, offset)
            room = quotient(self.loops[loop].size, outer) if outer is not None and is_integral(outer) else None
            if outer is None or room is None:
                continue
            if can_divide(cut.size, room):
                yield loop, cut._replace(outer=outer)
                return
            if cut.is_even and isinstance(room, int) and (major := math.gcd(room, cut.size)) > 1:
                first, cut = cut.divided(major)
                yield loop, first._replace(outer=outer)

    @lru_cache(maxsize=16384)  # noqa: B019
    def layout(self, tensor: Indexing, assignment: Layout) -> Layout:
        """The layout that an assignment gives a tensor."""
        placed: list[Placed] = []
        for position, (dim, length) in enumerate(zip(tensor.dims, tensor.shape, strict=True)):
            for loop, offset in self.offsets(dim):
                cuts = assignment.dims[loop]
                if self.loops[loop].window:
                    placed += [(position, cut) for cut in blocks(length, self.axes(assignment, [loop]))]
                else:
                    placed += [(position, cut._replace(outer=cut.outer * offset)) for cut in cuts]
        return Layout.of(len(tensor.dims), placed)

    @lru_cache(maxsize=16384)  # noqa: B019
    def layouts(self, assignment: Layout) -> tuple[Layout | None, ...]:
        """The layout that an assignment gives each of `tensors`. A result's is partial over the reduced loops."""
        operands = [tensor and self.layout(tensor, assignment) for tensor in self.operands]
        axes = self.reduced_axes(assignment)
        results = [tensor and self.layout(tensor, assignment).pending(self.reduction, axes) for tensor in self.results]
        return (*operands, *results)

    def with_cut(self, assignment: Layout, placed: Placed) -> Layout | None:
        """The assignment with one more cut, if the node can work so."""
        grown = assignment.with_cut(placed, self.sizes)
        return grown if grown and self.loops[placed[0]].admits(grown.dims[placed[0]]) else None

    @lru_cache(maxsize=16384)  # noqa: B019
    def taking(
        self,
        assignment: Layout,
        slot: int,
        layout: Layout,
        kinds: frozenset[Kind] = ANY_KIND,
        closed: frozenset[int] = frozenset(),
    ) -> Layout:
        """One step of propagation: the assignment with what it can take of the layout of the tensor in `slot`.

        A result's layout never makes a node communicate.
        """
        tensor = self.tensors[slot]
        assert tensor
        kinds = kinds if slot < len(self.operands) else FREE_ONLY
        return self.extended(assignment, self.lift(tensor, layout), kinds, closed | self.only_if_annotated)

    @lru_cache(maxsize=16384)  # noqa: B019
    def extended(
        self, assignment: Layout, offer: Layout, kinds: frozenset[Kind] = ANY_KIND, closed: frozenset[int] = frozenset()
    ) -> Layout:
        """The assignment with every cut of `offer` that the node can take, on loops of those kinds and not `closed`."""
        if closed:
            offer = Layout(tuple(() if loop in closed else cuts for loop, cuts in enumerate(offer.dims)))
        if not any(assignment.dims) and all(
            not cuts or (loop.kind in kinds and loop.admits(cuts))
            for loop, cuts in zip(self.loops, offer.dims, strict=True)
        ):
            return offer
        for placed in compare(assignment, offer).added:
            if self.loops[placed[0]].kind in kinds:
                assignment = self.with_cut(assignment, placed) or assignment
        return assignment

    def axes(self, assignment: Layout, loops: Sequence[int]) -> Axes:
        return tuple(axis for loop in loops for cut in assignment.dims[loop] for axis in cut.axes)

    @lru_cache(maxsize=16384)  # noqa: B019
    def reduced_axes(self, assignment: Layout) -> Axes:
        return self.axes(assignment, [index for index, loop in enumerate(self.loops) if loop.kind is Kind.REDUCED])

    @lru_cache(maxsize=16384)  # noqa: B019
    def exchange_axes(self, exchange: Exchange, assignment: Layout) -> Axes:
        own = exchange.tensor.loops
        return self.axes(assignment, [index for index in range(len(self.loops)) if index not in own])

    def is_shared(self, assignment: Layout) -> bool:
        """Whether several ranks contribute to one element of a result."""
        return bool(self.reduced_axes(assignment)) or any(self.exchange_axes(e, assignment) for e in self.exchanges)

    def __str__(self) -> str:
        def text(tensor: Indexing | None) -> str:
            dims = ("*".join(self.loops[loop].name for loop in dim) or "_" for dim in tensor.dims) if tensor else "-"
            return " ".join(dims)

        special = [
            f"{loop.name} {loop.kind.value}"
            for loop in self.loops
            if loop.kind is not Kind.FREE and loop.name.isidentifier()
        ]
        equation = f"{', '.join(map(text, self.operands))} -> {', '.join(map(text, self.results))}"
        return "; ".join([equation, *special])
