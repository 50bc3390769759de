"""Converting between a spec's meshes, axes and layouts and the compiler's."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from specc.errors import Faults, SpeccError, nearest
from specc.ir.graph import Value
from specc.layout.cut import Factor, factors, fit, from_factors
from specc.layout.layout import Layout, compare
from specc.layout.mesh import Axes, Axis, Mesh, are_independent
from specc.layout.size import Shape, Size, can_divide, divide, is_integral, product, quotient, symbol, terms
from specc.schemas import spec_pb2


class ValueConstraint(NamedTuple):
    """The layout that an annotation gives a value. Propagation may split only its `open` dimensions further."""

    layout: Layout
    open: frozenset[int] = frozenset()
    place: str = ""

    def allows(self, layout: Layout) -> bool:
        _, removed, added = compare(self.layout, layout)
        return not removed and all(dim in self.open for dim, _ in added)


def mesh_of(spec: spec_pb2.Spec) -> Mesh:
    sizes = tuple((axis.name, axis.size) for axis in spec.mesh)
    if not sizes and not spec.HasField("devices"):
        raise SpeccError(
            "nothing says how many devices there are",
            "give --tp, --dp, --pp or --devices, or a spec with `mesh` or `devices`",
        )
    mesh = Mesh(math.prod(size for _, size in sizes) if sizes else spec.devices, sizes)
    if spec.HasField("devices") and spec.devices != mesh.devices:
        raise SpeccError(f"the mesh {mesh} has {mesh.devices} devices, but `devices` is {spec.devices}")
    return mesh


def read_axes(axes: Iterable[spec_pb2.Axis], mesh: Mesh) -> Axes:
    return tuple(_read_axis(axis, mesh) for axis in axes)


def _read_axis(axis: spec_pb2.Axis, mesh: Mesh) -> Axis:
    if not axis.name:
        if not axis.stride or not axis.size or mesh.devices % (axis.stride * axis.size):
            raise SpeccError(
                f"an axis of stride {axis.stride} and size {axis.size} does not fit {mesh.devices} devices"
            )
        return Axis(axis.stride, axis.size)
    if axis.name not in mesh.axes:
        hint = nearest(axis.name, mesh.axes) if mesh.axes else "name the axes first, as in `mesh: {tp: 4}`"
        raise SpeccError(f'the mesh has no axis "{axis.name}"', hint)
    whole = mesh.axes[axis.name]
    if not (axis.HasField("major") or axis.HasField("minor")):
        return whole
    part = axis.major or axis.minor
    if not part or whole.size % part:
        raise SpeccError(f'axis "{axis.name}" has size {whole.size}, which has no part of size {part}')
    return whole.divided(part)[0] if axis.major else whole.divided(whole.size // part)[1]


def check_rank(layout: spec_pb2.Layout, value: Value) -> None:
    if value.sizes is None:
        raise SpeccError("its rank is not known, or it is not a tensor")
    if len(layout.dims) != value.rank:
        raise SpeccError(f"the layout has {len(layout.dims)} entries, but the tensor has {value.rank} dimensions")


def read_layout(layout: spec_pb2.Layout, value: Value, mesh: Mesh) -> ValueConstraint:
    check_rank(layout, value)
    dims, faults = [], Faults()
    for index, (dim, length) in enumerate(zip(layout.dims, value.dims, strict=True)):
        with faults.collect():
            dims.append(_read_factors(dim, length, index, mesh))
    faults.raise_any()
    used = [axis for parts in dims for part in parts for axis in part.axes if axis.size > 1]
    if not are_independent(used):
        raise SpeccError(
            f"an axis can split only one thing, but {', '.join(mesh.label([axis]) for axis in used)} overlap"
        )
    cuts = tuple(map(from_factors, dims))
    for index, length in enumerate(value.dims):
        is_exact = all(cut.is_even or is_integral(divide(length, cut.end)) for cut in cuts[index])
        if not is_exact or not fit(cuts[index], length):
            raise SpeccError(f"dimension {index} has length {length}, which cannot be cut evenly", "bind it with --dim")
    return ValueConstraint(Layout(cuts), frozenset(index for index, dim in enumerate(layout.dims) if dim.open))


def _read_factors(dim: spec_pb2.Dimension, length: Size, index: int, mesh: Mesh) -> list[Factor]:
    sizes = [
        (f.size if f.HasField("size") else 1) * product(map(symbol, f.symbols))
        if f.HasField("size") or f.symbols
        else None
        for f in dim.factors
    ]
    given = product(size for size in sizes if size is not None)
    rest = quotient(length, given)
    if sizes and (sizes.count(None) > 1 or (given != length and (None not in sizes or not can_divide(given, length)))):
        written = " x ".join("the rest" if size is None else str(size) for size in sizes)
        raise SpeccError(f"dimension {index} has length {length}, which is not {written}")
    return [
        Factor(rest or 0 if size is None else size, read_axes(f.axes, mesh))
        for size, f in zip(sizes, dim.factors, strict=True)
    ]


def write_axes(axes: Iterable[Axis], mesh: Mesh) -> list[spec_pb2.Axis]:
    return [_write_axis(part, mesh) for axis in axes for part in mesh.parts(axis)]


def _write_axis(axis: Axis, mesh: Mesh) -> spec_pb2.Axis:
    name, part = mesh.name_of(axis)
    if not name:
        return spec_pb2.Axis(stride=axis.stride, size=axis.size)
    return spec_pb2.Axis(
        name=name, major=axis.size if part == "major" else None, minor=axis.size if part == "minor" else None
    )


def write_layout(layout: Layout, shape: Shape, mesh: Mesh, open_dims: Iterable[int] = ()) -> spec_pb2.Layout:
    written = spec_pb2.Layout()
    for cuts, length in zip(layout.dims, shape, strict=True):
        parts, dim = factors(cuts, length) if cuts else [], written.dims.add()
        # The last symbolic factor, or the only factor, is left as "what remains".
        unsized = [index for index, part in enumerate(parts) if not isinstance(part.size, int) or len(parts) == 1]
        for index, (size, axes) in enumerate(parts):
            factor = dim.factors.add(axes=write_axes(axes, mesh))
            if [index] != unsized[-1:]:
                assert is_integral(size)
                ((atoms, coefficient),) = terms(size)
                factor.symbols.extend(atom.name for atom in atoms)
                if coefficient != 1 or not atoms:
                    factor.size = int(coefficient)
    for index in open_dims:
        written.dims[index].open = True
    return written
