"""The shorthand for axes, layouts and strategies. Each `what` names the thing being read, for errors."""

import itertools
import math
import operator
import re

from specc.errors import SpeccError
from specc.schemas import spec_pb2 as pb
from specc.spec.limits import LARGEST_NUMBER
from specc.spec.text.document import parse
from specc.spec.text.item import Item

OPEN = "?"

_TUPLES = re.compile(r"[\[(][-+\d\s,()\[\]]*")


def read_axes(item: Item, what: str) -> list[pb.Axis]:
    """Null, an axis, or axes major first. MindSpore allows a null among them."""
    return [_read_axis(axis, what) for axis in item.one_or_more() if not axis.is_null]


def read_layout(item: Item, what: str) -> pb.Layout:
    entries = item.elements(what, "[dp, null]")
    return pb.Layout(dims=[_read_dimension(entry, f"dimension {dim} of {what}") for dim, entry in enumerate(entries)])


def read_layouts(item: Item, what: str) -> pb.Layouts:
    entries = item.elements(what, "[[dp, null], [null, tp]]")
    return pb.Layouts(layouts=[read_layout(entry, f"layout {index} of {what}") for index, entry in enumerate(entries)])


def read_strategy(item: Item, what: str) -> pb.Strategy:
    """Nested lists, or MindSpore's tuples as text. The matcher judges the numbers, as it can show the shapes."""
    if isinstance(item.value, str) and _TUPLES.fullmatch(text := item.value.strip()):
        try:
            item = Item.of(parse(text.replace("(", "[").replace(")", "]"), item.place).plain(), item.place)
        except SpeccError:
            raise item.unexpected(what, "balanced tuples such as ((1,1),(1,8))") from None
    strategy = pb.Strategy()
    for operand in item.elements(what, "[[1, 1], [1, 8]]"):
        if not isinstance(operand.value, list):
            raise operand.unexpected(
                f"each entry of {what}", "one operand's list", "a lone operand is written [[2, 1]]"
            )
        strategy.operands.add(pieces=[cut.number(f"each cut of {what}", -LARGEST_NUMBER) for cut in operand.value])
    return strategy


def _read_axis(item: Item, what: str) -> pb.Axis:
    if not isinstance(item.value, dict):
        if item.is_number:
            raise item.unexpected(what, "the name of a mesh axis", "numbers of pieces go under a node's `strategy`")
        return pb.Axis(name=item.name(f"an axis in {what}"))
    if "" in item.value:
        raise SpeccError(f"{what} has a bare question mark", f'put quotes round it: "{OPEN}"', place=item.place)
    item.check_keys(what, ("axis", "major", "minor", "stride", "size", "factors"))
    if "factors" in item.value:
        raise SpeccError(f"{what} cannot have `factors` here", "they stand for a whole dimension", place=item.place)
    axis = pb.Axis()
    for key, entry in item.value.items():
        if key == "axis":
            axis.name = entry.name(f"the axis of {what}")
        else:
            setattr(axis, key, entry.number(f"`{key}` in {what}"))
    return axis


def _read_dimension(item: Item, what: str) -> pb.Dimension:
    if item.value == OPEN:
        return pb.Dimension(open=True)
    if isinstance(item.value, dict) and "factors" in item.value:
        item.check_keys(what, ("factors", "open"))
        pairs = item.value["factors"].elements(f"the factors of {what}", "[[3, null], [768, tp]]")
        is_open = item.value["open"].plain() if "open" in item.value else False
        if not isinstance(is_open, bool):
            raise item.value["open"].unexpected(f"`open` in {what}", "true or false")
        return pb.Dimension(factors=[_read_factor(pair, f"a factor of {what}") for pair in pairs], open=is_open)
    axes = read_axes(item, what)
    return pb.Dimension(factors=[pb.Factor(axes=axes)] if axes else [])


def _read_factor(item: Item, what: str) -> pb.Factor:
    if not isinstance(item.value, list) or len(item.value) != 2:
        raise SpeccError(f"{what} must be a pair of size and split, such as [768, tp]", place=item.place)
    size, split = item.value
    parts = [] if size.is_null else size.one_or_more()
    numbers = [part.number(f"the size of {what}") for part in parts if part.is_number]
    if any(number > LARGEST_NUMBER for number in itertools.accumulate(numbers, operator.mul)):
        raise SpeccError(f"the size of {what} must be at most {LARGEST_NUMBER}", place=item.place)
    return pb.Factor(
        size=math.prod(numbers) if numbers else None,
        symbols=[part.name(f"the size of {what}") for part in parts if not part.is_number],
        axes=read_axes(split, what),
    )
