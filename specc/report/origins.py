"""Following a layout back to the annotations that it came from, and telling the way."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from specc.ir.graph import Node, Value
from specc.layout.mesh import Axes, are_independent
from specc.plan.plan import Plan
from specc.plan.propagate.spread import Reason
from specc.report.text import Json

Subject = Node | Value

_ENDS_SHOWN = 5  # steps at each end of a long way


class Origin(NamedTuple):
    """An annotation, the axes that it names, and the first steps from a node or value towards it."""

    place: str
    axes: Axes
    start: tuple[Subject, ...]

    def way(self, plan: Plan) -> Iterator[Subject]:
        """All the steps. The last is what the annotation is written on."""
        yield from self.start[:-1]
        step: Subject | None = self.start[-1]
        seen = set()
        while step is not None and step not in seen:
            yield step
            seen.add(step)
            same = (one for one in plan.reasons.get(step, ()) if (one.place, one.axes) == (self.place, self.axes))
            step = next((reason.neighbour for reason in same), None)

    @property
    def is_own(self) -> bool:
        """Of a node's origin: whether the annotation is written on that node."""
        return len(self.start) == 1


def overlap(first: Axes, second: Axes) -> bool:
    return any(not are_independent([one, other]) for one in first for other in second)


def node_origins(plan: Plan, node: Node) -> list[Origin]:
    """The node's own annotation, and those that its cuts came from."""
    used, reasons = plan.shardings.assignments[node].axes, plan.reasons.get(node, [])
    kept = [reason for reason in reasons if reason.neighbour is None or overlap(reason.axes, used)]
    # Where its tensors disagreed, the node may have left what propagation gave it for a cheaper tensor's cuts.
    unexplained = tuple(axis for axis in used if not any(overlap(reason.axes, (axis,)) for reason in kept))
    kept += [
        reason._replace(neighbour=value)
        for value in (*node.operands, *node.results)
        for reason in plan.reasons.get(value, ())
        if overlap(reason.axes, unexplained)
    ]
    return distinct(_origin(node, reason) for reason in kept)


def made_origins(plan: Plan, value: Value) -> list[Origin]:
    """Those of the layout that a node gives the value, or that the readers of an input or weight ask for."""
    shardings = plan.shardings
    if (node := value.producer()) is None:
        return distinct(
            origin
            for reader, operand in value.uses()
            for origin in _behind((value,), node_origins(plan, reader), shardings.needed(reader, operand).axes)
        )
    layout = shardings.made(value)
    found = list(_behind((value,), node_origins(plan, node), layout.axes))
    carriers: tuple[Subject, ...] = (value,)
    while node and node in shardings.carried:  # it passes on a reduction that an earlier node left pending
        source = node.input(shardings.carried[node][0])
        carriers, node = (*carriers, node, source), source.producer()
        found += _behind(carriers, node_origins(plan, node), layout.partial) if node else ()
    return distinct(found)


def value_origins(plan: Plan, value: Value) -> list[Origin]:
    """Those of the layout that the value's readers find it in."""
    if (layout := plan.shardings.pinned(value)) is None:
        return made_origins(plan, value)
    pin = plan.shardings.pins[value]
    filled = tuple(axis for axis in layout.axes if not overlap(pin.layout.axes, (axis,)))
    others = [_origin(value, reason) for reason in plan.reasons.get(value, ()) if overlap(reason.axes, filled)]
    return distinct([Origin(pin.place, pin.layout.axes, (value,)), *others])


def _origin(subject: Subject, reason: Reason) -> Origin:
    return Origin(reason.place, reason.axes, (subject, reason.neighbour) if reason.neighbour else (subject,))


def _behind(before: tuple[Subject, ...], origins: Iterable[Origin], axes: Axes) -> Iterator[Origin]:
    """A node's origins that concern these axes, as seen from a value that it touches, which ends `before`."""
    for origin in origins:
        if overlap(origin.axes, axes) or (origin.is_own and not axes):
            yield origin._replace(start=before if before[-1] in origin.start else before + origin.start)


def distinct(origins: Iterable[Origin]) -> list[Origin]:
    """The first way to each annotation."""
    found: dict[tuple[str, Axes], Origin] = {}
    for origin in origins:
        found.setdefault((origin.place, origin.axes), origin)
    return list(found.values())


def origin_data(plan: Plan, origin: Origin) -> Json:
    """The way runs from the annotation to what was asked about."""
    way = [_step(plan, subject) for subject in origin.way(plan)]
    return {"annotation": origin.place, "axes": plan.mesh.label(origin.axes), "way": way[::-1]}


def _step(plan: Plan, subject: Subject) -> Json:
    if isinstance(subject, Node):
        return {"node": subject.name, "op": subject.op}
    layouts = [plan.shardings.pinned(subject) or plan.shardings.made(subject)]
    if subject.is_fixed and plan.shardings.is_free(subject):  # each reader has a slice of its own
        layouts = plan.shardings.wanted(subject) or layouts
    return {"tensor": subject.name, "layout": " and ".join(layout.text(subject.dims, plan.mesh) for layout in layouts)}


def origin_lines(origins: Sequence[Json]) -> Iterator[str]:
    for origin in origins:
        steps = [
            f"node {step['node']} ({step['op']})" if "node" in step else f"tensor {step['tensor']} {step['layout']}"
            for step in origin["way"]
        ]
        if (hidden := len(steps) - 2 * _ENDS_SHOWN) > 1:
            steps[_ENDS_SHOWN:-_ENDS_SHOWN] = [f"... {hidden} steps, which --json lists"]
        yield f"  {origin['annotation']}, " + (f"over {origin['axes']}" if origin["axes"] else "which keeps it whole")
        yield f"    on {steps[0]}"
        yield from (f"    -> {step}" for step in steps[1:])
