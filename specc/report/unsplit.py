"""Warnings for the weights and caches that `--tp` leaves whole on every rank."""

from collections.abc import Iterator

from onnx import TensorProto

from specc.cost.lengths import free_dims
from specc.cost.work import WorkCounter
from specc.decoder.caches import decoder_of
from specc.errors import some, warn
from specc.ir.graph import Node, Value, producers
from specc.ir.schema import EXPERTS
from specc.ir.weights import is_stored_weight, weights_of
from specc.layout.mesh import Axis
from specc.plan.plan import Plan
from specc.report.origins import overlap
from specc.report.text import assuming_text, bytes_text
from specc.spec.match.annotations import Annotations

_NOTABLE = 0.1  # of the weights


def warn_of_unsplit(plan: Plan, tp: Axis, user: Annotations, expert_parallel: bool) -> None:
    """What the user annotated is as they want it."""
    if tp.size > 1:
        for text in (*_weights(plan, tp, user), *_caches(plan, tp, user), *(_sliced(plan) if expert_parallel else ())):
            warn(text)


def _weights(plan: Plan, tp: Axis, user: Annotations) -> Iterator[str]:
    shardings = plan.shardings
    working = [node for node in plan.graph.nodes if not all(value.from_weights for value in node.results)]
    whole: dict[Value, Node] = {}
    for node in working:
        for index, value in enumerate(node.reads):
            is_weight = value and value.known is None and is_stored_weight(value) and not user.constrains(node)
            if value and is_weight and not overlap(shardings.needed(node, index).axes, (tp,)):
                whole.setdefault(value, node)
    size, total = (sum(value.nbytes for value in values) for values in (whole, weights_of(working)))
    if size > _NOTABLE * total:
        largest = max(whole, key=lambda value: value.nbytes)
        readers = list(dict.fromkeys([whole[largest], *(it for it in whole.values() if it.op == whole[largest].op)]))
        held = f"each rank holds {bytes_text(size)} whole: {size / total:.0%} of the weights"
        if (node := readers[0]).subgraphs and node.op != EXPERTS:
            yield f"--tp cannot put collectives inside {some(readers)}, so {held}; {why_opaque(node)}"
        elif shardings.rules[node].is_fallback:
            yield f"specc has no rule for splitting {some(readers)}, so {held}"
        else:
            yield f"--tp found no free split for {some(readers)}, so {held}"


def why_opaque(node: Node) -> str:
    """Says why the body of an If, a Loop or a Scan was not made a part of the graph."""
    if node.op != "If":
        return "it is unrolled only where its rounds are few, and known while compiling"
    found = [node.input()]
    for value in found:
        found += [it for producer in producers([value]) for it in producer.operands[:1]]
    switches = (value.name for value in found if value.is_graph_input() and value.dtype == TensorProto.BOOL)
    if switch := next(switches, None):
        return f'its branch depends on the input "{switch}", which no --fix makes constant'
    return "its branch is not known while compiling"


def _caches(plan: Plan, tp: Axis, user: Annotations) -> Iterator[str]:
    caches = decoder_of(plan.graph).caches
    if whole := [it for it in caches if it not in user.pins and not overlap(plan.inputs[it].axes, (tp,))]:
        first, counter = whole[0], WorkCounter(plan.assumed)
        size = sum(counter.bytes(value, plan.inputs[value]) for value in whole)
        if first.rank > 3 and first.dims[-3] == 1:
            cause = "it has a single head, which all queries need"
        else:
            cause = f"no split of the heads reaches {first.uses()[0].node!r}"
        names = [name for name in free_dims(plan.graph) if name in {atom.name for atom in first.symbols}]
        yield f"each rank holds the whole cache {some(whole)}, {bytes_text(size)}{assuming_text(names)}: {cause}"


def _sliced(plan: Plan) -> Iterator[str]:
    rules, assignments = plan.shardings.rules, plan.shardings.assignments
    mixtures = {node: loop for node in plan.graph.nodes if (loop := rules[node].experts) is not None}
    if not mixtures:
        yield "--expert-parallel found no experts that it can deal out whole; --tp alone gives the same plan"
    elif sliced := [node for node, loop in mixtures.items() if not assignments[node].dims[loop]]:
        yield f"--expert-parallel cannot take over the routing of {some(sliced)}, so no rank has whole experts there"
