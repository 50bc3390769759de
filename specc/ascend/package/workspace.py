"""Which of a rank's models share a workspace. The runtime and the count of a package's memory both decide it here.

Models run one at a time, so one workspace could serve them all. But a workspace that specc provides must also have a
block for each input and output, which is never used. ACL leaves those blocks out of a workspace that it allocates for
one model. So a model that takes many weights or caches is better off with its own.
"""

from collections.abc import Collection
from typing import NamedTuple

from specc.ascend.device.memory import byte_size
from specc.ascend.package.read import model_inputs, shape_of
from specc.schemas.package_pb2 import Package


class Workspace(NamedTuple):
    """The bytes that one model needs in a workspace of its own, and in a shared one."""

    own: int
    shared: int


def port_bytes(segment: Package.Segment) -> int:
    return sum(byte_size(tensor.dtype, shape_of(tensor)) for tensor in (*model_inputs(segment), *segment.outputs))


def total_bytes(needs: Collection[Workspace], shared: int) -> int:
    """Counts a shared workspace of this size, and the workspaces of the models that it is too small for."""
    return shared + sum(need.own for need in needs if need.shared > shared)


def best_shared_bytes(needs: Collection[Workspace]) -> int:
    """Finds the size of the shared workspace that takes the least memory in all."""
    return min(sorted({0, *(need.shared for need in needs)}), key=lambda shared: total_bytes(needs, shared))
