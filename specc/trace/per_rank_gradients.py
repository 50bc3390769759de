"""Gradients across the boundary of per-rank code, and so through explicit collectives.

The gradient of a local value is each rank's share: the shares of ranks that hold copies add up to the whole.
"""

from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError
from specc.ir.schema import SPECC
from specc.ir.write_node import write_type
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, Axis, count_of, without
from specc.rules.traced import boundary_attributes, boundary_layout
from specc.trace.graph import current


@gradient_of("ToLocal")
def to_local(at: GradientContext) -> Term:
    layout, copies = _boundary(at)
    return _crossed(at, "FromLocal", layout.pending("sum", copies))


@gradient_of("FromLocal")
def from_local(at: GradientContext) -> Term:
    if (reduction := at.node.attrs["reduction"]) not in ("", "sum"):
        raise UnsupportedError(f'of the reductions between ranks only "sum" has one, not "{reduction}"')
    layout, copies = _boundary(at)
    gradient = _crossed(at, "ToLocal", layout)
    return gradient / count_of(copies) if copies else gradient


def _boundary(at: GradientContext) -> tuple[Layout, Axes]:
    """The whole tensor's layout, and the axes along which ranks hold the same."""
    fixed = boundary_layout(at.node, len(at.shape))
    return Layout(fixed.dims[:-1]), without((Axis(1, current().mesh.devices),), fixed.axes)


def _crossed(at: GradientContext, op: str, layout: Layout) -> Term:
    name = at.emit.op(op, at.g.name, domain=SPECC, **boundary_attributes(layout))
    at.emit.value(name).declared = write_type(at.x.dtype, at.shape)
    return at.x.named(name)
