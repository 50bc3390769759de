"""What each value is called in the rank graphs."""

from specc.ir.graph import Value
from specc.layout.layout import Layout
from specc.plan.plan import Plan

LocalNames = dict[tuple[Value, Layout], str]


def local_names(plan: Plan) -> LocalNames:
    """An input or output has its own name in the layout of its port, and any other value in its first layout."""
    names: LocalNames = {}
    named: set[Value] = set()
    taken = set(plan.graph.taken)
    ports = [*plan.inputs.items(), *((held.value, held.layout) for held in plan.outputs)]
    for value, layout in (*ports, *(held[:2] for held in plan.holdings())):
        if (value, layout) not in names:
            name = value.name
            while value in named and name in taken:
                name += "'"
            names[value, layout] = name
            named.add(value)
            taken.add(name)
    return names


def reserved_names(plan: Plan, names: LocalNames) -> set[str]:
    """What no temporary may be called."""
    return {*plan.graph.taken, *names.values()}
