"""What the cost model knows of a device and its links. Times are in seconds, and sizes in bytes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from specc.ir.collectives import Collective
from specc.layout.mesh import Axis


class Link(NamedTuple):
    """A connection between devices: the seconds that a message waits, and the bytes that pass in a second."""

    latency: float  # of one round of messages
    bandwidth: float  # at which one device receives


class Work(NamedTuple):
    """What one device does for one node."""

    kernels: int = 0
    matrix_flops: float = 0  # a multiply-add counts as two
    matrix_flops_16bit: float = 0  # and narrower
    functions: float = 0  # elements that go through exp, tanh or the like
    bytes: float = 0  # read and written


@dataclass(frozen=True)
class Hardware:
    """A device and its links, as the cost model sees them."""

    name: str
    source: str  # where the figures come from
    memory: int
    devices_per_host: int
    matrix_flops: float
    matrix_flops_16bit: float
    functions_per_second: float
    memory_bandwidth: float
    kernel_seconds: float  # to start one kernel
    segment_seconds: float  # to start one segment, as after every transfer
    inside_host: Link
    between_hosts: Link

    def compute_seconds(self, work: Work) -> float:
        return (
            work.kernels * self.kernel_seconds
            + work.matrix_flops / self.matrix_flops
            + work.matrix_flops_16bit / self.matrix_flops_16bit
            + work.functions / self.functions_per_second
            + work.bytes / self.memory_bandwidth
        )

    def link(self, axes: Iterable[Axis], devices: int) -> Link:
        """The slowest link in the groups along `axes`. Ranks fill the hosts in order."""
        is_local = devices <= self.devices_per_host or all(self.devices_per_host % axis.span == 0 for axis in axes)
        return self.inside_host if is_local else self.between_hosts

    def transfer_seconds(self, op: str, members: int, received: float, link: Link) -> float:
        """For a collective or a Recv, in which the busiest of `members` ranks receives that many bytes."""
        return self.segment_seconds + rounds_of(op, members) * link.latency + received / link.bandwidth


def rounds_of(op: str, members: int) -> int:
    """By recursive halving and doubling. An AllReduce does both."""
    return math.ceil(math.log2(members)) * (2 if op == Collective.ALL_REDUCE else 1)
