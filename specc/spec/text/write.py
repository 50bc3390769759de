"""Writing a Spec as the shorthand that people edit."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

from specc.schemas import spec_pb2 as pb
from specc.spec.limits import FORMAT
from specc.spec.text.notation import OPEN
from specc.spec.validate import given_keys

_LONGEST_KEY = 1000  # past 1024 characters, YAML needs `? key`


def to_yaml(spec: pb.Spec) -> str:
    """One line for each pattern. `read_spec` gives the same annotations back."""
    lines = []
    for key, value in to_shorthand(spec).items():
        if key not in ("tensors", "nodes"):
            lines.append(f"{key}: {_inline(value)}")
            continue
        lines += ["", f"{key}:"]
        lines += [f"  {_entry(pattern, annotation)}" for pattern, annotation in value.items()]
    return "\n".join(lines) + "\n"


def to_shorthand(spec: pb.Spec) -> dict[str, Any]:
    nodes: dict[str, list[dict[str, Any]]] = {}
    for node in spec.nodes:
        nodes.setdefault(node.pattern, []).append(_node(node))
    strongest: dict[str, pb.TensorAnnotation] = {}
    for tensor in spec.tensors:
        if tensor.priority >= strongest.setdefault(tensor.pattern, tensor).priority:
            strongest[tensor.pattern] = tensor
    sections = {
        "format": FORMAT,
        "mesh": {axis.name: axis.size for axis in spec.mesh},
        "devices": spec.devices,
        "reduce_in": spec.reduce_in,
        "dims": {dim.name: dim.size for dim in spec.dims},
        "fix": {fixed.name: json.loads(fixed.value.lower()) for fixed in spec.fix},
        "tensors": {pattern: _tensor(tensor) for pattern, tensor in strongest.items()},
        "nodes": {pattern: _alone(annotations) for pattern, annotations in nodes.items()},
    }
    return {key: value for key, value in sections.items() if value}


def _entry(key: str, value: Any) -> str:
    name = _inline(key)
    return f"{name}: {_inline(value)}" if len(name.encode()) < _LONGEST_KEY else f"? {name}\n  : {_inline(value)}"


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(_entry(key, inner) for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = value.isascii() and value.replace(".", "_").isidentifier() and not value.startswith(".")
    return yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize)[1:-2] if is_word else _quoted(value)


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip("\n")


def _alone(members: Sequence[Any]) -> Any:
    """Null for none, and one without its brackets."""
    return list(members) if len(members) > 1 else next(iter(members), None)


def _tensor(tensor: pb.TensorAnnotation) -> Any:
    layout = _layout(tensor.layout)
    return {"layout": layout, "priority": tensor.priority} if tensor.priority else layout


def _node(node: pb.NodeAnnotation) -> dict[str, Any]:
    keys = {key: _node_value(getattr(node, key)) for key in given_keys(node)}
    return keys | ({"priority": node.priority} if node.priority else {})


def _node_value(value: int | pb.Strategy | pb.Layouts | Iterable[pb.Axis]) -> Any:
    if isinstance(value, pb.Strategy):
        return [list(operand.pieces) for operand in value.operands]
    if isinstance(value, pb.Layouts):
        return [_layout(layout) for layout in value.layouts]
    return value if isinstance(value, int) else _axes(value)


def _layout(layout: pb.Layout) -> list[Any]:
    return [_dimension(dim) for dim in layout.dims]


def _dimension(dim: pb.Dimension) -> Any:
    if not dim.factors:
        return OPEN if dim.open else None
    pairs = [[_size(factor), _axes(factor.axes)] for factor in dim.factors]
    if dim.open:
        return {"factors": pairs, "open": True}
    is_blocks = len(pairs) == 1 and pairs[0][0] is None and pairs[0][1] is not None
    return pairs[0][1] if is_blocks else {"factors": pairs}


def _size(factor: pb.Factor) -> Any:
    return _alone([*factor.symbols, *([factor.size] if factor.HasField("size") else [])])


def _axes(axes: Iterable[pb.Axis]) -> Any:
    return _alone([_axis(axis) for axis in axes])


def _axis(axis: pb.Axis) -> Any:
    fields = {"axis" if field.name == "name" else field.name: value for field, value in axis.ListFields()}
    return axis.name if fields.keys() == {"axis"} else fields
