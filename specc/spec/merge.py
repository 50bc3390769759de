"""Laying specs over each other: flags over the file over the model, key by key and axis by axis."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from specc.schemas import spec_pb2 as pb
from specc.spec.limits import FORMAT
from specc.spec.validate import check_ranks, given_keys

Annotation = TypeVar("Annotation", pb.TensorAnnotation, pb.NodeAnnotation)

PRESET_AXES = ("pp", "dp", "tp")  # the axes that flags make, in the order that the mesh has them
_OPERAND_KEYS = frozenset(["column", "row", "experts", "strategy", "inputs"])
_RESULT_KEYS = frozenset(["out_strategy", "outputs"])


def replaced_by(key: str) -> frozenset[str]:
    """The keys of a weaker annotation that `key` overrides on a node: itself, and other ways to say the same."""
    if key in _OPERAND_KEYS:
        # An `out_strategy` means nothing once its `strategy` has given way to another notation.
        return _OPERAND_KEYS if key == "strategy" else _OPERAND_KEYS | {"out_strategy"}
    return _RESULT_KEYS if key in _RESULT_KEYS else frozenset([key])


def merge(specs: Iterable[pb.Spec]) -> pb.Spec:
    """One spec from layers, weakest first. Each layer's annotations get priorities above all before them."""
    mesh: dict[str, int] = {}
    devices: int | None = None
    dims: dict[str, pb.BoundDim] = {}
    fix: dict[str, pb.FixedInput] = {}
    tensors: list[pb.TensorAnnotation] = []
    nodes: list[pb.NodeAnnotation] = []
    lowest, reduce_in = 0, ""
    for layer in specs:
        mesh = _merged_mesh(mesh, {axis.name: axis.size for axis in layer.mesh})
        if layer.HasField("devices") or layer.mesh:  # a mesh is a device count too
            devices = layer.devices or None
        reduce_in = layer.reduce_in or reduce_in
        dims |= {dim.name: dim for dim in layer.dims}
        fix |= {fixed.name: fixed for fixed in layer.fix}
        used = sorted({tensor.priority for tensor in layer.tensors} | {node.priority for node in layer.nodes})
        priorities = {priority: lowest + index for index, priority in enumerate(used)}
        lowest += len(used)
        patterns = {tensor.pattern for tensor in layer.tensors}
        tensors = [tensor for tensor in tensors if tensor.pattern not in patterns] + _raised(layer.tensors, priorities)
        nodes = _surviving(nodes, layer.nodes) + _raised(layer.nodes, priorities)
    check_ranks(mesh.values(), "")
    check_ranks([devices or 1], "")
    axes = [pb.MeshAxis(name=name, size=size) for name, size in mesh.items()]
    return pb.Spec(
        format=FORMAT,
        mesh=axes,
        devices=devices,
        dims=dims.values(),
        fix=fix.values(),
        tensors=tensors,
        nodes=nodes,
        reduce_in=reduce_in,
    )


def _merged_mesh(weaker: dict[str, int], stronger: dict[str, int]) -> dict[str, int]:
    """The stronger layer's axes keep its order. A new `pp`, `dp` or `tp` goes where it usually stands."""
    names = list(weaker)
    for name in stronger:
        if name not in weaker:
            later = PRESET_AXES[PRESET_AXES.index(name) + 1 :] if name in PRESET_AXES else ()
            usual = next((index for index, other in enumerate(names) if other in later), len(names))
            names.insert(0 if name == PRESET_AXES[0] else usual, name)
    in_order, sizes = iter(stronger), weaker | stronger
    return {name: sizes[name] for name in (next(in_order) if slot in stronger else slot for slot in names)}


def _raised(annotations: Iterable[Annotation], priorities: dict[int, int]) -> list[Annotation]:
    copies = []
    for annotation in annotations:
        copy = type(annotation)()
        copy.CopyFrom(annotation)
        copy.priority = priorities[annotation.priority]
        copies.append(copy)
    return copies


def _surviving(weaker: Sequence[pb.NodeAnnotation], stronger: Iterable[pb.NodeAnnotation]) -> list[pb.NodeAnnotation]:
    """Clears what the same pattern overrides. Patterns that only overlap are left to their priorities."""
    replaced: dict[str, set[str]] = {}
    for node in stronger:
        replaced.setdefault(node.pattern, set()).update(*map(replaced_by, given_keys(node)))
    for node in weaker:
        for key in replaced.get(node.pattern, ()):
            node.ClearField(key)
    return [node for node in weaker if given_keys(node)]
