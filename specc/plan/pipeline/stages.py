"""Which pipeline stage runs each node."""

from collections.abc import Container, Iterable, Mapping, Set

from specc.errors import Faults, SpeccError
from specc.ir.graph import FLOATS, Graph, Node, Value, downstream, producers
from specc.rules import Rules
from specc.schemas.spec_pb2 import NodeAnnotation


def stages_of(graph: Graph, rules: Rules, annotated: Mapping[Node, NodeAnnotation]) -> dict[Node, tuple[int, ...]]:
    """A node with no annotation joins its latest producer. Each stage makes its own masks and rotary tables."""
    if not annotated:
        return dict.fromkeys(graph.nodes, (0,))
    home: dict[Node, int] = {}
    faults = Faults()
    for node in trunk(graph, rules, annotated):
        before = [producer for producer in predecessors(node, graph) if producer in home]
        latest = max(before, key=home.__getitem__, default=None)
        home[node] = annotated[node].stage if node in annotated else home[latest] if latest else 0
        if latest and home[latest] > home[node]:
            message = f"{node!r} is in stage {home[node]}, but reads from {latest!r} in stage {home[latest]}"
            faults.add(SpeccError(message, "values can only go on to later stages", place=annotated[node].place))
    faults.raise_any()

    stages: dict[Node, tuple[int, ...]] = {node: (stage,) for node, stage in home.items()}
    readers: dict[Node, set[int]] = {}
    outputs, last = set(graph.outputs), max(home.values())
    for producer in (
        producer for value in outputs for producer in length_producers([value], graph) if not value.producer()
    ):
        readers.setdefault(producer, set()).add(last)
    for node in reversed(graph.nodes):
        if node not in home:
            stages[node] = tuple(sorted(readers.get(node, ()))) or (last if outputs & {*node.results} else 0,)
        for producer in predecessors(node, graph):
            readers.setdefault(producer, set()).update(stages[node])
    return stages


def predecessors(node: Node, graph: Graph) -> list[Node]:
    """The nodes that must run before this one: for its operands, and for the lengths that only running tells."""
    direct = producers(node.operands)
    sizes = [value for value in node.operands if value.known is not None and not value.constant]
    return direct + length_producers(sizes, graph) if sizes else direct


def length_producers(values: Iterable[Value], graph: Graph) -> list[Node]:
    origins = (graph.origins[atom][0] for value in values for atom in value.symbols if atom.kind == "opaque")
    return producers(origins)


def trunk(graph: Graph, rules: Rules, annotated: Container[Node]) -> list[Node]:
    """The nodes that belong to one stage: the costly and the annotated ones, and all that follows from them."""
    found, from_inputs = dict[Node, None](), downstream(graph, graph.inputs)
    for node in graph.nodes:
        follows = not found.keys().isdisjoint(predecessors(node, graph))
        if follows or node in annotated or _is_costly(node, rules, from_inputs):
            found[node] = None
    return list(found)


def _is_costly(node: Node, rules: Rules, from_inputs: Set[Value]) -> bool:
    """A lookup by position alone, such as T5's bias, counts as a mask does: it follows from the inputs' lengths."""
    rule = rules[node]
    if all(value.from_weights for value in node.results):
        return False
    has_table = any(value.is_weight and value.rank > 1 for value in node.operands)
    is_product = rule.features is not None and rule.loops[rule.features[0]].size != 1
    is_float = any(value.dtype in FLOATS for value in node.results)
    return (
        is_product
        or rule.experts is not None
        or (rule.lookup is not None and has_table and not from_inputs.isdisjoint(node.operands))
        or "Conv" in node.op
        or ((rule.is_fallback or bool(node.subgraphs)) and is_float and node.op != "Range")
    )
