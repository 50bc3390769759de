"""Reading a spec: the shorthand, the `Spec` message's JSON form, or the message itself."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf import json_format

from specc.errors import Faults, SpeccError, UsageError
from specc.files import PathLike
from specc.schemas import spec_pb2 as pb
from specc.spec.faults import SpecFaults
from specc.spec.limits import FORMAT
from specc.spec.text.document import parse, read_file
from specc.spec.text.item import Item, quoted
from specc.spec.text.notation import read_axes, read_layout, read_layouts, read_strategy
from specc.spec.validate import NODE_KEYS, check_format, drop_invalid

SpecLike = PathLike | Mapping[str, Any] | pb.Spec

_IN_MEMORY = "spec"
_ANNOTATIONS: dict[str, Callable[..., Any]] = {"tensors": pb.TensorAnnotation, "nodes": pb.NodeAnnotation}


def read_spec(spec: SpecLike) -> pb.Spec:
    """Returns a new, valid message in which every annotation has its place. Independent errors are raised together."""
    found = salvage_spec(spec, faults := SpecFaults())
    faults.raise_any()
    return found


def read_document(document: Item, name: str) -> pb.Spec:
    """As `read_spec`, for a parsed file called `name`."""
    found = salvage_document(document, name, faults := SpecFaults())
    faults.raise_any()
    return found


def salvage_spec(spec: SpecLike, faults: SpecFaults) -> pb.Spec:
    """Returns the valid part of a spec, and adds the errors of the rest to `faults`. Raises if it is no spec at all."""
    if isinstance(spec, pb.Spec):
        copy = pb.Spec()
        copy.CopyFrom(spec)
        return _finished(copy, _IN_MEMORY, faults)
    if isinstance(spec, Mapping):
        return salvage_document(Item.of(spec, _IN_MEMORY), _IN_MEMORY, faults)
    if not isinstance(spec, str | os.PathLike):
        raise UsageError(f"a spec is a path, a mapping or a Spec message, not {type(spec).__name__}")
    return salvage_document(parse(read_file(spec), str(spec), faults), str(spec), faults)


def salvage_document(document: Item, name: str, faults: SpecFaults) -> pb.Spec:
    """As `salvage_spec`, for a parsed file called `name`."""
    entries = document.entries("a spec", "{mesh: {tp: 4}, nodes: {...}}")
    if "format" in entries and not entries["format"].is_null:
        check_format(entries["format"].number("`format`"), entries["format"].place)
    if any(map(_is_repeated_field, entries.values())):
        return _finished(_read_message(entries), name, faults)
    spec = pb.Spec()
    has_mesh = "mesh" in entries or "devices" in entries
    with faults.collect() if has_mesh else faults.collect_in_mesh():  # the unknown key may be a misspelt `mesh`
        document.check_keys("a spec", ("format", "devices", "reduce_in", *_SECTIONS))
    with faults.collect_in_mesh():
        if (devices := entries.get("devices")) and not devices.is_null:
            spec.devices = devices.number("`devices`")
    if (wide := entries.get("reduce_in")) and not wide.is_null:
        spec.reduce_in = str(wide.plain())
    for key, (add, example) in _SECTIONS.items():
        collect = faults.collect_in_mesh if key == "mesh" else faults.collect
        with collect():
            for entry, item in entries[key].entries(f"`{key}`", example).items() if key in entries else ():
                before = faults.count
                with collect():
                    add(spec, entry, item)
                if faults.count > before and key in _ANNOTATIONS:
                    faults.unread.append(_ANNOTATIONS[key](pattern=entry, place=item.place))
    return _finished(spec, name, faults)


def _finished(spec: pb.Spec, name: str, faults: SpecFaults) -> pb.Spec:
    spec.format = spec.format or FORMAT
    for tensor in spec.tensors:
        tensor.place = tensor.place or name
    for node in spec.nodes:
        node.place = node.place or name
    drop_invalid(spec, name, faults)
    return spec


def _is_repeated_field(item: Item) -> bool:
    """Where the shorthand has a mapping by name or pattern, the message has a list."""
    first = item.value[0].value if isinstance(item.value, list) and item.value else None
    return isinstance(first, dict) and ("name" in first or "pattern" in first)


def _read_message(entries: dict[str, Item]) -> pb.Spec:
    spec = pb.Spec()
    for key, item in entries.items():
        try:
            json_format.ParseDict({key: item.plain()}, spec)
        except json_format.ParseError as error:
            raise SpeccError(
                "this is not a valid Spec message", str(error).split("\n")[0][:300], place=item.place
            ) from None
    for key in entries.keys() & {"tensors", "nodes"}:
        for annotation, item in zip(getattr(spec, key), entries[key].one_or_more(), strict=False):
            annotation.place = item.place
    return spec


def _add_axis(spec: pb.Spec, name: str, item: Item) -> None:
    if item.is_null and ":" in name:
        raise SpeccError(f"mesh axis {quoted(name)} has no size", "put a space after the colon", place=item.place)
    spec.mesh.add(name=name, size=item.number(f"the size of mesh axis {quoted(name)}"))


def _add_dim(spec: pb.Spec, name: str, item: Item) -> None:
    spec.dims.add(name=name, size=item.number(f"the size of dimension {quoted(name)}", least=0))


def _add_fixed(spec: pb.Spec, name: str, item: Item) -> None:
    # Numbers are still text, quoted in the file or not; `validate` refuses whatever else was text.
    spec.fix.add(name=name, value=json.dumps(item.plain()).replace('"', "").lower())


def _add_tensor(spec: pb.Spec, pattern: str, item: Item) -> None:
    what, priority = f"the layout of {quoted(pattern)}", 0
    if isinstance(item.value, dict) and "layout" in item.value:
        item.check_keys(f"tensor {quoted(pattern)}", ("layout", "priority"))
        priority = _read_priority(item.value, pattern)
        item = Item(item.value["layout"].value, item.place)
    elif isinstance(item.value, dict) and item.value.keys() & set(NODE_KEYS):
        raise item.unexpected(what, "a list such as [dp, null]", "this annotation belongs under `nodes`")
    spec.tensors.add(pattern=pattern, layout=read_layout(item, what), place=item.place, priority=priority)


def _add_node(spec: pb.Spec, pattern: str, item: Item) -> None:
    what, faults = f"node {quoted(pattern)}", Faults()
    for annotation in item.one_or_more() or [item]:
        entries = annotation.entries(f"the annotation of {what}", "{column: tp}")
        fields: dict[str, Any] = {}
        with faults.collect():
            annotation.check_keys(what, (*NODE_KEYS, "priority"))
        for key, read in _NODE_READERS.items():
            with faults.collect():
                if key in entries and not entries[key].is_null:
                    fields[key] = read(entries[key], f"`{key}` of {what}")
        if "strategy" in entries and "strategy" not in fields and faults.count:
            fields.pop("out_strategy", None)  # it means nothing alone
        with faults.collect():
            priority = _read_priority(entries, pattern)
            if fields or not faults.count:
                spec.nodes.add(pattern=pattern, place=annotation.place, priority=priority, **fields)
    faults.raise_any()


def _read_priority(entries: dict[str, Item], pattern: str) -> int:
    return entries["priority"].number(f"the priority of {quoted(pattern)}", least=0) if "priority" in entries else 0


_NODE_READERS: dict[str, Callable[[Item, str], Any]] = {
    "column": read_axes,
    "row": read_axes,
    "experts": read_axes,
    "strategy": read_strategy,
    "out_strategy": read_strategy,
    "inputs": read_layouts,
    "outputs": read_layouts,
    "stage": lambda item, what: item.number(what, least=0),
}
_SECTIONS: dict[str, tuple[Callable[[pb.Spec, str, Item], None], str]] = {
    "mesh": (_add_axis, "{dp: 2, tp: 4}"),
    "dims": (_add_dim, "{batch: 8}"),
    "fix": (_add_fixed, "{use_cache: true}"),
    "tensors": (_add_tensor, "{x: [dp, null]}"),
    "nodes": (_add_node, '{"*.query": {column: tp}}'),
}
