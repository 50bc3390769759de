"""Gradients of lookups and scatters, each of which is the other's."""

from onnx import TensorProto

from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError


@gradient_of("Gather")
def gather(at: GradientContext) -> Term:
    """ScatterND indexes the first dimension, so the axis goes there and back."""
    axis, rank, count = at.node.axis(), len(at.shape), at.node.input(1).rank
    updates = at.g.transpose([*range(axis, axis + count), *range(axis), *range(axis + count, rank - 1 + count)])
    zeros = at.x.filled(0, [at.shape[axis], *at.shape[:axis], *at.shape[axis + 1 :]])
    table = zeros.op("ScatterND", at.input(1).cast(TensorProto.INT64).unsqueeze([count]), updates, reduction="add")
    return table.transpose([*range(1, axis + 1), 0, *range(axis + 1, rank)])


@gradient_of("GatherElements")
def gather_elements(at: GradientContext) -> Term:
    return at.x.filled(0, at.shape).op("ScatterElements", at.input(1), at.g, axis=at.node.axis(), reduction="add")


@gradient_of("GatherND")
def gather_nd(at: GradientContext) -> Term:
    if at.node.parameter("batch_dims"):
        raise UnsupportedError("specc cannot differentiate a GatherND with batch_dims")
    return at.x.filled(0, at.shape).op("ScatterND", at.input(1), at.g, reduction="add")


@gradient_of("ScatterElements ScatterND", operands=None)
def scatter(at: GradientContext) -> Term:
    node, reduction = at.node, at.node.parameter("reduction", "none")
    if reduction not in ("add", "none"):
        raise UnsupportedError(f'specc cannot differentiate the reduction "{reduction}"')
    if at.index == 2:
        return at.g.op(node.op.replace("Scatter", "Gather"), at.input(1), axis=node.parameter("axis"))
    if reduction == "add":
        return at.g
    return at.g.op(node.op, at.input(1), at.x.filled(0, node.input(2).dims), axis=node.parameter("axis"))


@gradient_of("TopK")
def top_k(at: GradientContext) -> Term:
    zeros = at.x.filled(0, at.shape)
    return zeros.op("ScatterElements", at.output(1), at.g, axis=at.node.axis(-1), reduction="add")
