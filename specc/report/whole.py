"""Warnings for the weights and caches that `--tp` leaves whole on every rank."""

from collections.abc import Iterator

from onnx import TensorProto

from specc.cost.work import WorkCounter
from specc.errors import some, warn
from specc.ir.decoder import decoder_of
from specc.ir.graph import Node, Value
from specc.ir.schema import EXPERTS
from specc.ir.weights import is_stored_weight, weights_of
from specc.layout.mesh import Axis
from specc.layout.size import ASSUMED_LENGTH
from specc.plan.plan import Plan
from specc.report.origins import overlap
from specc.report.text import bytes_text
from specc.spec.match.annotations import Annotations

_NOTABLE = 0.1  # of the weights


def warn_of_whole(plan: Plan, user: Annotations, expert_parallel: bool) -> None:
    """What the user annotated is as they want it."""
    if (tp := plan.mesh.axes["tp"]).size > 1:
        for text in (*_weights(plan, tp, user), *_caches(plan, tp, user), *(_sliced(plan) if expert_parallel else ())):
            warn(text)


def _weights(plan: Plan, tp: Axis, user: Annotations) -> Iterator[str]:
    shardings = plan.shardings
    working = [node for node in plan.graph.nodes if not all(value.from_weights for value in node.results)]
    whole: dict[Value, Node] = {}
    for node in (node for node in working if not user.constrains(node)):
        for index, value in enumerate(node.reads):
            is_weight = value and is_stored_weight(value) and value.known is None
            if value and is_weight and not overlap(shardings.needed(node, index).axes, (tp,)):
                whole.setdefault(value, node)
    size, total = (sum(value.nbytes for value in values) for values in (whole, weights_of(working)))
    if size > _NOTABLE * total:
        largest = max(whole, key=lambda value: value.nbytes)
        readers = list(dict.fromkeys([whole[largest], *(it for it in whole.values() if it.op == whole[largest].op)]))
        cause, remedy = _cause(plan, readers)
        yield f"{cause}, so each rank holds {bytes_text(size)} whole: {size / total:.0%} of the weights; {remedy}"


def _cause(plan: Plan, readers: list[Node]) -> tuple[str, str]:
    node = readers[0]
    if node.subgraphs and node.op != EXPERTS:
        return f"--tp cannot put collectives inside {some(readers)}", way_into(node)
    if plan.shardings.rules[node].is_fallback:
        return f"specc has no rule for splitting {some(readers)}", "try --pp"
    return f"--tp found no free split for {some(readers)}", "try --dp, --pp or --auto"


def way_into(node: Node) -> str:
    """What makes the body of an If, a Loop or a Scan part of the graph."""
    if node.op != "If":
        return "it is unrolled if --dim or --fix gives it few rounds"
    found = [node.input()]
    for value in found:
        found += value.owner.operands[:1] if value.owner else ()
    names = (value.name for value in found if value.is_graph_input() and value.dtype == TensorProto.BOOL)
    fix = next((f"--fix {name}=true or --fix {name}=false" for name in names), "--fix or --dim for its condition")
    return f"{fix} picks a branch, which can then be split"


def _caches(plan: Plan, tp: Axis, user: Annotations) -> Iterator[str]:
    caches = decoder_of(plan.graph).caches
    if whole := [it for it in caches if it not in user.pins and not overlap(plan.inputs[it].axes, (tp,))]:
        first, size = whole[0], sum(WorkCounter().bytes(value, plan.inputs[value]) for value in whole)
        if first.rank > 3 and first.dims[-3] == 1:
            cause = "it has a single head, which all queries need"
        else:
            cause = f"no split of the heads reaches {first.readers[0].node!r}"
        names = " and ".join(dict.fromkeys(atom.name for atom in first.symbols))
        amount = bytes_text(size) + f" if {names} are {ASSUMED_LENGTH}" * bool(names)
        yield f"each rank holds the whole cache {some(whole)}, {amount}: {cause}; --dp or --pp would divide it"


def _sliced(plan: Plan) -> Iterator[str]:
    rules, assignments = plan.shardings.rules, plan.shardings.assignments
    mixtures = {node: loop for node in plan.graph.nodes if (loop := rules[node].experts) is not None}
    if not mixtures:
        yield "--expert-parallel found no experts that it can deal out whole; --tp alone gives the same plan"
    elif sliced := [node for node, loop in mixtures.items() if not assignments[node].dims[loop]]:
        yield f"--expert-parallel cannot take over the routing of {some(sliced)}, so no rank has whole experts there"
