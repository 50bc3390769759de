"""Converting between the device lists of ONNX's sharding fields and the axes that give the same placement."""

import math
from collections.abc import Sequence
from functools import lru_cache

import onnx

from specc.errors import SpeccError
from specc.layout.mesh import Axes, Axis, are_independent, position

Holders = tuple[tuple[int, ...], ...]  # for each shard, in row-major order, the devices that hold it


def read_holders(sharding: onnx.ShardingSpecProto, devices: int) -> Holders:
    groups = {entry.key: tuple(entry.value) for entry in sharding.index_to_device_group_map}
    if len(groups) < len(sharding.index_to_device_group_map):
        raise SpeccError("two of its device groups have the same key")
    if len(set(sharding.device)) < len(sharding.device):
        raise SpeccError("it lists a device or a group twice", "specc gives each device one shard")
    holders = tuple(groups.get(entry, (entry,)) for entry in sharding.device)
    listed = [device for members in holders for device in members]
    if not holders or not all(holders):
        raise SpeccError("it lists no devices, or has an empty group")
    if (stray := next((device for device in listed if not 0 <= device < devices), None)) is not None:
        raise SpeccError(f"{stray} is neither one of the {devices} devices nor the key of a group")
    if len(set(listed)) < len(listed):
        raise SpeccError("it lists a device twice", "specc gives each device one shard")
    return holders


def write_holders(sharding: onnx.ShardingSpecProto, axes: Axes, ranks: Sequence[int]) -> None:
    """`axes` number the shards. A shard with several holders gets a group, whose key is negative."""
    holders: dict[int, list[int]] = {}
    for rank in ranks:
        holders.setdefault(position(axes, rank), []).append(rank)
    for shard, members in sorted(holders.items()):
        sharding.device.append(members[0] if len(members) == 1 else -1 - shard)
        if len(members) > 1:
            sharding.index_to_device_group_map.add(key=-1 - shard, value=members)


@lru_cache(maxsize=256)
def axes_of(holders: Holders, counts: tuple[int, ...]) -> list[Axes]:
    """For each factor, cut in its count of shards, the digits of the rank number that pick a device's shard."""
    first = min(map(min, holders))
    shards = {device - first: shard for shard, members in enumerate(holders) for device in members}
    weights = [math.prod(counts[index + 1 :]) for index in range(len(counts))]
    found = [
        _digits({rank: shard // weight % count for rank, shard in shards.items()}, count)
        for weight, count in zip(weights, counts, strict=True)
    ]
    everything = [axis for axes in found for axis in axes]
    if not are_independent(everything) or any(position(everything, rank) != shard for rank, shard in shards.items()):
        raise SpeccError(
            "its devices are in an order that no mesh gives",
            "number the devices so that they fill a grid in row-major order, with the first shard on the first",
        )
    return found


def _digits(piece_of: dict[int, int], count: int) -> Axes:
    """Minor first: the lowest rank that holds piece `unit` is the next digit's stride. The caller checks the guess."""
    axes: list[Axis] = []
    unit = 1
    while unit < count:
        stride, size = max(1, min(rank for rank, piece in piece_of.items() if piece == unit)), 2
        while piece_of.get(stride * size) == unit * size:
            size += 1
        axes.insert(0, Axis(stride, size))
        unit *= size
    return tuple(axes)
