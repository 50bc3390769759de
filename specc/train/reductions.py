"""Making the parts of a batch add up to the whole batch's loss, or finding the node that prevents it.

The sharding rules tell where rows meet. They may meet only in reductions, which are of two kinds:

- A *total* depends on no parameter, as the number of labels that count does. The trainer works it out for the whole
  batch before the step, and every part takes it as an input.
- Any other sum is *estimated*: a part divides its own sum by its share of the rows. A part's mean is an estimate as
  it is. The estimates, weighted by the shares, add up to the whole batch's value, and so does any affine function of
  them. The loss must be such a function, and then the same holds for its gradient.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from specc.autodiff.forward import load_for_gradients
from specc.autodiff.gradients.reduction import label_weights
from specc.autodiff.terms import Term
from specc.errors import SpeccError
from specc.ir.batch import batch_dimensions, depends_on
from specc.ir.graph import FLOATS, Graph, Node, Use, Value
from specc.ir.inputs import declared_inputs
from specc.ir.write import write_model
from specc.layout.size import Size, quotient
from specc.passes.fold import remove_dead_nodes
from specc.passes.rewrite import Editor, rewrite
from specc.plan.plan import Plan
from specc.rules import rule_of
from specc.rules.rows import by_rows, counts_rows, keeps_rows_apart, split_by_rows
from specc.rules.rule import Kind, Rule
from specc.source.model import Source
from specc.train.losses import LABELS, LOSS_SCOPE, is_classification


class Total(NamedTuple):
    name: str
    reduction: str  # how the parts' values combine: "mean", or one of a rule's reductions
    is_length: bool = False  # a multiple of the number of rows, which stays a part's own where it is a shape


@dataclass(frozen=True)
class BatchReductions:
    """How a model that ends in its loss reduces over the rows of its batch."""

    axes: Mapping[str, int]  # of the inputs that have rows
    sums: Collection[str]  # the values that a part estimates by dividing by its share
    totals: Collection[Total]
    totals_model: onnx.ModelProto | None  # gives one part's value of each total


def batch_reductions(forward: Source, plan: Plan, parameters: Collection[str]) -> BatchReductions:
    """Raises, with the node and the reason, if parts would not give the whole batch's update."""
    declared = {value.name: value.dims for value in declared_inputs(forward.proto.graph, {})}
    rows = [(value.name, dim) for value, dim in batch_dimensions(plan.graph)]
    unbound = {str(declared[name][dim]) for name, dim in rows}
    dims = {it.name: it.size for it in plan.spec.dims if it.name not in unbound} | plan.graph.batch_aliases
    graph = load_for_gradients(forward, parameters, dims, {it.name: it.value for it in plan.spec.fix})
    _spell_out_means(graph)
    walk = _Walk(graph, next((graph.values[name].dims[dim] for name, dim in rows), 1), parameters)
    for node in graph.nodes:
        walk.visit(node)
    walk.check_loss(graph.outputs[0])
    totals = list(walk.totals.values())
    return BatchReductions(walk.axes, walk.sums, totals, _totals_model(graph, list(walk.totals)) if totals else None)


def estimate_loss(graph: Graph, found: BatchReductions, share: Term, total_input: Callable[[Value], Value]) -> None:
    """Rewrites the forward pass so that its loss is one part's estimate of the whole batch's."""
    _spell_out_means(graph)
    for total in found.totals:
        value = graph.values[total.name]
        if value.constant:
            raise parts_refused(
                f'"{value.name}" depends on the number of rows, which --dim has bound; leave it unbound'
            )
        whole = total_input(value)
        for node, index in _data_uses(value) if total.is_length else value.uses():
            node.replace_input_with(index, whole)

    def rule(emit: Editor, node: Node) -> str | None:
        if not node.results or node.results[0].name not in found.sums:
            return None
        own = Term(emit, emit.again(node)[0], node.output().dtype)
        return (own / Term(emit, share.name, share.dtype).cast(own.dtype)).name

    rewrite(graph, rule)


