"""What a model holds, and the names in it that a spec can match."""

import fnmatch
from collections.abc import Callable, Hashable, Iterable, Sequence

from specc.ir.graph import FLOATS, Call, Graph, Node, Value
from specc.ir.names import layer_pattern
from specc.report.text import Json, bytes_text, columns, paragraphs, shape_data, titled
from specc.spec.globs import fold_layers, grouped

_FORMAT = 1
_OPERATORS_SHOWN = 6


def inspection(graph: Graph) -> Json:
    """What `specc inspect --json` prints. Each `pattern` matches exactly its `names`."""
    nodes: list[Node | Call] = [*graph.nodes, *graph.calls]
    operators: dict[str, dict[str, None]] = {}  # over all layers: exporters keep shared work in the first alone
    for node in nodes:
        operators.setdefault(layer_pattern(node.path), {})[node.op] = None
    modules = {node.path: {"ops": list(operators[layer_pattern(node.path)])} for node in nodes if node.path}
    node_names = {name for node in nodes for name in (node.name, node.path)}
    weights = _weights(graph)

    def tensors(values: Iterable[Value], describe: Callable[[Value], Json] = _type) -> list[Json]:
        return _folded({value.name: describe(value) for value in values}, graph.values)

    return {
        "format": _FORMAT,
        "opsets": graph.opsets,
        "dims": graph.symbolic_dims,
        "inputs": tensors(graph.inputs),
        "outputs": tensors(graph.outputs),
        "weight_bytes": sum(value.nbytes for value in weights),
        "weights": tensors(weights, lambda value: _type(value) | {"bytes": value.nbytes, "used_by": _users(value)}),
        "modules": _folded(modules, node_names),
        "nodes": [_node(node) for node in nodes],
    }


def inspection_text(data: Json) -> str:
    opsets = ", ".join(f"{domain or 'opset'} {version}" for domain, version in data["opsets"].items())
    count = sum(len(row["names"]) for row in data["weights"])
    loose = [node for node in data["nodes"] if not node["module"]]
    sections = {
        "inputs": [[*_name_cells(row), _type_text(row)] for row in data["inputs"]],
        "outputs": [[*_name_cells(row), _type_text(row)] for row in data["outputs"]],
        "weights": [
            [*_name_cells(row), _type_text(row), ", ".join(row["used_by"][:2])] for row in _alike(data["weights"])
        ],
        "modules": [[*_name_cells(row), _operators_text(row["ops"])] for row in data["modules"]],
        "nodes in no module": [
            [node["name"], node["op"], "-> " + ", ".join(f"{out['name']} {_type_text(out)}" for out in node["outputs"])]
            for node in loose
        ],
    }
    has_modules = len(loose) < len(data["nodes"])
    return paragraphs(
        [f"{opsets}; {len(data['nodes'])} nodes; {count} weights of {bytes_text(data['weight_bytes'])}"],
        *(titled(title, columns(rows, "<<<<")) for title, rows in sections.items()),
        ["--json also lists each module's nodes, with the names of their results"] if has_modules else [],
    )


def _weights(graph: Graph) -> list[Value]:
    """The large constants, and the small stored ones that are no shape, index or scalar."""
    large, stored = set(graph.weights()), {tensor.name for tensor in graph.source.proto.graph.initializer}
    return [
        value
        for value in graph.values.values()
        if value in large or (value.name in stored and value.uses() and value.rank and value.dtype in FLOATS)
    ]


def _type(value: Value) -> Json:
    kind = value.container.WhichOneof("value").removesuffix("_type") if value.container else value.type_name
    return {"dtype": kind, "shape": shape_data(value.sizes)}


def _users(value: Value) -> list[str]:
    """A weight's own name often says nothing: `onnx::MatMul_787`."""
    return list(dict.fromkeys(layer_pattern(node.path) or node.name for node, _ in value.uses()))


def _node(node: Node | Call) -> Json:
    return {
        "name": node.name,
        "op": node.op,
        "module": node.path,
        "inputs": [value.name if value else "" for value in node.inputs],
        "outputs": [{"name": value.name} | _type(value) for value in node.writes if value],
    }


def _folded(descriptions: dict[str, Json], universe: Iterable[str]) -> list[Json]:
    """A row for each run of layers that are described alike, in the model's order."""
    everything, position = list(universe), {name: index for index, name in enumerate(descriptions)}

    def fits(glob: str, names: Sequence[str]) -> bool:
        return set(fnmatch.filter(everything, glob)) == set(names)

    rows = [
        {"pattern": pattern, "names": sorted(names, key=position.__getitem__)} | descriptions[names[0]]
        for alike in grouped(descriptions, lambda name: repr(descriptions[name]))
        for pattern, names in fold_layers(alike, fits).items()
    ]
    return sorted(rows, key=lambda row: position[row["names"][0]])


def _alike(weights: list[Json]) -> Iterable[Json]:
    """Joins the anonymous weights that do one job in repeated layers. No glob stands for them."""

    def job(row: Json) -> Hashable:
        is_anonymous = len(row["names"]) == 1 and any("*" in user for user in row["used_by"])
        return repr([row["dtype"], row["shape"], row["used_by"]]) if is_anonymous else row["pattern"]

    for first, *others in grouped(weights, job):
        names = [name for row in (first, *others) for name in row["names"]]
        yield first | {"names": names, "pattern": first["pattern"] + ", ..." * bool(others)}


def _name_cells(row: Json) -> list[str]:
    return [row["pattern"], f"x{len(row['names'])}" if len(row["names"]) > 1 else ""]


def _type_text(row: Json) -> str:
    return f"{row['dtype']} [{'?' if row['shape'] is None else ','.join(map(str, row['shape']))}]".strip()


def _operators_text(operators: list[str]) -> str:
    return ", ".join(operators[:_OPERATORS_SHOWN] + ["..."] * (len(operators) > _OPERATORS_SHOWN))
