"""`specc.training_step`, which turns a model into a sharded step of training."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, Unpack

import onnx

from specc.api.convert import Format, convert
from specc.api.planning import PlanOptions, graph_for, make_plan
from specc.api.training_search import best_for_training
from specc.converters import ir11_read, ir11_write
from specc.converters.model_file import embed_data, refuse_own_files
from specc.errors import SpeccError, SpeccWarning, UsageError, warning_once
from specc.files import PathLike
from specc.passes.join.model import open_model
from specc.passes.pipeline import dump_scope, dumping
from specc.plan.plan import Plan
from specc.schemas.spec_pb2 import Spec
from specc.source.model import ModelLike, Source
from specc.spec.embedded import read_embedded, write_embedded
from specc.spec.match.layouts import mesh_of
from specc.spec.merge import PRESET_AXES
from specc.spec.training import read_training
from specc.train.exporters import doubtful_scalars, refuse_folded, restore
from specc.train.follow import step_spec
from specc.train.losses import Loss, with_loss
from specc.train.optimizers import Optimizer, check_number
from specc.train.parameters import trainable
from specc.train.precision import HALF_TYPES
from specc.train.step import BuiltStep, Recipe, build_step
from specc.train.ties import refuse_twins
from specc.train.weights import Weights


class TrainingOptions(PlanOptions, total=False):
    """The PLAN flags, and those that shape a training step. `training_step` describes them."""

    loss_of: str | None
    freeze: Sequence[str]
    train_only: Sequence[str]
    tie: Mapping[str, str]
    untie: Sequence[str]
    clip_norm: float | None
    accumulate: int
    recompute: bool
    mixed_precision: str | None
    shard_optimizer: bool
    shard_parameters: bool


_OWN = TrainingOptions.__annotations__.keys() - PlanOptions.__annotations__.keys()


@warning_once()
def training_step(
    model: ModelLike, loss: Loss, optimizer: Optimizer, **options: Unpack[TrainingOptions]
) -> onnx.ModelProto:
    """An annotated model from the batch, its labels and the state to the loss and the new state.

    The options of `specc.compile` say how to split `model`, and the rest of the step follows that.

    Args:
        loss: "cross_entropy", "squared_error", or "output" where the model works out its own.
        loss_of: The output that the loss is taken of. By default, the first.
        freeze: Names, module paths or globs of the weights that are not to be trained.
        train_only: The same, of the only weights that are.
        tie: For each weight that is to be one with another, the name of that other.
        untie: Names or globs of weights whose readers each get their own.
        clip_norm: The most that the norm of all gradients together may be.
        accumulate: The parts that a trainer runs each batch in. A model whose update that would change is refused.
        recompute: Whether the backward pass makes activations again, in place of keeping them.
        mixed_precision: "float16", with loss scaling, or "bfloat16": the type of products. Weights stay float32.
        shard_optimizer: Whether the ranks that split the batch also split the optimiser's state and work.
        shard_parameters: Whether they split the parameters too, and gather each for its use.
    """
    step = make_step(open_model(model, options.get("dtype")), loss, optimizer, options).source
    embed_data(step.proto, step.folder)
    return step.proto


def make_step(source: Source, loss: Loss, optimizer: Optimizer, options: TrainingOptions) -> BuiltStep:
    with dumping(options.get("dump_passes")):
        return _make_step(source, loss, optimizer, options)


def _make_step(source: Source, loss: Loss, optimizer: Optimizer, options: TrainingOptions) -> BuiltStep:
    recipe = _recipe(optimizer, options)
    if read_training(source):
        raise SpeccError("this is a training step already", "give the model that it was made from", place=source.place)
    planning: Any = {key: it for key, it in options.items() if key not in _OWN}
    if not _has_devices(source, planning):
        planning["devices"] = 1
    weights, refuse_doubts = _restored(source, options)
    forward, scalars = with_loss(weights.source, loss, options.get("loss_of")), doubtful_scalars(weights.model)

    @dump_scope("step")
    def following(plan: Plan, shard_optimizer: bool) -> BuiltStep:
        names = trainable(forward, plan.graph, _listed(options, "freeze"), _listed(options, "train_only"), scalars)
        step, reductions = build_step(forward, plan, names, recipe)
        refuse_doubts({each.input for each in step.description.parameters})
        result = Source(step.model, source.path, is_trained=True)
        ir11_write.clear_fields(step.model)
        write_embedded(
            step.model, step_spec(step, graph_for(result, Spec()), plan, shard_optimizer, recipe.shard_parameters)
        )
        return BuiltStep(result, weights, plan, reductions)

    is_sharded = bool(options.get("shard_optimizer"))
    if options.get("auto"):
        plan, is_sharded = best_for_training(
            forward, planning, lambda *it: following(*it).source, is_sharded, options.get("accumulate", 1)
        )
    else:
        plan = make_plan(forward, **planning)
    return following(plan, is_sharded)


def _recipe(optimizer: Optimizer, options: TrainingOptions) -> Recipe:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"the optimizer must be a specc.SGD, specc.Momentum or specc.AdamW, not {optimizer!r}")
    clip_norm, parts, half = options.get("clip_norm"), options.get("accumulate", 1), options.get("mixed_precision")
    if clip_norm is not None and not check_number("clip_norm", clip_norm):
        raise UsageError("clip_norm must be above 0, or no step would change anything")
    if not isinstance(parts, Integral) or parts < 1:
        raise UsageError(f"accumulate must be a whole number from 1 up, not {parts!r}")
    if half is not None and half not in HALF_TYPES:
        raise UsageError(f"mixed_precision is {' or '.join(HALF_TYPES)}, not {half!r}")
    return Recipe(
        optimizer, clip_norm, parts > 1, bool(options.get("recompute")), half, bool(options.get("shard_parameters"))
    )


def _listed(options: Mapping[str, Any], key: str) -> list[str]:
    return [given] if isinstance(given := options.get(key) or (), str) else list(given)


def _restored(source: Source, options: TrainingOptions) -> tuple[Weights, Callable[[Collection[str]], None]]:
    """Returns the model with its weights restored, and a check that none of those which are trained is in doubt."""
    weights = Weights(source)
    weights.store_constants(_listed(options, "train_only"))
    ties = options.get("tie") or {}
    untied = {name for pattern in _listed(options, "untie") for name in weights.untie(pattern)}
    twins = restore(weights, untied, ties)
    for dropped, kept in ties.items():
        weights.tie(kept, dropped)

    def refuse_doubts(trained: Collection[str]) -> None:
        refuse_twins(twins, trained, source.place)
        refuse_folded(weights, trained, untied)

    return weights, refuse_doubts


def convert_step(
    model: ModelLike,
    output: PathLike,
    to: Format | None,
    emit_spec: PathLike | None,
    loss: Loss,
    optimizer: Optimizer,
    options: TrainingOptions,
) -> None:
    """`specc convert --train`."""
    if to == "plain":
        raise UsageError("a training step needs its annotations, so --train cannot go with --to plain")
    source = open_model(model, options.get("dtype"))
    for path in filter(None, (output, emit_spec)):
        refuse_own_files(source, path)  # the step does not hold the weights that it trains
    convert(
        make_step(source, loss, optimizer, options).source, output, to=to, emit_spec=emit_spec, soc=options.get("soc")
    )


def count_ranks(model: ModelLike, loss: Loss, optimizer: Optimizer, options: TrainingOptions) -> int:
    with warnings.catch_warnings(action="ignore", category=SpeccWarning):  # the ranks will give them
        return mesh_of(
            read_embedded(make_step(open_model(model, options.get("dtype")), loss, optimizer, options).source)
        ).devices


def _has_devices(source: Source, options: PlanOptions) -> bool:
    if any(options.get(flag) is not None for flag in ("spec", "devices", *PRESET_AXES)):
        return True
    embedded = read_embedded(source)
    return bool(embedded.mesh or embedded.devices or ir11_read.has_fields(source.proto))
