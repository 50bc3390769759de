"""`specc.check` and `specc.compile`, which plan a model and write its bundle."""

import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from specc.api.planning import PlanOptions, check_options, make_plan, plan_model
from specc.bundle.write import write_bundle, write_graphs
from specc.converters.model_file import refuse_own_files
from specc.decoder.interface import interface_of
from specc.errors import SpeccError, UsageError, warn, warning_once
from specc.files import PathLike, real_path, whole_file
from specc.plan.plan import Plan
from specc.report.plan import PlanReport
from specc.rules import linear_in
from specc.source.model import ModelLike, Source
from specc.source.text_files import (
    TOKEN_IDS,
    TextFiles,
    files_of,
    has_tokenizer,
    with_tokenizer,
    without_foreign_config,
)
from specc.spec.faults import SpecFaults
from specc.spec.shorten import shorten
from specc.spec.text.write import to_yaml

if TYPE_CHECKING:
    from specc.api.verify import Verification
    from specc.runtime.inputs import Inputs


@dataclass(frozen=True)
class Compiled:
    """A bundle that was just written. It stands for its path wherever one is taken."""

    path: Path
    plan: PlanReport
    verification: "Verification | None" = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)


@warning_once()
def check(
    model: ModelLike | Source, *, emit_spec: PathLike | None = None, **options: Unpack[PlanOptions]
) -> PlanReport:
    """Validates and propagates the annotations. Raises `SpeccError` with every independent fault.

    With `soc`, it also checks that the model can be exported for that chip. It writes nothing but `emit_spec`.
    """
    check_options(options, faults := SpecFaults())
    preflight = partial(_preflight, soc) if (soc := options.get("soc")) else None
    plan = plan_model(model, options, faults, preflight)
    if preflight:
        preflight(plan)
    else:
        write_graphs(plan, lambda *_: None)  # so that nothing passes that `compile` could not write
    write_spec(plan, emit_spec)
    return PlanReport(plan)


def _preflight(soc: str, plan: Plan) -> None:
    from specc.ascend.legalise.preflight import preflight

    with tempfile.TemporaryDirectory() as folder:
        write_bundle(plan, Path(folder, "bundle"))
        preflight(Path(folder, "bundle"), soc)


@warning_once()
def compile(
    model: ModelLike | Source,
    output: PathLike,
    *,
    verify: bool = False,
    inputs: "Inputs | None" = None,
    emit_spec: PathLike | None = None,
    tokenizer: PathLike | None = None,
    **options: Unpack[PlanOptions],
) -> Compiled:
    """Writes a bundle to the folder `output`, and with `verify` compares it with the model.

    Args:
        inputs: What to verify on: arrays by name, or an `.npz` file. By default they are made up.
        emit_spec: A file to write the annotations to, with those that the presets chose.
        tokenizer: A `tokenizer.json`, its folder or `hf://` repository. By default, the one beside the model.
    """
    if inputs is not None and not verify:
        raise UsageError("--inputs is for --verify, which is not given")
    plan = make_plan(model, **options)
    if (source := plan.graph.source.path) and source.resolve().is_relative_to(real_path(output)):
        raise SpeccError("the bundle would replace the model that it is made from", place=str(output))
    write_bundle(plan, output, with_tokenizer(_text_files(plan), tokenizer))
    write_spec(plan, emit_spec)
    if not verify:
        return Compiled(Path(output), PlanReport(plan))
    from specc.api import verify as verification

    return Compiled(Path(output), PlanReport(plan), verification.verify(output, plan.graph.source, inputs))


def _text_files(plan: Plan) -> TextFiles:
    """A decoder needs its files. An encoder has use for them only in a server, and only with a tokenizer."""
    source, is_decoder = plan.graph.source, interface_of(plan.graph) is not None
    if source.path is None or not (is_decoder or any(value.name == TOKEN_IDS for value in plan.graph.inputs)):
        return {}
    if is_decoder:
        return files_of(source.path, source.snapshot)
    try:
        files = files_of(source.path, source.snapshot)
    except SpeccError as error:
        warn(f"the bundle gets no tokenizer, so `serve` will take only tensors: {error.place}: {error.message}")
        return {}
    return without_foreign_config(files) if has_tokenizer(files) else {}


def write_spec(plan: Plan, path: PathLike | None) -> None:
    if path is not None:
        refuse_own_files(plan.graph.source, path)
        text = to_yaml(shorten(plan.spec, plan.graph, linear_in(plan.shardings.rules)))
        with whole_file(path) as file:
            file.write_text(text, encoding="utf-8")
