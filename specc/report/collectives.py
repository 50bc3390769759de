"""Each collective of a plan, with what it costs and what caused it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from specc.ir.collectives import Collective
from specc.layout.layout import compare
from specc.plan.cost import PlanCost, Span
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Compute, Reshard, StageSend
from specc.report.origins import Origin, distinct, made_origins, node_origins, overlap, value_origins
from specc.report.plan import collective
from specc.report.text import Json, bytes_text, common_name, job_of, listed, seconds_text, times
from specc.spec.globs import grouped


def transfer_spans(price: PlanCost) -> list[Span]:
    return [span for span in price.timeline if span.communication]


def collective_data(price: PlanCost, span: Span) -> Json:
    plan, each = price.plan, span.communication
    assert each is not None
    neighbour = each.value.producer() if isinstance(span.action, Reshard) else None
    node = neighbour or each.node
    return asdict(collective(plan, each)) | {
        "bytes": round(plan.received(each, price.cost_model.counter.lengths).max()),
        "seconds": span.seconds,
        "stage": span.stage,
        "module": node.path if node else "",
        "why": _why(plan, span),
        "annotations": list(dict.fromkeys(origin.place for origin in causes(plan, span))),
    }


def causes(plan: Plan, span: Span) -> list[Origin]:
    """The annotations behind either end of a collective, as far as they concern the axes that it changes."""
    action, each = span.action, span.communication
    assert each is not None
    if isinstance(action, StageSend):
        places = (one.place for one in plan.spec.nodes if one.HasField("stage") and one.stage == action.target.stage)
        return [Origin(place, (plan.stage_axis,), (each.value,)) for place in dict.fromkeys(places)]
    if isinstance(action, Compute):
        return [origin for origin in node_origins(plan, action.node) if overlap(origin.axes, each.step.axes)]
    _, removed, added = compare(each.step.source, each.step.target)
    axes = (*each.step.axes, *(axis for _, cut in removed + added for axis in cut.axes))
    found = made_origins(plan, each.value) if _is_for_pin(plan, action) else value_origins(plan, each.value)
    found = [origin for origin in found if overlap(origin.axes, axes)]
    # An annotation that keeps a tensor whole names no axis, and is still why it is gathered. A sum was due anyway.
    is_due = each.step.op == Collective.ALL_REDUCE
    wanting = node_origins(plan, action.reader) if action.reader else []
    wanting += value_origins(plan, each.value) if _is_for_pin(plan, action) else []
    found += [origin for origin in wanting if overlap(origin.axes, axes) or (origin.is_own and not is_due)]
    return distinct(found)


def _is_for_pin(plan: Plan, action: Reshard) -> bool:
    return action.reader is None and action.target.layout == plan.shardings.pinned(action.source.value)


def _why(plan: Plan, span: Span) -> str:
    action, each = span.action, span.communication
    assert each is not None
    if isinstance(action, StageSend):
        return "a later stage reads it"
    if isinstance(action, Compute):
        if each.step.transfer:
            return f"{action.node.op} reads a halo from the neighbouring pieces"
        return f"{action.node.op} combines statistics of its pieces"
    if each.step.source.partial != each.step.target.partial:
        node = each.value.producer()
        while node and node in plan.shardings.carried:
            node = node.input(plan.shardings.carried[node][0]).producer()
        return f"{node.op if node else 'a node'} leaves a partial {each.step.source.reduction}"
    if reader := action.reader:
        if plan.shardings.rules[reader].is_fallback:
            return f"specc has no rule for splitting {reader.op}"
        return f"{reader.op} reads it in another layout"
    return "an annotation gives it another layout" if _is_for_pin(plan, action) else "an output needs another layout"


def folded_collectives(collectives: Iterable[Json]) -> list[list[Json]]:
    """Those that do one job in repeated layers, together."""
    keys = ("op", "axes", "source", "target", "bytes", "why")
    return grouped(collectives, lambda each: (*map(each.get, keys), job_of(each["module"], each["tensor"])))


def collective_lines(collectives: Sequence[Json]) -> Iterator[str]:
    for alike in folded_collectives(collectives):
        first, count = alike[0], len(alike)
        size, time = bytes_text(first["bytes"]), seconds_text(sum(each["seconds"] for each in alike))
        cost = f"{size} each, {time} in all" if count > 1 else f"{size}, {time}"
        if joined := sum(each["joins"] for each in alike):
            cost += f"; {joined} sent in the AllReduce before" if count > 1 else "; sent in the AllReduce before"
        tensors = common_name(each["tensor"] for each in alike)
        module = common_name(each["module"] for each in alike)
        places = listed(place for each in alike for place in each["annotations"])
        yield f"  {times(count, first['op'])} over {first['axes']}: {cost}"
        yield f"    {tensors}" + (f" in {module}" if module and module not in tensors.replace("/", ".") else "")
        yield f"    {first['source']}" + (f" -> {first['target']}" if first["target"] != first["source"] else "")
        yield f"    {first['why']}" + (f"; from {places}" if places else "")
