"""Layouts as a bundle stores them: for all ranks in the plan's record, and for one rank in a manifest's port."""

from specc.layout.cut import Cut, factors
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, count_of, position
from specc.layout.size import Shape, product, symbol, terms
from specc.schemas.bundle_pb2 import Port
from specc.schemas.plan_pb2 import HeldLayout


def store_layout(layout: Layout) -> HeldLayout:
    stored = HeldLayout(
        rank=len(layout.dims), partial=[a._asdict() for a in layout.partial], reduction=layout.reduction
    )
    for dim, cut in layout.placed():
        ((atoms, outer),) = terms(cut.outer)
        axes = [axis._asdict() for axis in cut.axes]
        stored.cuts.add(
            dim=dim,
            outer=int(outer),
            outer_symbols=[a.name for a in atoms],
            size=cut.size,
            axes=axes,
            overlaps=cut.overlaps,
        )
    return stored


def restore_layout(stored: HeldLayout) -> Layout:
    def cut_of(cut: HeldLayout.Cut) -> Cut:
        outer = cut.outer * product(map(symbol, cut.outer_symbols))
        return Cut(outer, cut.size, tuple(Axis(axis.stride, axis.size) for axis in cut.axes), cut.overlaps)

    layout = Layout.of(stored.rank, ((cut.dim, cut_of(cut)) for cut in stored.cuts))
    return layout.pending(stored.reduction, (Axis(axis.stride, axis.size) for axis in stored.partial))


def port_of(name: str, shape: Shape, layout: Layout, rank: int, is_output: bool = False) -> Port:
    port = Port(name=name)
    for cuts, length in zip(layout.dims, shape, strict=True):
        parts = factors(cuts, length) if cuts else []
        stored = port.dims.add().factors
        for size, axes in parts:
            overlaps = any(cut.overlaps and cut.axes == axes for cut in cuts)
            plain = () if overlaps and not is_output else axes
            stored.add(
                size=size if isinstance(size, int) and (len(parts) > 1 or overlaps) else None,
                count=count_of(plain),
                index=position(plain, rank) if plain else None,
                overlap=Port.Overlap(count=count_of(axes), index=position(axes, rank)) if overlaps else None,
            )
    return port
