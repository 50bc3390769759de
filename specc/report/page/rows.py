"""The page's rows: each input, node and collective in the order of the program, with the tensors that it touches."""

import itertools
from collections.abc import Iterable

from specc.bundle.record.tables import Table
from specc.ir.graph import FLOATS, Node, Value
from specc.layout.cut import Factor, factors
from specc.layout.layout import Layout
from specc.layout.size import Shape, evaluate
from specc.plan.constraints.strategy import strategy_text
from specc.plan.cost import PlanCost, Span
from specc.plan.schedule.actions import Compute, ShardedValue, StageSend
from specc.report.collectives import causes, collective_data
from specc.report.mirrors import mirror_data, mirror_text
from specc.report.node import candidate_data, main_nodes
from specc.report.origins import Origin, Subject, node_origins, value_origins
from specc.report.page.layers import INPUTS, layer_of
from specc.report.replicated import repeats, why_repeated
from specc.report.tensor import kind_of, weight_aliases
from specc.report.text import Json, bytes_text, seconds_text
from specc.spec.globs import grouped

_MOST_CANDIDATES = 6


class PageRows:
    """Builds the page's rows from a plan and its cost."""

    def __init__(self, price: PlanCost) -> None:
        self.price, self.plan, self.counter = price, price.plan, price.cost_model.counter
        self.rows: list[Json] = []
        self.layer_names: list[str] = []  # one for each row
        self.layouts: list[Json] = []
        self._layouts: Table[tuple[Shape, Layout]] = Table(self.layouts, lambda key: self._layout(*key))
        self._values = {value: index for index, value in enumerate(self.plan.graph.values.values())}
        self._makers: dict[ShardedValue, int] = {}  # the row after which a tensor is there
        self._links: dict[Subject, Json] = {}  # where a click on a node's or tensor's name leads
        self.candidates: list[list[Json]] = []
        self._candidates: dict[object, int] = {}
        self._repeats, self._mirrors = repeats(self.plan), mirror_data(self.plan)

        for held in self.plan.holdings():
            if self.plan.inputs.get(held.value) == held.layout:
                self._add({"op": "input", "name": held.value.name}, INPUTS, held.stage, [], [held])
        for _, spans in itertools.groupby(price.timeline, lambda span: id(span.action)):
            self._add_action(list(spans))
        for row in self.rows:
            row["origins"] = self._origins(row["origins"])
        self._aliases = {value: alias for alias, value in weight_aliases(self.plan).items()}
        self.values = [self._value(value) for value in self._values]
        # The scripts find a node by its own name or its result's. `--node` also takes a module's path.
        modules = grouped((node for node in self.plan.graph.nodes if node.path), lambda node: node.path)
        self.modules = [(nodes[0].path, self._row_for(main_nodes(self.plan, nodes))) for nodes in modules]

    def _row_for(self, nodes: Iterable[Node]) -> int:
        """Returns the row of the costliest of the nodes."""
        return int(max((self._links[node]["row"] for node in nodes), key=lambda row: self.rows[row]["seconds"]))

    def link(self, held: ShardedValue) -> Json:
        made = {"row": self._makers[held], "held": self._held(held)} if held in self._makers else {}
        return {"name": held.value.name} | self._links.get(held.value, {}) | made

    def _add_action(self, spans: list[Span]) -> None:
        action = spans[0].action
        if isinstance(action, Compute):
            for span in spans[:-1]:
                self._add_collective(span, action.node, [])
            self._add_node(spans[-1], action, inner=range(len(self.rows) - len(spans) + 1, len(self.rows)))
            return
        held = action.source
        for span in spans:
            if span.communication:
                made = ShardedValue(held.value, span.communication.step.target, span.stage)
                self._add_collective(span, action.reader or held.value.producer(), [held, made])
                held = made
        if held in self._makers:  # what is left is a local slice
            self._makers[action.target] = self._makers[held]

    def _add_node(self, span: Span, action: Compute, inner: Iterable[int]) -> None:
        node, plan = action.node, self.plan
        axes = self._repeats[node]
        repeated = f"over {plan.mesh.label(axes)}: {why_repeated(plan, node, axes)}" if axes else ""
        facts = [
            ("time", seconds_text(span.seconds)),
            ("attributes", ", ".join(f"{key}={value}" for key, value in node.attrs.items())),
            ("repeated", repeated),
        ]
        fields = {"op": node.op, "name": node.name, "module": node.path, "is_node": True, "facts": facts}
        fields |= {"is_split": not action.assignment.is_replicated, "origins": node_origins(plan, node)}
        fields |= {"repeated": repeated, "candidates": self._candidates_of(node)}
        operands = [held for held in dict.fromkeys(action.operands) if held and _is_data(held.value)]
        self._links.setdefault(node, {"name": node.name, "row": len(self.rows)})
        self._add(fields | _timing(span), layer_of(node), span.stage, operands, filter(None, action.results))
        self.rows[-1]["after"] += inner

    def _candidates_of(self, node: Node) -> int:
        """Nodes that are alike, among neighbours that are alike, share one list."""
        shardings = self.plan.shardings

        def setting(value: Value) -> object:
            wanted = tuple(shardings.needed(*use) for use in value.uses()) if value.rank else ()
            layouts = shardings.pinned(value), shardings.made(value), wanted
            return value.dims, value.dtype, kind_of(self.plan, value), value.from_weights, layouts

        key = (shardings.rules[node], shardings.assignments[node], *map(setting, (*node.operands, *node.results)))
        if key not in self._candidates:
            self._candidates[key], found = len(self.candidates), candidate_data(self.price, node)
            self.candidates.append(
                [_candidate(it) for at, it in enumerate(found) if at < _MOST_CANDIDATES or it["chosen"]]
            )
        return self._candidates[key]

    def _add_collective(self, span: Span, node: Node | None, tensors: list[ShardedValue]) -> None:
        """`tensors` are its operand and result. A node's own halo or statistics have none that the plan names."""
        data = collective_data(self.price, span)
        facts = [
            ("cost", f"{bytes_text(data['bytes'])} to the busiest rank, {seconds_text(span.seconds)}"),
            ("group", f"{data['group_size']} ranks along {data['axes']}"),
            ("from", data["source"]),
            ("why", data["why"]),
            ("bucket", "it is sent in the AllReduce before" * data["joins"]),
        ]
        fields = {
            "op": data["op"],
            "name": data["tensor"],
            "module": data["module"],
            "is_transfer": True,
            "facts": facts,
            "axes": data["axes"],
            "bytes": bytes_text(data["bytes"]),
            "origins": causes(self.plan, span),
            "joins": data["joins"],
        }
        if isinstance(span.action, StageSend):
            fields["sender"] = span.action.source.stage
        self._add(fields | _timing(span), layer_of(node) if node else "", span.stage, tensors[:1], tensors[1:])

    def _add(
        self, fields: Json, layer: str, stage: int, operands: list[ShardedValue], results: Iterable[ShardedValue]
    ) -> None:
        made, index = list(results), len(self.rows)
        blank = {"module": "", "is_node": False, "is_transfer": False, "seconds": 0, "facts": [], "origins": []}
        after = list(dict.fromkeys(self._makers[held] for held in operands if held in self._makers))
        tensors = {"operands": [*map(self._held, operands)], "results": [*map(self._held, made)]}
        self.rows.append(blank | fields | tensors | {"stage": stage, "after": after})
        self.layer_names.append(layer)
        self._makers.update((held, index) for held in made)
        for held in (*made, *operands):
            self._links.setdefault(held.value, {"name": held.value.name, "row": index, "held": self._held(held)})

    def _held(self, held: ShardedValue) -> Json:
        layout = self._layouts[held.value.dims, held.layout]
        return {"value": self._values[held.value], "layout": layout, "stage": held.stage}

    def _value(self, value: Value) -> Json:
        size = bytes_text(self.counter.bytes(value, Layout.replicated(value.rank)))
        note = (kind := kind_of(self.plan, value)) + (f", {value.type_name}, {size} in all" if value.dtype else "")
        origins, mirror = self._origins(value_origins(self.plan, value)), mirror_text(self._mirrors.get(value.name))
        names = {"name": value.name, "alias": self._aliases.get(value)}
        return names | {"kind": kind, "note": note, "origins": origins, "mirror": mirror}

    def _origins(self, origins: Iterable[Origin]) -> list[Json]:
        def through(origin: Origin) -> Json | None:
            steps = itertools.islice(origin.way(self.plan), 1, None)
            return next((self._links[step] for step in steps if step in self._links), None)

        return [
            {"place": one.place, "axes": self.plan.mesh.label(one.axes), "through": through(one)} for one in origins
        ]

    def _layout(self, shape: Shape, layout: Layout) -> Json:
        overlapping = {cut.axes for _, cut in layout.placed() if cut.overlaps}

        def factor(part: Factor) -> Json:
            size = evaluate(part.size, self.counter.lengths)
            return {"size": size, "axes": part.axes} | ({"overlaps": True} if part.axes in overlapping else {})

        mesh, text = self.plan.mesh, layout.text(shape, self.plan.mesh)
        dims = [
            {"text": Layout((cuts,)).text((length,), mesh)[1:-1], "factors": [*map(factor, factors(cuts, length))]}
            for cuts, length in zip(layout.dims, shape, strict=True)
        ]
        return {"text": text, "dims": dims, "suffix": text.removeprefix(layout.resolved.text(shape, mesh))}


def _candidate(found: Json) -> Json:
    layouts = f"{', '.join(found['operands'])} -> {', '.join(found['results'])}"
    cells = [seconds_text(found["seconds"]), bytes_text(found["weight_bytes"]), strategy_text(found["strategy"])]
    return {"chosen": found["chosen"], "cells": cells, "layouts": layouts}


def _is_data(value: Value) -> bool:
    """Shapes, axes and scalars would only crowd the page."""
    return value.known is None or (value.rank > 0 and value.dtype in FLOATS)


def _timing(span: Span) -> Json:
    return {"start": span.start, "seconds": span.seconds, "time": seconds_text(span.seconds)}
