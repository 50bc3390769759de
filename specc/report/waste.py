"""Warnings for a plan that gains less than was asked of it.

Each gives its cause and no remedy, since pricing one takes planning again. `specc explain --model` does that.
"""

from collections import Counter
from collections.abc import Iterator

from specc.cost.lengths import free_dims
from specc.errors import warn
from specc.ir.graph import Node
from specc.ir.infer.windows import CONVOLUTIONS, POOLS
from specc.ir.schema import EXPERTS
from specc.layout.layout import compare
from specc.layout.mesh import Axes, Axis, without
from specc.layout.size import Size, symbols
from specc.plan.cost import price
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Reshard
from specc.report.origins import overlap
from specc.report.replicated import repeats
from specc.report.text import assuming_text, bytes_text
from specc.report.unsplit import why_opaque

_MOSTLY = 0.5  # of the work
_WINDOWED = frozenset([*CONVOLUTIONS, *POOLS, "Pad", "Slice"])


def warn_of_waste(plan: Plan, is_searched: bool) -> None:
    if plan.mesh.devices == 1:
        return
    gathers = [action for action in plan.actions if isinstance(action, Reshard) and _gathered(plan, action)]
    for text in (*_without_a_rule(plan, gathers), *(_idle_search(plan) if is_searched else _undone(plan, gathers))):
        warn(text)


def _gathered(plan: Plan, action: Reshard) -> Axes:
    """The axes of a split that the action's reader cannot keep, and so repeats its work over."""
    if action.reader is None or not any(action.communications()):
        return ()
    lost = (axis for _, cut in compare(action.source.layout, action.target.layout).removed for axis in cut.axes)
    return without(tuple(lost), plan.shardings.assignments[action.reader].axes)


def _bytes(plan: Plan, action: Reshard) -> float:
    return float(sum(plan.received(each).max() for each in action.communications()))


def _without_a_rule(plan: Plan, gathers: list[Reshard]) -> Iterator[str]:
    """One warning for each operator."""
    sizes: dict[str, Counter[Node]] = {}
    for action in gathers:
        if action.reader and _lacks_a_rule(plan, action.reader):
            sizes.setdefault(action.reader.op, Counter())[action.reader] += round(_bytes(plan, action))
    for first, *others in sizes.values():
        more, total = f", as do {len(others)} more" if others else "", sizes[first.op].total()
        cost = f"each rank gathers {bytes_text(total)} for it"
        if first.subgraphs:
            yield f"the body of {first!r} needs a split dimension whole{more}; {cost}; {why_opaque(first)}"
        else:
            yield f"{first!r} has no rule for splitting it, so it runs replicated{more}; {cost}"


def _lacks_a_rule(plan: Plan, node: Node) -> bool:
    return plan.shardings.rules[node].is_fallback or (bool(node.subgraphs) and node.op != EXPERTS)


def _repeated_share(plan: Plan, axes: Axes) -> float:
    """Of the predicted work, what the ranks along these axes repeat."""
    cost_model, rules = price(plan).cost_model, plan.shardings.rules
    repeated = repeats(plan)
    seconds = {node: cost_model.compute(node, rules[node], rules[node].unsplit) for node in repeated}
    return sum(seconds[node] for node, own in repeated.items() if overlap(own, axes)) / (sum(seconds.values()) or 1)


def _undone(plan: Plan, gathers: list[Reshard]) -> Iterator[str]:
    """The first gather of each flag's or annotation's split, unless an annotation on its reader asks for it."""
    firsts: dict[str, Reshard] = {}
    for action in gathers:
        assert action.reader is not None
        if all(reason.neighbour for reason in plan.reasons.get(action.reader, ())):
            for reason in plan.reasons.get(action.source.value, ()):
                if overlap(reason.axes, _gathered(plan, action)):
                    firsts.setdefault(reason.place, action)
    for place, action in firsts.items():
        node, value, unbound = action.reader, action.source.value, _unbound(action)
        share = _repeated_share(plan, _gathered(plan, action))
        is_told = node and _lacks_a_rule(plan, node)  # by `_without_a_rule`
        if is_told or not (unbound or share > _MOSTLY or place == "--dp" or (place == "--tp" and value.from_weights)):
            continue
        cause = "it needs that dimension whole"
        if unbound:
            cause = f"its windows need a known length, and no --dim binds {' or '.join(unbound)}"
        gathered = f"each rank gathers {bytes_text(_bytes(plan, action))} of {value!r}"
        yield f"the split from {place} stops at {node!r}: {gathered}, and {share:.0%} of the work is repeated; {cause}"


def _unbound(action: Reshard) -> list[str]:
    """The symbols that keep a window from being split."""
    if action.reader is None or action.reader.op not in _WINDOWED:
        return []
    removed = compare(action.source.layout, action.target.layout).removed
    lengths: list[Size] = [action.source.value.dims[dim] for dim, _ in removed]
    return list(dict.fromkeys(atom.name for n in lengths for atom in symbols(n) if atom.kind == "input"))


def _idle_search(plan: Plan) -> Iterator[str]:
    idle = without((Axis(1, plan.mesh.devices),), [plan.stage_axis])
    if idle and plan.stage_axis.size == 1 and all(split.is_replicated for split in plan.shardings.assignments.values()):
        cause = f"--auto found no split that is faster than one device{assuming_text(free_dims(plan.graph))}"
        yield f"{cause}, so all {plan.mesh.devices} repeat the same work"
