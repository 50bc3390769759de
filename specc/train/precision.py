"""Mixed precision: products in 16 bits, and a loss scale that keeps their gradients within that range."""

from dataclasses import dataclass

from onnx import TensorProto

from specc.autodiff.terms import Term
from specc.ir.graph import Graph, Node, downstream
from specc.ir.schema import PRODUCTS
from specc.passes.rewrite import Editor, rewrite

HALF_TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
SCALE_STATE = ("optimizer.halvings", "optimizer.finite_steps")

_FIRST_EXPONENT, _GROWTH_STEPS = 16, 2000  # as in PyTorch's GradScaler


def narrow_products(graph: Graph, dtype: int, twins: dict[str, str]) -> None:
    """The products that lead from a weight compute in `dtype`. `twins` gains the original of each new value."""
    varying = downstream(graph, (value for value in graph.inputs if value.dtype == TensorProto.FLOAT))

    def rule(emit: Editor, node: Node) -> str | None:
        if node.op not in PRODUCTS or node.output().dtype != TensorProto.FLOAT or node.output() not in varying:
            return None
        if dtype == TensorProto.BFLOAT16 and node.op.startswith(("Conv", "Einsum")):  # ONNX has no such nodes
            return None
        halves = [emit.op("Cast", value.name, to=dtype) for value in node.operands]
        (result,) = emit.again(node, *halves)
        twins.update(zip([*halves, result], (value.name for value in (*node.operands, node.output())), strict=True))
        return emit.op("Cast", result, to=TensorProto.FLOAT)

    rewrite(graph, rule)


@dataclass(frozen=True)
class LossScale:
    """It halves after a step whose gradients overflow, and doubles after many that do not."""

    halvings: Term
    finite_steps: Term

    def factor(self, dtype: int) -> Term:
        return self.halvings.constant(2).op("Pow", _FIRST_EXPONENT - self.halvings).cast(dtype)

    def after(self, is_finite: Term) -> tuple[Term, Term]:
        steps = self.finite_steps + 1
        is_due = steps > _GROWTH_STEPS - 0.5
        halvings = (self.halvings - 1).where(is_due, self.halvings).where(is_finite, self.halvings + 1)
        return halvings, steps.constant(0).where(is_due, steps).where(is_finite)
