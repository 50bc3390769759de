"""A training step: the model, its loss, the gradients and the update, as one ordinary ONNX model."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from specc.autodiff.forward import Appender, load_for_gradients
from specc.autodiff.gradients.normalisation import safe_softmax
from specc.autodiff.reverse import backward
from specc.autodiff.terms import Term
from specc.errors import SpeccError
from specc.ir.batch import batch_of
from specc.ir.graph import Graph, Node, Value
from specc.ir.names import fresh
from specc.ir.write import write_model
from specc.layout.size import evaluate
from specc.passes.pipeline import run_passes
from specc.passes.rewrite import Editor
from specc.plan.pipeline.stages import trunk
from specc.plan.plan import Plan
from specc.schemas.training_pb2 import TrainingStep
from specc.source.constant import Constant
from specc.source.model import Source
from specc.spec.training import write_training
from specc.train.dropout import hash_dropouts
from specc.train.lineage import Lineage, StepModel, key_of
from specc.train.losses import LOSS_SCOPE
from specc.train.optimizers import Optimizer
from specc.train.parameters import is_setting, running_statistics
from specc.train.precision import HALF_TYPES, SCALE_STATE, LossScale, narrow_products
from specc.train.recompute import blocks_of, gather_again, recompute
from specc.train.reductions import BatchReductions, batch_reductions, estimate_loss
from specc.train.update import Statistic, StepInputs, Update
from specc.train.weights import Weights


class Recipe(NamedTuple):
    """The options that shape a training step."""

    optimizer: Optimizer
    clip_norm: float | None = None
    has_parts: bool = False
    recompute: bool = False
    mixed_precision: str | None = None
    shard_parameters: bool = False


def build_step(
    forward: Source, plan: Plan, names: Sequence[str], recipe: Recipe
) -> tuple[StepModel, BatchReductions | None]:
    """Returns the step and, if it runs in parts, how they add up. `forward` ends in its loss, and `plan` is its own.

    A weight with no gradient goes back to being a constant.
    """
    builder = _Builder(forward, plan, names, recipe, None)
    if len(builder.lineage.backward.pieces) < len(names):
        return build_step(forward, plan, list(builder.lineage.backward.pieces), recipe)
    if not (recipe.has_parts and names):
        return builder.finish(), None
    reductions = batch_reductions(forward, plan, names)
    return _Builder(forward, plan, names, recipe, reductions).finish(), reductions


class _Builder:
    """Its methods that take the graph are the passes that turn a forward pass into a step."""

    def __init__(
        self, forward: Source, plan: Plan, names: Sequence[str], recipe: Recipe, reductions: BatchReductions | None
    ) -> None:
        self.plan, self.recipe, self.reductions = plan, recipe, reductions
        self.statistics = running_statistics(plan.graph)
        dims, fix = {it.name: it.size for it in plan.spec.dims}, {it.name: it.value for it in plan.spec.fix}
        self.graph = graph = load_for_gradients(forward, [*names, *self.statistics], dims, fix)
        self.emit, self.loss = Appender(graph), graph.outputs[0]
        self.state = StepInputs(self.emit, TrainingStep(loss=self.loss.name, optimizer=recipe.optimizer._name))
        self.weights = [graph.values[name] for name in names if not is_setting(graph.values[name])]
        self.stages = {value.name: plan.stages[node][0] for node in plan.graph.nodes for value in node.results}
        self.twins: dict[str, str] = {}
        self.share = self.state.setting("share", self.loss.dtype) if reductions else None
        self.scale: LossScale | None = None
        run_passes(graph, [self.estimate_loss, self.hash_dropouts, self.narrow_products, self.add_gradients])

    def finish(self) -> StepModel:
        self.weights = [self.graph.values[name] for name in self.lineage.backward.pieces]
        _check(self.graph, self.weights)
        passes = [self.place_in_stages, _threshold_softmaxes, self.save_memory, self.add_update, _leave_scopes]
        run_passes(self.graph, passes)
        model = write_model(self.graph)
        write_training(model, self.state.description)
        if self.plan.stage_axis.size == 1:
            self.lineage.stages.clear()
        return StepModel(model, self.state.description, self.lineage)

    def estimate_loss(self, graph: Graph) -> None:
        if self.reductions and self.share:
            estimate_loss(graph, self.reductions, self.share, self.state.add_total)

    def hash_dropouts(self, graph: Graph) -> None:
        setting = partial(self.state.setting_name, dtype=TensorProto.INT64)
        first_row = partial(setting, "first_row") if self.reductions else None
        hash_dropouts(graph, batch_of(self.plan.graph), partial(setting, "number"), first_row)

    def narrow_products(self, graph: Graph) -> None:
        if self.recipe.mixed_precision:
            narrow_products(graph, HALF_TYPES[self.recipe.mixed_precision], self.twins)

    def add_gradients(self, _: Graph) -> None:
        self.emit.scope = LOSS_SCOPE
        if self.recipe.mixed_precision == "float16":
            self.scale = LossScale(*(self.state.add_zeros(name, TensorProto.FLOAT, ()) for name in SCALE_STATE))
        seed = self.scale.factor(self.loss.dtype) if self.scale else None
        seed = seed * self.share if seed and self.share else seed or self.share
        self.lineage = Lineage(
            backward(self.emit, self.loss, self.weights, seed=seed, stage_of=self.stage_of), self.twins
        )

    def add_update(self, graph: Graph) -> None:
        description = self.state.description
        self.emit.scope, loss = LOSS_SCOPE, Term(self.emit, self.loss.name, self.loss.dtype)
        description.sums.append((loss := self.summed(loss, self.loss.producer())).name)
        if self.share or self.recipe.recompute:  # the phases are marked, and results come from the last
            graph.outputs.clear()
            description.loss = self.emit.add_output(f"{self.loss.name}.mean", description.sums[0], self.loss)
        norms = [node for node in graph.nodes if node.op == "BatchNormalization" and node.parameter("training_mode")]
        statistics = [statistic for node in norms for statistic in self.statistics_of(node)]
        update = Update(self.state, self.lineage, self.recipe.optimizer, self.recipe.clip_norm, self.scale)
        update.apply(self.weights, loss, statistics)

    def stage_of(self, node: Node) -> int:
        """Returns the stage of the forward node whose work this node does."""
        return self.stages.get(key_of(node.origin), 0)

    def summed(self, term: Term, origin: Node | None) -> Term:
        """This part's addend to a mean over the batch."""
        term = term * self.share.cast(term.dtype) if self.share else term
        self.lineage.stages[term.name] = self.stage_of(origin) if origin else 0
        return term

    def place_in_stages(self, graph: Graph) -> None:
        """What only makes masks or rearranges weights is left to the stages that read it."""
        forward, stages, found = self.plan, self.lineage.stages, self.lineage.backward
        placed = {key_of(node) for node in trunk(forward.graph, forward.shardings.rules, ())}
        stages |= {key_of(it): self.stage_of(it) for it in graph.nodes if key_of(it.origin) in placed}
        stages |= {name: self.stage_of(origin) for name, origin in found.made_for.items()}
        stages |= {
            it.name: stage for own in found.pieces.values() for stage, it in own.items() if it.name in found.sums
        }

    def save_memory(self, graph: Graph) -> None:
        lineage = self.lineage
        late = [node for node in graph.nodes if key_of(node) in lineage.backward.made_for]
        if self.recipe.recompute:
            blocks = blocks_of(self.plan)
            copies = recompute(graph, lambda node: blocks.get(key_of(node.origin)), late, lineage.twins)
            lineage.stages |= {key_of(copy): self.stage_of(original) for copy, original in copies.items()}
            lineage.originals |= {key_of(copy): key_of(original) for copy, original in copies.items()}
            late = [node for node in graph.nodes if node in copies or key_of(node) in lineage.backward.made_for]
        if self.recipe.shard_parameters:
            lineage.stored_copies += gather_again(graph, set(self.weights), late, lineage.twins)

    def statistics_of(self, node: Node) -> Iterator[Statistic]:
        """Works out what a batch norm's running statistics are to move towards.

        onnxruntime's kernel writes over the statistics that it is given, so it gets others, which nothing reads.
        """
        x, axes = Term(self.emit, node.input().name, node.input().dtype), [0, *range(2, node.input().rank)]
        self.emit.scope, first = f"update/{node.name}", len(self.emit.added)
        centred = x - x.mean(axes)
        for index, found in ((3, x), (4, centred * centred)):
            if (old := node.input(index)).name in self.statistics:
                unused = np.full(evaluate(old.dims[0]), index - 3, old.type_name)
                node.replace_input_with(
                    index, self.emit.value(self.emit.weight(f"{old.name}.unused", Constant.of(unused)))
                )
                if key_of(node) not in self.lineage.originals:
                    term = self.summed(found.mean(axes, keep=False).cast(old.dtype), node)
                    self.lineage.stages |= {key_of(new): self.stage_of(node) for new in self.emit.added[first:]}
                    yield Statistic(old, term, node.parameter("momentum", 0.9))


