"""`specc.convert`, which writes a model with its annotations, or writes those in another tool's format."""

import copy
import os
from pathlib import Path
from typing import Literal, Unpack, get_args

import onnx

from specc.api.compile import write_spec
from specc.api.planning import PlanOptions, make_plan
from specc.converters import ir11_read, ir11_write, mindspore_file, mindspore_write
from specc.converters.lost_details import LostDetails, reporting_lost_details
from specc.converters.model_file import refuse_own_files, save_model
from specc.errors import UsageError, warning_once
from specc.files import PathLike, real_path, whole_file
from specc.passes.join.model import open_model
from specc.passes.load import load_graph
from specc.plan.plan import Plan
from specc.plan.steps import plan_for
from specc.source.model import ModelLike, Source
from specc.spec.embedded import clear_embedded, read_embedded, write_embedded

Format = Literal["specc", "ir11", "mindspore", "plain"]

_STRATEGY_SUFFIXES = (".ckpt", ".json")
_TEXT_SUFFIXES = ".json .yaml .yml .txt .onnxtxt .onnxtext .textproto .prototxt .pbtxt .txtpb"


@warning_once()
def convert(
    model: ModelLike | Source,
    output: PathLike,
    *,
    to: Format | None = None,
    emit_spec: PathLike | None = None,
    **options: Unpack[PlanOptions],
) -> None:
    """Checks the annotations as `check` does, with the same options, and writes them to `output`.

    `to` is "specc" for the model with its spec in metadata, "ir11" for the model with ONNX's own sharding fields, or
    "mindspore" for a strategy file, which is the default where `output` ends in .ckpt or .json. Whatever the format
    cannot hold is reported as a warning. "plain" writes the model without annotations, even if they are invalid; it
    takes options only for `emit_spec`, which saves them first.
    """
    source, path = open_model(model, options.get("dtype")), Path(output)
    to = to or ("mindspore" if path.suffix.lower() in _STRATEGY_SUFFIXES else "specc")
    _check_output(source, path, to)
    if emit_spec is not None and real_path(emit_spec) == real_path(path):
        raise UsageError("--emit-spec and the output name the same file", place=str(path))
    if isinstance(spec := options.get("spec"), str | os.PathLike) and real_path(spec) == real_path(path):
        raise UsageError("writing here would destroy the spec", "choose another file", place=str(path))
    if to == "plain":
        _write_plain(source, path, emit_spec, options)
        return
    plan = make_plan(source, **options)
    if to != "specc" and any(held.layout.overlaps for held in plan.holdings()):  # which no other format can say
        plan = plan_for(plan.graph, plan.shardings.rules, plan.spec, plan.collectives, may_overlap=False)
    if source.path and real_path(path) == source.path.resolve():
        _refuse_to_lose_fields(source)
    with reporting_lost_details(str(path)) as losses:
        if soc := options.get("soc"):
            losses.add("no format stores the chip; give --soc again for", soc)
        if to != "specc":
            _note_settings(plan, losses)
        if to == "mindspore":
            file = mindspore_write.from_plan(plan, losses)
            with whole_file(path) as draft:
                draft.write_bytes(
                    (mindspore_file.to_json if path.suffix.lower() == ".json" else mindspore_file.to_binary)(file)
                )
        else:
            save_model(_annotated(plan, to, losses), source.folder, path)
    write_spec(plan, emit_spec)


def _check_output(source: Source, path: Path, to: str) -> None:
    if to not in get_args(Format):
        raise UsageError(f"cannot convert to {to!r}", f"the formats are {', '.join(get_args(Format))}")
    if to != "mindspore" and path.suffix.lower() in _TEXT_SUFFIXES.split():
        fix = "end the name in .onnx; for an editable spec, use --emit-spec"
        raise UsageError("the model is written in ONNX's binary form", fix, place=str(path))
    refuse_own_files(source, path, may_replace_model=to != "mindspore")


def _refuse_to_lose_fields(source: Source) -> None:
    """Converting replaces all of the model's sharding fields, so those that are not read would be gone for good."""
    if ir11_read.has_fields(source.proto):
        ir11_read.to_spec(load_graph(source), unread := LostDetails())
        if lost := list(unread.messages()):
            message = "writing here would destroy sharding fields that specc does not read"
            raise UsageError(message, *lost, "choose another file", place=source.place)


def _write_plain(source: Source, path: Path, emit_spec: PathLike | None, options: PlanOptions) -> None:
    if emit_spec is not None:
        write_spec(make_plan(source, **options), emit_spec)
    elif given := [flag for flag, value in options.items() if value and flag != "dtype"]:
        raise UsageError(f"--to plain writes no annotations, so --{given[0].replace('_', '-')} would do nothing")
    model = copy.deepcopy(source.proto)
    clear_embedded(model)
    ir11_write.clear_fields(model)
    save_model(model, source.folder, path)


def _annotated(plan: Plan, to: Format, losses: LostDetails) -> onnx.ModelProto:
    """A copy of the source with one set of annotations: any that it had are part of the plan by now."""
    model = copy.deepcopy(plan.graph.source.proto)
    if to == "ir11":
        clear_embedded(model)
        ir11_write.write_fields(model, plan, losses)
    else:
        ir11_write.clear_fields(model)
        write_embedded(model, plan.spec)
        read_embedded(Source(model))  # a spec past the reader's limits would make the model unusable
    return model


def _note_settings(plan: Plan, losses: LostDetails) -> None:
    """What neither outside format has a place for."""
    losses.add("the format has no names for mesh axes", *plan.mesh.axes)
    losses.add("the format cannot bind dimensions; give --dim again for", *(dim.name for dim in plan.spec.dims))
    losses.add(
        "the format has no type for partial sums; give --reduce-in again for", *filter(None, [plan.spec.reduce_in])
    )
    losses.add("the format cannot fix inputs; give --fix again for", *(fixed.name for fixed in plan.spec.fix))
