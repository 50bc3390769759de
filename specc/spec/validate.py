"""What must hold of a Spec, however it was written, and can be told without a graph or the final mesh."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator

from specc.errors import Faults, SpeccError
from specc.schemas import spec_pb2 as pb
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


def validate(spec: pb.Spec, place: str) -> None:
    """Reports every fault: an annotation's at its own place, the others at `place`."""
    check_format(spec.format, place)
    faults = Faults()
    for sizes in ([axis.size for axis in spec.mesh], [spec.devices] if spec.HasField("devices") else []):
        with faults.collect():
            check_ranks(sizes, place)
    for problem in _setting_problems(spec):
        faults.add(SpeccError(problem, place=place))
    seen: dict[tuple[str, int], pb.Layout] = {}
    for tensor in spec.tensors:
        problems = list(_layout_problems(tensor.layout))
        if seen.setdefault((tensor.pattern, tensor.priority), tensor.layout) != tensor.layout:
            problems.append("has two layouts")
        for problem in problems:
            faults.add(SpeccError(f"tensor {quoted(tensor.pattern)} {problem}", place=tensor.place))
    for node in spec.nodes:
        for problem in _node_problems(node):
            faults.add(SpeccError(f"node {quoted(node.pattern)} {problem}", place=node.place))
    faults.raise_any()


def _setting_problems(spec: pb.Spec) -> Iterator[str]:
    for key in ("mesh", "dims", "fix"):
        for name, count in Counter(entry.name for entry in getattr(spec, key)).items():
            if count > 1:
                yield f"`{key}` gives {quoted(name)} twice"
    for axis in spec.mesh:
        if axis.name in NULLS or axis.name == OPEN or Item(axis.name, "").is_number:
            yield f"a mesh axis cannot be called {quoted(axis.name)}, which means something else in a layout"
    if spec.reduce_in not in ("", *REDUCE_IN):
        yield f"`reduce_in` can only be float32 or float16, not {quoted(spec.reduce_in)}"
    for fixed in spec.fix:
        if not _is_numeric(fixed.value):
            yield f"`fix` must give {quoted(fixed.name)} a number, true, false, or nested lists of them"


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