def _spell_out_means(graph: Graph) -> None:
    """Writes out the reduction inside each classification loss, whose mean is a sum divided by the labels' weights."""

    def rule(emit: Editor, node: Node) -> list[str] | None:
        if not is_classification(node) or (mode := node.parameter("reduction", "mean")) == "none":
            return None
        each, *others = emit.again(node, reduction="none")
        axes = range(node.input(1).rank)
        total = Term(emit, each, node.output().dtype).sum(axes, keep=False)
        if mode == "mean":
            total /= label_weights(emit, node)[1].sum(axes, keep=False)
        return [total.name, *others]

    rewrite(graph, rule)


class _Walk:
    """Follows the rows, and the reductions over them, from the inputs to the loss."""

    def __init__(self, graph: Graph, batch: Size, parameters: Collection[str]) -> None:
        self.batch = batch
        inputs = _rows_of_inputs(graph, self.batch, parameters)
        self.axes = {value.name: dim for value, dim in inputs.items()}
        self.layouts = {value: by_rows(value, dim, self.batch) for value, dim in inputs.items() if self.batch != 1}
        self.sums: list[str] = []
        self.totals: dict[Value, Total] = {}
        self._in_step = {graph.values[name] for name in parameters}  # what cannot be worked out before the step
        self._estimates: dict[Value, Node] = {}  # each with a reduction that it comes from
        self._from_totals: set[Value] = set()
        self._growing: dict[Value, Node] = {}  # the estimates of sums that no total has scaled

    def visit(self, node: Node) -> None:
        rule = rule_of(node)
        if node.is_random and node.op != "Dropout":  # a step's Dropout depends on each element's place in the batch
            raise parts_refused(f"{node!r} would draw other numbers for a part than for the whole batch")
        self._take_lengths(node, rule)
        if node.is_random or not self._in_step.isdisjoint(node.operands):
            self._in_step.update(node.results)
        if not self._from_totals.isdisjoint(node.operands):
            self._from_totals.update(node.results)
        if not self._estimates.keys().isdisjoint(node.operands):
            self._combine(node, rule)
        elif self._reduces_rows(node, rule):
            self._reduce(node, rule)
        elif not self._keeps_rows_apart(node, rule):
            raise parts_refused(f"{node.origin!r} {_cause(rule, self.batch, node)}")

    def check_loss(self, loss: Value) -> None:
        """A model with a fixed batch has the number of its rows as a constant, which nothing marks as such."""
        if isinstance(self.batch, int) and (loss in self._growing or loss not in self._estimates):
            subject = repr(self._growing[loss]) if loss in self._growing else "the model"
            raise parts_refused(
                f"{subject} reduces a batch that is fixed at {self.batch}, so it is not clear whether the loss is a "
                "sum or a mean; export the model with a dynamic batch"
            )

    def _take_lengths(self, node: Node, rule: Rule) -> None:
        """Gives the whole batch's number of rows to a node that computes with it."""
        for index, (value, tensor) in enumerate(zip(node.inputs, rule.operands, strict=False)):
            if value and tensor and value.known is not None and counts_rows(value, self.batch):
                per_row = [quotient(length, self.batch) for length in value.known.flat]
                if all(it is not None and not depends_on(it, self.batch) for it in per_row):
                    self.totals[value] = Total(value.name, "sum", is_length=True)
                    node.replace_input_with(index, whole := Value(value.name, value.dtype, value.sizes))
                    self._add_total(whole)

    def _add_total(self, value: Value) -> None:
        self._from_totals.add(value)
        self._in_step.add(value)  # all totals are worked out at once, so none can use another

    def _reduces_rows(self, node: Node, rule: Rule) -> bool:
        if rule.moves or len(node.results) > 1 or any(map(node.has_input, rule.bias_operands)):
            return False
        if self.batch == 1:  # one row shows in no shape, so only the loss that specc added is known to reduce
            return bool(rule.reduction) and node.name.startswith(f"{LOSS_SCOPE}/")
        assignment = split_by_rows(node, rule, self.batch, self.layouts)
        return assignment is not None and bool(rule.reduced_axes(assignment))

    def _keeps_rows_apart(self, node: Node, rule: Rule) -> bool:
        if self.batch == 1:  # only statistics over a first dimension of 1 can be seen
            firsts = (tensor.dims[0] for tensor in rule.operands[:1] if tensor and tensor.dims)
            return not any(rule.loops[it].kind is Kind.SHARED and rule.sizes[it] == 1 for dim in firsts for it in dim)
        return keeps_rows_apart(node, rule, self.batch, self.layouts)

    def _reduce(self, node: Node, rule: Rule) -> None:
        """Records a reduction over the rows as a total or as an estimate."""
        result = node.output()
        if any(depends_on(length, self.batch) for length in result.dims):
            raise parts_refused(f"{node.origin!r} makes each row depend on the others")
        if result not in self._in_step:
            self.totals[result] = Total(result.name, "mean" if rule.is_mean else rule.reduction)
            self._add_total(result)
        elif rule.reduction == "sum" and result.dtype in FLOATS:
            self._estimates[result] = node.origin
            self.sums += [] if rule.is_mean else [result.name]
            if not rule.is_mean and result not in self._from_totals:
                self._growing[result] = node.origin
        else:
            raise parts_refused(f"{node.origin!r} needs all rows at once, since what it reduces is made in the step")

    def _combine(self, node: Node, rule: Rule) -> None:
        """The node reads an estimate, so it must be affine in the estimates and have nothing to do with single rows."""
        slots = {index: value for index, value in enumerate(node.reads) if value and value in self._estimates}
        source = self._estimates[next(iter(slots.values()))]
        is_understood = self.batch == 1 or keeps_rows_apart(node, rule, self.batch, self.layouts)
        if not is_understood or any(value in self.layouts for value in node.results):
            raise parts_refused(f"{node.origin!r} gives each row what {source!r} has found over all rows")
        if not any(slots.keys() <= set(group) for group in rule.linear_operands):
            raise parts_refused(f"{node.origin!r} is not linear in what {source!r} adds up over all rows")
        self._estimates.update(dict.fromkeys(node.results, source))
        is_addition = any(len(group) > 1 for group in rule.linear)
        is_scaled = not is_addition and not self._from_totals.isdisjoint(set(node.operands) - self._estimates.keys())
        for value in (value for value in slots.values() if value in self._growing and not is_scaled):
            self._growing.update(dict.fromkeys(node.results, self._growing[value]))


