"""Code that each rank runs on its own pieces. `rules/traced.py` has the compiler's side."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from specc.errors import SpeccError
from specc.ir.graph import Value
from specc.layout.layout import Layout
from specc.layout.mesh import count_of, position
from specc.rules.traced import boundary_attributes
from specc.source.constant import numpy_type
from specc.spec.match.annotations import about
from specc.spec.match.layouts import read_axes, read_layout
from specc.trace.arguments import by_position
from specc.trace.graph import ArrayType, Trace, current
from specc.trace.places import error_here, name_of, place
from specc.trace.sharding import (
    LayoutLike,
    check_layouts,
    each_result,
    is_strategy,
    layout_messages,
    named_layout,
    paired,
)
from specc.trace.tensor import Tensor, is_number, lift
from specc.trace.trees import mapped


class PerRankCall:
    """One call of per-rank code. It follows which ranks are sure to hold equal values."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.ranks = trace, range(trace.mesh.devices)
        self._captured: dict[Value, Value] = {}
        self._classes: dict[Value, list[int]] = {}  # for each rank; ranks of one class hold the same elements
        self._followed = len(trace.added)

    def captured(self, whole: Value) -> Value:
        """Each rank has all of what comes from outside with no layout."""
        if whole not in self._captured:
            self._captured[whole] = self.to_local(whole, Layout.replicated(whole.rank))
        return self._captured[whole]

    def to_local(self, whole: Value, layout: Layout) -> Value:
        local = self._cross("ToLocal", whole, layout, layout.local_shape(whole.dims))
        self.classify(local, lambda rank: position(layout.axes, rank))
        return local

    def from_local(self, local: Value, layout: Layout) -> Value:
        return self._cross("FromLocal", local, layout, list(map(operator.mul, local.dims, layout.pieces)))

    def _cross(self, op: str, value: Value, layout: Layout, shape: Sequence[Any]) -> Value:
        form = ArrayType(numpy_type(value.dtype), tuple(shape))
        return self.trace.add(op, [value.name], boundary_attributes(layout), [form])[0]

    def classify(self, value: Value, label: Callable[[int], object]) -> None:
        numbers: dict[object, int] = {}
        self._classes[value] = [numbers.setdefault(label(rank), len(numbers)) for rank in self.ranks]

    def classes(self, value: Value) -> list[int]:
        for node in self.trace.nodes_since(self._followed):
            known = [self._classes[operand] for operand in node.operands if operand in self._classes]
            labels = list(self.ranks if node.op == "HostCall" else zip(*known, strict=True))
            for result in node.results:
                if labels and result not in self._classes:
                    self.classify(result, labels.__getitem__)
        self._followed = len(self.trace.added)
        return self._classes.get(value) or [0] * len(self.ranks)

    def check_copies(self, local: Value, layout: Layout) -> None:
        """A layout says that some ranks hold the same piece, and the compiler will use any one of them."""
        classes, first = self.classes(local), dict[int, int]()
        for rank in self.ranks:
            if classes[other := first.setdefault(position(layout.axes, rank), rank)] != classes[rank]:
                raise error_here(
                    f"out_layouts gives ranks {other} and {rank} the same piece, but their values may differ",
                    "split the result over their axis too, or combine it first with all_reduce or all_gather",
                )


def per_rank(
    fn: Callable[..., Any], in_layouts: Sequence[LayoutLike | None], out_layouts: Sequence[LayoutLike]
) -> Callable[..., Any]:
    """`fn` as each rank's own code, in which shapes are local and collectives explicit.

    Args:
        in_layouts: How each positional argument is dealt out. `None` passes it as it is.
        out_layouts: How the ranks' pieces of each result make up the whole.
    """
    check_layouts(in_layouts, "in_layouts", "argument")

    @functools.wraps(fn, updated=())
    def on_each_rank(*args: Any, **kwargs: Any) -> Any:
        trace = current()
        if trace.region:
            raise error_here("per_rank cannot be called from per-rank code")
        region, name = PerRankCall(trace), name_of(fn)
        pieces: list[tuple[Any, Tensor, LayoutLike]] = []

        def enter(leaf: Any, given: LayoutLike) -> Tensor:
            whole = lift(leaf).value
            tensor = Tensor(region.to_local(whole, _layout(trace, name, whole, given)), is_number(leaf))
            tensor.region = region
            pieces.append((leaf, tensor, given))
            return tensor

        def leave(leaf: Any, given: LayoutLike) -> Tensor:
            local = lift(leaf).value
            layout = _layout(trace, name, _whole_of(trace, name, local, given), given)
            region.check_copies(local, layout)
            tensor = Tensor(region.from_local(local, layout))
            tensor.region = None
            return tensor

        def crossed(cross: Callable[..., Tensor], tree: Any, given: LayoutLike | None) -> Any:
            return tree if given is None else mapped(lambda leaf: cross(leaf, given), tree)

        args, kwargs = by_position(fn, args, kwargs, len(in_layouts))
        local = [crossed(enter, *pair) for pair in paired(args, in_layouts, "in_layouts", "argument")]
        trace.region = region
        try:
            result = fn(*local, **kwargs)
            result = each_result(result, out_layouts, "out_layouts", functools.partial(crossed, leave))
            written = [(whole, leave(piece, given)) for whole, piece, given in pieces if piece.is_written]
        finally:
            trace.region = None
        for whole, new in written:
            whole[...] = new
        return result

    return on_each_rank


def _layout(trace: Trace, name: str, whole: Value, given: LayoutLike) -> Layout:
    (message,) = layout_messages(trace, name, [(whole, given)])
    with about(f"{name} cannot have {whole!r} in the layout {given}", place()):
        pin = read_layout(message, whole, trace.mesh)
        if pin.open or not all(cut.is_even for _, cut in pin.layout.placed()):
            raise SpeccError("per-rank code needs pieces of one known shape: no uneven or open dimension")
    return pin.layout


def _whole_of(trace: Trace, name: str, local: Value, given: LayoutLike) -> Value:
    """A stand-in for the tensor whose pieces are like `local`."""
    if len(given) != local.rank:
        raise error_here(f"{name} returns {local!r}, but its layout {given} has {len(given)} entries")
    if is_strategy(given):
        pieces = list(given)
    else:
        with about(f"{name} cannot have a result in the layout {given}", place()):
            dims = named_layout(given).dims
            pieces = [count_of(read_axes((a for f in dim.factors for a in f.axes), trace.mesh)) for dim in dims]
    return Value(local.name, local.dtype, tuple(map(operator.mul, local.dims, pieces)))
