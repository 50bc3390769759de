"""`specc explain --tensor`: the layouts that one tensor has, and where they came from."""

from specc.errors import UsageError, nearest, printable
from specc.ir.graph import Value, producers
from specc.plan.cost import PlanCost
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Compute, ShardedValue
from specc.report.collectives import collective_data, collective_lines, transfer_spans
from specc.report.mirrors import mirror_data, mirror_text
from specc.report.origins import distinct, made_origins, origin_data, origin_lines, value_origins
from specc.report.summary import assumptions_text, setting
from specc.report.text import Json, bytes_text, columns, labelled, listed, paragraphs, shape_data, titled
from specc.spec.globs import grouped
from specc.spec.text.item import quoted


def tensor_named(plan: Plan, name: str) -> Value:
    values = weight_aliases(plan) | plan.graph.values
    if name not in values:
        raise UsageError(f"the plan has no tensor {quoted(name)}", printable(nearest(name, values)))
    return values[name]


def weight_aliases(plan: Plan) -> dict[str, Value]:
    """Returns PyTorch's name for the weight of each module that has a single linear layer, as `MODULE.weight`.

    Exporters transpose such a weight, and then call it something like `onnx::MatMul_800`.
    """
    layers = (node for node in plan.graph.nodes if node.path and plan.shardings.rules[node].features)
    aliases = {}
    for node, *others in grouped(layers, lambda node: node.path):
        weights = [value for value in node.operands if value.from_weights and value.rank > 1]
        if weights and not others and (alias := f"{node.path}.weight") not in plan.graph.values:
            aliases[alias] = weights[0]
    return aliases


def kind_of(plan: Plan, value: Value) -> str:
    if value.producer():
        return "output" if value in plan.graph.outputs else "activation"
    return "input" if value in plan.inputs else "weight" if value.known is None else "constant"


def tensor_data(price: PlanCost, value: Value) -> Json:
    plan = price.plan
    # A result is made as its node is split, whatever an annotation then turns it into.
    origins = [*value_origins(plan, value), *(made_origins(plan, value) if value.producer() else ())]
    spans = [span for span in transfer_spans(price) if span.communication and span.communication.value is value]
    return setting(price) | {
        "tensor": {
            "name": value.name,
            "kind": kind_of(plan, value),
            "dtype": value.type_name,
            "shape": shape_data(value.sizes),
            "node": next((node.name for node in producers([value])), None),
            "mirror": mirror_data(plan).get(value.name),
        },
        "layouts": [
            {
                "layout": layout.text(value.dims, plan.mesh),
                "stage": stage,
                "bytes": round(price.piece_bytes(value, layout)),
                "read_by": names,
            }
            for (_, layout, stage), names in _readers(plan, value).items()
        ],
        "origins": [origin_data(plan, origin) for origin in distinct(origins)],
        "collectives": [collective_data(price, span) for span in spans],
    }


def _readers(plan: Plan, value: Value) -> dict[ShardedValue, list[str]]:
    """Each way that the value is held, with the nodes that read it so."""
    readers: dict[ShardedValue, list[str]] = {held: [] for held in plan.holdings() if held.value is value}
    for action in plan.actions:
        if isinstance(action, Compute):
            for held in dict.fromkeys(action.operands):
                if held and held.value is value:
                    readers[held].append(action.node.name)
    return readers


def tensor_text(data: Json) -> str:
    tensor = data["tensor"]
    shape = "[?]" if tensor["shape"] is None else f"[{', '.join(map(str, tensor['shape']))}]"
    facts = [
        (tensor["kind"], " ".join(filter(None, [tensor["name"], tensor["dtype"], shape]))),
        ("made by", tensor["node"]),
        ("mirror group", mirror_text(tensor["mirror"])),
        ("assuming", assumptions_text(data)),
    ]
    rows = [
        [
            f"in stage {held['stage']}: " * (data["stages"] > 1) + held["layout"],
            f"{bytes_text(held['bytes'])} a rank",
            f"read by {listed(held['read_by'])}" if held["read_by"] else "",
        ]
        for held in data["layouts"]
    ]
    return paragraphs(
        labelled(facts),
        titled("layouts", columns(rows, "<><")),
        titled("came from", [*origin_lines(data["origins"])] or ["  no annotation: no split reaches it"]),
        titled("collectives", [*collective_lines(data["collectives"])]),
    )