def _rows_of_inputs(graph: Graph, batch: Size, parameters: Collection[str]) -> dict[Value, int]:
    """Returns the dimension that has the rows, for each input that has one."""
    inputs = [value for value in graph.inputs if value.name not in parameters]
    if isinstance(batch, int):
        return {it: 0 for it in inputs if it.rank and (it.dims[0] == batch or it.name == LABELS)}
    for labels in (value for value in inputs if value.name == LABELS):
        for node, _ in labels.uses():
            if node.op == "Reshape" and node.name.startswith(f"{LOSS_SCOPE}/"):
                labels.sizes = node.output().sizes  # a length such as `batch*sequence`, which no input can declare
    return {it: dim for it in inputs for dim, length in enumerate(it.dims) if depends_on(length, batch)}


def _cause(rule: Rule, batch: Size, node: Node) -> str:
    """Says why a node does not compute each row by itself."""
    if any(counts_rows(value, batch) for value in node.operands):
        return "depends on the number of rows, or on a row's place among them"
    if rule.exchanges:
        return "takes statistics over all rows"
    return "may make each row depend on the others" if rule.is_fallback else "makes each row depend on the others"


def _data_uses(value: Value) -> list[Use]:
    return [use for use in value.uses() if rule_of(use.node).operands[use.operand]]


def _totals_model(graph: Graph, totals: list[Value]) -> onnx.ModelProto:
    """Cuts the graph down to what the totals need."""
    graph.outputs.clear()
    graph.outputs.extend(totals)
    remove_dead_nodes(graph)
    model = write_model(graph)
    read = {name for node in model.graph.node for name in node.input} | {value.name for value in totals}
    unread = {value.name for value in graph.inputs if not value.uses()} - read
    for info in [info for info in model.graph.input if info.name in unread]:
        model.graph.input.remove(info)
    return model


def parts_refused(cause: str) -> SpeccError:
    return SpeccError(
        "running the batch in parts would not give the whole batch's update",
        cause,
        "leave out --accumulate; --recompute and --dp save memory and keep the batch whole",
    )
