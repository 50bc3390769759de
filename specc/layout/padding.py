"""Cutting a symbolic length that the ranks need not divide, by rounding it up for as long as it is cut."""

from specc.layout.cut import Cut, Cuts
from specc.layout.layout import Layout
from specc.layout.size import Shape, Size, Symbol, as_size, ceil_divide, symbols


def cut_of(atom: Symbol, cuts: Cuts, length: Size) -> Cut | None:
    """The cut that splits just that symbol, if it is the dimension's last factor."""
    is_last = bool(cuts) and cuts[-1].is_even and cuts[-1].outer * as_size(atom) == length
    return cuts[-1] if is_last and atom not in symbols(cuts[-1].outer) else None


def rounded_up(atom: Symbol | None, layout: Layout, shape: Shape) -> Shape:
    """The shape with the symbol rounded up where the layout cuts it."""
    if atom is None or layout.is_replicated:
        return shape
    found = (cut_of(atom, cuts, length) for cuts, length in zip(layout.dims, shape, strict=True))
    return tuple(
        cut.end * ceil_divide(as_size(atom), cut.size) if cut else length
        for cut, length in zip(found, shape, strict=True)
    )
