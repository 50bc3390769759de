"""Telling whether an action stays right when a split length is rounded up, so that ranks hold padding."""

from specc.ir.graph import FLOATS, Value
from specc.layout.layout import Layout
from specc.layout.padding import cut_of, rounded_up
from specc.layout.size import Symbol
from specc.plan.schedule.actions import Action, Compute, Reshard


def tolerates_padding(action: Action, atom: Symbol) -> bool:
    def is_padded(value: Value, layout: Layout) -> bool:
        return rounded_up(atom, layout, value.dims) != value.dims

    if isinstance(action, Reshard):
        transfers = (step for step in action.route if step.transfer)
        return not any(is_padded(action.source.value, it) for step in transfers for it in (step.source, step.target))
    if not isinstance(action, Compute):
        return True
    node, rule = action.node, action.rule
    loops = {index for index, cuts in enumerate(action.assignment.dims) if cut_of(atom, cuts, rule.sizes[index])}
    tensors = zip(action.operands + action.results, rule.operands + rule.results, strict=True)
    if any(is_padded(*held[:2]) != bool(loops & tensor.loops) for held, tensor in tensors if held and tensor):
        return False
    may_fail = bool(node.subgraphs) or (node.op in ("Div", "Mod") and node.input().dtype not in FLOATS)
    made = [*filter(None, rule.results), *(exchange.tensor for exchange in rule.exchanges)]
    return not loops or (not may_fail and all(loops <= tensor.loops for tensor in made))
