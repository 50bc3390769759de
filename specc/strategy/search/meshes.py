"""The meshes that the search tries."""

from collections.abc import Iterator

from specc.layout.mesh import Mesh, divisors
from specc.plan.constraints.read import STAGE_AXIS


def _mesh(devices: int, **sizes: int) -> Mesh:
    return Mesh(devices, tuple((name, size) for name, size in sizes.items() if size > 1))


def preset_meshes(devices: int, stages: int) -> Iterator[Mesh]:
    for tp in divisors(devices // stages):
        yield _mesh(devices, **{STAGE_AXIS: stages}, dp=devices // stages // tp, tp=tp)


def free_meshes(devices: int, stages: int, order_matters: bool) -> Iterator[Mesh]:
    """A stage's devices as two axes. Both may split one dimension, so these include the mesh of one axis."""
    count = devices // stages
    inners = [size for size in divisors(count)[1:-1] if order_matters or size * size >= count]
    for inner in inners or [count]:
        yield _mesh(devices, **{STAGE_AXIS: stages}, outer=count // inner, inner=inner)
