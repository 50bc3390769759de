"""Annotating tensors and whole functions. Each annotated tensor passes through an Identity, which is pinned."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from specc.errors import nearest
from specc.ir.graph import Node, Value
from specc.plan.constraints.functions import function_layouts
from specc.plan.constraints.strategy import check_pieces, strategy_text
from specc.rules import rule_of
from specc.schemas import spec_pb2 as pb
from specc.spec.match.annotations import about
from specc.spec.match.layouts import write_layout
from specc.spec.text.item import Item
from specc.spec.text.notation import read_layout
from specc.trace.arguments import by_position
from specc.trace.graph import Trace, current
from specc.trace.holdings import parameter_paths
from specc.trace.parameter import Parameter
from specc.trace.places import error_here, name_of, place
from specc.trace.tensor import Tensor, apply_for, is_number, lift
from specc.trace.trees import mapped

# For each dimension either its number of pieces, as in a strategy, or the mesh axes that split it, as in a spec.
LayoutLike = Sequence[Any]


def constrain(x: Any, layout: LayoutLike) -> Any:
    """`x`, held in this layout."""
    tensor = _passed(x, "constrain")
    _pin_all(current(), "constrain", [(tensor.value, layout)], [])
    return tensor


def shard(
    fn: Callable[..., Any],
    in_strategy: Sequence[LayoutLike | None],
    out_strategy: Sequence[LayoutLike | None] | None = None,
    parameter_plan: Mapping[str | Parameter, LayoutLike] | None = None,
) -> Callable[..., Any]:
    """`fn` with its arguments, results and parameters held in given layouts. The rest is propagated.

    Args:
        in_strategy: An entry for each positional argument; `None` leaves one open.
        out_strategy: Likewise for each result.
        parameter_plan: By parameter, or by its name or attribute path.
    """
    check_layouts(in_strategy, "in_strategy", "argument")

    @functools.wraps(fn, updated=())
    def sharded(*args: Any, **kwargs: Any) -> Any:
        trace = current()
        name, start, pins = trace.fresh(name_of(fn)), len(trace.added), []

        def entered(tree: Any, layout: LayoutLike | None, role: str) -> Any:
            def enter(leaf: Any) -> Tensor:
                tensor = _passed(leaf, f"{name}.{role}")
                pins.append((tensor.value, layout))
                return tensor

            return tree if layout is None else mapped(enter, tree)

        args, kwargs = by_position(fn, args, kwargs, len(in_strategy))
        args = tuple(entered(*pair, "in") for pair in paired(args, in_strategy, "in_strategy", "argument"))
        trace.sharded_calls[name] = [value.name for value, _ in pins]
        result = fn(*args, **kwargs)
        for key, layout in (parameter_plan or {}).items():
            pins.append((_planned(trace, fn, key).traced_in(trace), layout))
        if out_strategy is not None:
            result = each_result(
                result, out_strategy, "out_strategy", lambda tree, layout: entered(tree, layout, "out")
            )
        _pin_all(trace, name, pins, [node for node in trace.nodes_since(start) if not node.results[0].is_fixed])
        return result

    return sharded


@contextmanager
def stage(number: int) -> Iterator[None]:
    """What is traced inside runs in this pipeline stage. An inner `stage` overrides an outer one."""
    if isinstance(number, bool) or not isinstance(number, int | np.integer) or number < 0:
        raise TypeError(f"a stage is a whole number from 0 up; got {number!r}")
    trace = current()
    start = len(trace.added)
    yield
    for node in trace.nodes_since(start):
        if node not in trace.staged and not node.results[0].is_fixed:
            trace.staged.add(node)
            trace.annotate(node.name, stage=int(number))


def check_layouts(layouts: object, what: str, role: str) -> None:
    if not isinstance(layouts, tuple | list) or not all(isinstance(each, tuple | list | None) for each in layouts):
        raise TypeError(f"{what} is a tuple with a tuple for each {role}, as ((2, 1),); got {layouts!r}")


def paired(values: Sequence[Any], layouts: Sequence[Any], what: str, role: str) -> list[tuple[Any, Any]]:
    check_layouts(layouts, what, role)
    if len(values) != len(layouts):
        raise error_here(f"{what} has {len(layouts)} entries, but needs one for each {role}: {len(values)}")
    return list(zip(values, layouts, strict=True))


def each_result(result: Any, layouts: Sequence[Any], what: str, convert: Callable[[Any, Any], Any]) -> Any:
    """A tuple or list is several results, each with its own layout."""
    if not isinstance(result, tuple | list):
        return convert(*paired([result], layouts, what, "result")[0])
    converted = [convert(*pair) for pair in paired(result, layouts, what, "result")]
    return getattr(result, "_make", type(result))(converted)


def is_strategy(layout: LayoutLike) -> bool:
    return isinstance(layout, tuple | list) and all(isinstance(entry, int | np.integer) for entry in layout)


def layout_messages(
    trace: Trace, name: str, pins: Sequence[tuple[Value, LayoutLike]], body: Sequence[Node] = ()
) -> list[pb.Layout]:
    """Strategies share one device matrix, on which the nodes of `body` say what belongs together."""
    counted = [(value, [int(count) for count in layout]) for value, layout in pins if is_strategy(layout)]
    values, strategy = [value for value, _ in counted], [counts for _, counts in counted]
    with about(f"{name} cannot use strategy {strategy_text(strategy)}", place()):
        check_pieces(strategy, [(value, value.dims) for value in values])
        layouts = iter(
            function_layouts(body, values, strategy, {node: rule_of(node) for node in body}, trace.mesh.devices)
        )
    return [
        write_layout(next(layouts), value.dims, trace.mesh) if is_strategy(layout) else named_layout(layout)
        for value, layout in pins
    ]


def named_layout(layout: LayoutLike) -> pb.Layout:
    if isinstance(layout, tuple | list) and any(isinstance(entry, int | float) for entry in layout):
        raise TypeError(f"a layout is all integers, as (2, 1), or all mesh axes, as ['dp', None]; got {layout!r}")
    return read_layout(Item.of(layout, place()), "the layout")


def _pin_all(trace: Trace, name: str, pins: Sequence[tuple[Value, Any]], body: Sequence[Node]) -> None:
    for (value, _), message in zip(pins, layout_messages(trace, name, pins, body), strict=True):
        trace.pin(value, message)


def _passed(x: Any, hint: str) -> Tensor:
    (tensor,) = apply_for(1, "Identity", [lift(x)], {}, hint)
    tensor.is_weak = is_number(x)
    return tensor.standing_for(x)


def _planned(trace: Trace, fn: object, key: str | Parameter) -> Parameter:
    if isinstance(key, Parameter):
        return key
    named = {path: parameter for parameter, path in parameter_paths([fn]).items()}
    named |= {parameter.name: parameter for parameter in trace.parameters if parameter.name}
    if (path := key.removeprefix("self.")) not in named:
        raise error_here(f'{name_of(fn)} has no parameter "{key}"', nearest(path, named))
    return named[path]
