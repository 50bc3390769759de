"""`specc.explain`, which reports what was decided for a bundle, why, and what it costs."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from specc.api.remedies import find_remedies
from specc.ascend.package.read import is_package
from specc.bundle.read import read_manifest
from specc.bundle.record.read import read_plan
from specc.cost.lengths import tied_lengths
from specc.cost.profiles import hardware_named
from specc.errors import SpeccError, UsageError, nearest, printable, warning_once
from specc.files import PathLike, whole_file
from specc.layout.size import ASSUMED_LENGTH
from specc.plan.cost import price
from specc.plan.plan import Plan
from specc.report.diff import diff_data, diff_text
from specc.report.node import node_data, node_named, node_text
from specc.report.package import package_data, package_text
from specc.report.page import is_page, page
from specc.report.page.data import package_page, plan_page
from specc.report.summary import summary, summary_text
from specc.report.tensor import tensor_data, tensor_named, tensor_text
from specc.report.text import Json
from specc.runtime.feeds import named_lengths
from specc.schemas.bundle_pb2 import Bundle
from specc.source.model import ModelLike, Source
from specc.spec.text.item import quoted

_FORMAT = 1


class Explanation:
    """`str` gives what `specc explain` prints, and `as_dict` what it prints with `--json`."""

    def __init__(self, data: Json, text: Callable[[Json], str]) -> None:
        self._json, self._text = json.dumps({"format": _FORMAT} | data), text

    def as_dict(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    def __str__(self) -> str:
        return self._text(self.as_dict())


@warning_once()
def explain(
    bundle: PathLike,
    *,
    node: str | None = None,
    tensor: str | None = None,
    diff: PathLike | None = None,
    html: PathLike | None = None,
    model: ModelLike | None = None,
    hardware: PathLike | None = None,
    dim: Mapping[str, int] | None = None,
    input_shape: Mapping[str, Sequence[int]] | None = None,
) -> Explanation:
    """Tells what was decided for a bundle, why, and what it costs. It reads none of the bundle's weights.

    Of an Ascend package it tells the builds and launches.

    Args:
        node: Explain this node, and list the other ways to split it.
        tensor: Trace where this tensor's layout came from.
        diff: Compare with this other bundle.
        html: Also write the whole plan to this file, as a page.
        model: The source model. Other plans of it are then priced, and the better ones offered as remedies.
        hardware: A built-in profile or a file. By default, the one that the bundle was compiled for.
        dim: Lengths for the dimensions that were left symbolic.
        input_shape: Whole shapes of inputs, as another way to give those.
    """
    if sum(subject is not None for subject in (node, tensor, diff)) > 1:
        raise UsageError("give only one of --node, --tensor and --diff")
    if model is not None and any(subject is not None for subject in (node, tensor, diff)):
        raise UsageError("--model prices whole plans, so it does not go with --node, --tensor or --diff")
    bundles = [Path(each) for each in (bundle, diff) if each is not None]
    if is_package(bundles[0]) and not any((node, tensor, diff, model, hardware, dim, input_shape)):
        data = package_data(bundles[0])
        if html is not None:
            _write_page(package_page(bundles[0].resolve().name, data), Path(html), bundles)
        return Explanation(data, package_text)
    plans = [_plan_of(each) for each in bundles]
    manifest = read_manifest(bundles[0])
    given = named_lengths(manifest, dim or {}, input_shape)
    profile, lengths = plans[0].hardware if hardware is None else hardware_named(hardware), _lengths(plans, given)
    first, *others = (
        price(plan, profile, {name: n for name, n in lengths.items() if name in plan.graph.symbolic_dims})
        for plan in plans
    )

    whole = cache(lambda: summary(first) | find_remedies(first, manifest, _source_of(model, manifest)).as_dict())
    if node is not None:
        explanation = Explanation(node_data(first, node_named(first.plan, node)), node_text)
    elif tensor is not None:
        explanation = Explanation(tensor_data(first, tensor_named(first.plan, tensor)), tensor_text)
    elif others:
        is_same_model = len({read_manifest(each).fingerprint for each in bundles}) == 1
        explanation = Explanation(diff_data(first, others[0], is_same_model), diff_text)
    else:
        explanation = Explanation(whole(), summary_text)
    if html is not None:
        _write_page(plan_page(manifest.model or bundles[0].resolve().name, first, whole()), Path(html), bundles)
    return explanation


def _source_of(model: ModelLike | None, manifest: Bundle) -> Source | None:
    if model is None:
        return None
    from specc.verification.reference import open_source

    return open_source(model, manifest)


def _plan_of(folder: Path) -> Plan:
    if is_package(folder):
        fix = "explain the bundle that it was exported from"
        raise SpeccError("this is an Ascend package, which keeps no plan", fix, place=str(folder))
    return read_plan(folder)


def _lengths(plans: Sequence[Plan], given: Mapping[str, int]) -> dict[str, int]:
    """Returns the given lengths, and one for each dimension that those leave free.

    That is the usual length, or the next that every plan can run.
    """
    multiples = {
        name: math.lcm(*(plan.requires.get(name, 1) for plan in plans)) for p in plans for name in p.graph.symbolic_dims
    }
    bound = {dim.name: dim.size for plan in plans for dim in plan.spec.dims}
    for name, length in given.items():
        if not isinstance(length, int | np.integer) or not 0 <= length < 2**31:
            raise UsageError(f"{printable(name)} must be a whole number from 0 up, not {length!r}")
        if name in multiples and length % multiples[name]:
            raise UsageError(f"{printable(name)} is split, so it must be a multiple of {multiples[name]}, not {length}")
        if name not in multiples and bound.get(name) != length:
            cause = f"it was compiled as {bound[name]}" if name in bound else printable(nearest(name, multiples))
            raise UsageError(f"the bundle has no symbolic dimension {quoted(name)}", cause)
    tied = {name for plan in plans for name in tied_lengths(plan.graph, {*given, *bound})}
    free = {name: multiple for name, multiple in multiples.items() if name not in tied}
    usual = {name: math.ceil(bound.get(name, ASSUMED_LENGTH) / each) * each for name, each in free.items()}
    return usual | {name: int(length) for name, length in given.items()}


def _write_page(shown: Json, path: Path, bundles: Sequence[Path]) -> None:
    if any(path.resolve().is_relative_to(bundle.resolve()) for bundle in bundles):
        cause = "`specc compile` replaces a bundle only if it holds nothing else"
        raise SpeccError("the page cannot go inside the bundle", cause, place=str(path))
    if path.is_file() and path.suffix.lower() not in (".html", ".htm") and not is_page(path):
        raise SpeccError("this exists and is not a page; it was left alone", "choose another file", place=str(path))
    with whole_file(path) as file:
        file.write_bytes(page(shown).encode())
