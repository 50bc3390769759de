"""Checking what must hold of a Spec, however it was written, and can be told without a graph or the final mesh."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any

from specc.errors import SpeccError
from specc.schemas import spec_pb2 as pb
from specc.spec.faults import SpecFaults
from specc.spec.limits import FORMAT, MOST_RANKS
from specc.spec.text.item import NULLS, Item, quoted
from specc.spec.text.notation import OPEN

NODE_KEYS = ("column", "row", "experts", "strategy", "out_strategy", "inputs", "outputs", "stage")
REDUCE_IN = ("float32", "float16")

_AXIS_FORMS = ({"name"}, {"name", "major"}, {"name", "minor"}, {"stride", "size"})


def given_keys(node: pb.NodeAnnotation) -> list[str]:
    return [field.name for field, _ in node.ListFields() if field.name in NODE_KEYS]


def check_format(version: int, place: str) -> None:
    if version > FORMAT:
        raise SpeccError(f"the spec has format {version}; this specc reads {FORMAT}", "upgrade specc", place=place)


def check_ranks(sizes: Iterable[int], place: str) -> None:
    ranks = 1
    for size in sizes:
        ranks *= size
        if not 1 <= ranks <= MOST_RANKS:
            asked = f"more than {MOST_RANKS} ranks, which is the limit" if ranks else "no ranks"
            raise SpeccError(f"the mesh or device count gives {asked}", place=place)


def drop_invalid(spec: pb.Spec, place: str, faults: SpecFaults) -> None:
    """Reports every fault and removes what has it. An annotation's is at its own place, and the others at `place`."""
    check_format(spec.format, place)
    _drop_invalid_settings(spec, place, faults)
    seen: dict[tuple[str, int], pb.Layout] = {}

    def tensor_problems(tensor: pb.TensorAnnotation) -> Iterator[str]:
        yield from _layout_problems(tensor.layout)
        if seen.setdefault((tensor.pattern, tensor.priority), tensor.layout) != tensor.layout:
            yield "has two layouts"

    _drop_annotations(spec.tensors, "tensor", tensor_problems, faults)
    _drop_annotations(spec.nodes, "node", _node_problems, faults)


def _drop_annotations(
    annotations: MutableSequence[Any], kind: str, problems_of: Callable[[Any], Iterable[str]], faults: SpecFaults
) -> None:
    invalid = []
    for at, annotation in enumerate(annotations):
        if problems := list(problems_of(annotation)):
            invalid.append(at)
            faults.unread.append(copy.copy(annotation))
        for problem in problems:
            faults.add(SpeccError(f"{kind} {quoted(annotation.pattern)} {problem}", place=annotation.place))
    for at in reversed(invalid):
        del annotations[at]


def _drop_invalid_settings(spec: pb.Spec, place: str, faults: SpecFaults) -> None:
    for sizes in ([axis.size for axis in spec.mesh], [spec.devices] if spec.HasField("devices") else []):
        with faults.collect_in_mesh():
            check_ranks(sizes, place)
    for key, problem in list(_setting_problems(spec)):
        faults.add(SpeccError(problem, place=place))
        faults.lacks_mesh |= key == "mesh"
        spec.ClearField(key)
    if faults.lacks_mesh:
        spec.ClearField("mesh")
        spec.ClearField("devices")


def _setting_problems(spec: pb.Spec) -> Iterator[tuple[Any, str]]:
    """Returns each problem with the key that has it."""
    for key in ("mesh", "dims", "fix"):
        for name, count in Counter(entry.name for entry in getattr(spec, key)).items():
            if count > 1:
                yield key, f"`{key}` gives {quoted(name)} twice"
    for axis in spec.mesh:
        if axis.name in NULLS or axis.name == OPEN or Item(axis.name, "").is_number:
            yield "mesh", f"a mesh axis cannot be called {quoted(axis.name)}, which means something else in a layout"
    if spec.reduce_in not in ("", *REDUCE_IN):
        yield "reduce_in", f"`reduce_in` can only be float32 or float16, not {quoted(spec.reduce_in)}"
    for fixed in spec.fix:
        if not _is_numeric(fixed.value):
            yield "fix", f"`fix` must give {quoted(fixed.name)} a number, true, false, or nested lists of them"


def _is_numeric(text: str) -> bool:
    try:
        json.dumps(json.loads(text.lower()), allow_nan=False)
    except (ValueError, RecursionError):
        return False
    return not any(sign in text.lower() for sign in ('"', "{", "null"))


def _node_problems(node: pb.NodeAnnotation) -> Iterator[str]:
    if not given_keys(node):
        yield f"has no annotation: give it one of {', '.join(NODE_KEYS)}"
    yield from _axis_problems([*node.column, *node.row, *node.experts])
    for layout in (*node.inputs.layouts, *node.outputs.layouts):
        yield from _layout_problems(layout)


def _layout_problems(layout: pb.Layout) -> Iterator[str]:
    for index, dim in enumerate(layout.dims):
        if sum(not factor.HasField("size") and not factor.symbols for factor in dim.factors) > 1:
            yield f"leaves out the size of several factors of dimension {index}: only one can take what remains"
        for factor in dim.factors:
            if factor.HasField("size") and not factor.size:
                yield f"has a factor of size 0 in dimension {index}"
            yield from _axis_problems(factor.axes)


def _axis_problems(axes: Iterable[pb.Axis]) -> Iterator[str]:
    for axis in axes:
        fields = {field.name: value for field, value in axis.ListFields()}
        if set(fields) not in _AXIS_FORMS or 0 in fields.values():
            yield "has an axis that is none of tp, {axis: tp, major: 2}, {axis: tp, minor: 2} or {stride: 2, size: 4}"