def _threshold_softmaxes(graph: Graph) -> None:
    """A threshold of 0 makes 0 of a probability that is NaN too, and onnxruntime's Where takes ten times as long."""
    for node in graph.nodes:
        if (safe := safe_softmax(node)) and (where := safe.producer()) and safe.dtype == TensorProto.FLOAT:
            emit, test = Editor(graph), where.input().producer()
            emit.start(where)
            emit.replace(where, emit.op("ThresholdedRelu", node.output().name, alpha=0.0))
            graph.remove([test] if test and len(test.output().uses()) == 1 else [])


def _leave_scopes(graph: Graph) -> None:
    """A pattern for the node `a` would take `a/again` for a part of the module `a`, and annotate that too."""
    names = {node.name for node in graph}
    for node in graph:
        if node.name.rpartition("/")[0].replace("/", ".") in names:
            node.name = fresh(graph.taken, node.name.replace("/", "_"))


def _check(graph: Graph, weights: Sequence[Value]) -> None:
    if not weights:
        cause = "a parameter is a floating-point initializer with at least one dimension, which is not frozen"
        raise SpeccError("the loss depends on no parameter", cause, place=graph.source.place)
    if narrow := [value for value in weights if value.dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE)]:
        raise SpeccError(
            f"the parameter {narrow[0]!r} is {narrow[0].type_name}, in which small updates would be rounded away",
            "train the float32 model, with --mixed-precision if you like, or freeze this weight",
            place=graph.source.place,
        )


class BuiltStep(NamedTuple):
    """A training step, with the model, the forward plan and the reductions that it was made from."""

    source: Source  # annotated. The external data of frozen weights stays where it is.
    weights: Weights  # the model that it trains
    forward: Plan
    reductions: BatchReductions | None  # where a batch runs in parts
