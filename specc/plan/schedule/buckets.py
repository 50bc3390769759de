"""Letting small reductions travel together, since each costs a latency however little it moves."""

import dataclasses
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from specc.ir.collectives import Collective
from specc.ir.graph import Value
from specc.layout.size import evaluate, is_static, product
from specc.plan.schedule.actions import Action, Reshard, ShardedValue
from specc.source.constant import stored_bytes

_SMALL_BYTES = 64 << 10
_BUCKET_BYTES = 4 << 20
_SYMBOLIC_SLICES = 10  # the opset from which Slice takes its ends as operands


@dataclass
class _Bucket:
    position: int  # in the program
    nbytes: int = 0


def bucket_reductions(actions: Sequence[Action], of_encoder: Container[Value]) -> list[Action]:
    """Moves each small AllReduce up behind an earlier one of the same group, if its operand exists by then.

    The values `of_encoder` keep to themselves, since `generate` computes them in another call.
    """
    program: list[list[Action]] = []
    made: dict[ShardedValue | None, int] = {}
    buckets: dict[Hashable, _Bucket] = {}
    for action in actions:
        position = len(program)
        if isinstance(action, Reshard) and 0 < (nbytes := _reduced_bytes(action)) <= _SMALL_BYTES:
            value, layout, stage = action.source
            call = action.phase, value in of_encoder
            key = (action.route[0].axes, layout.reduction, value.dtype, action.partial_dtype, stage, call)
            bucket = buckets.get(key)
            if bucket and made[action.source] < bucket.position and bucket.nbytes + nbytes <= _BUCKET_BYTES:
                action, position = dataclasses.replace(action, joins=True), bucket.position
            else:
                bucket = buckets[key] = _Bucket(position)
            bucket.nbytes += nbytes
        if position == len(program):
            program.append([])
        program[position].append(action)
        made.update(dict.fromkeys(action.results, position))
    return [action for together in program for action in together]


def with_joiners(actions: Sequence[Action]) -> list[tuple[Action, list[Reshard]]]:
    """The actions that stand alone or start a bucket, each with those that join it."""
    grouped: list[tuple[Action, list[Reshard]]] = []
    for action in actions:
        if isinstance(action, Reshard) and action.joins:
            grouped[-1][1].append(action)
        else:
            grouped.append((action, []))
    return grouped


def _reduced_bytes(action: Reshard) -> int:
    """What a rank holds of the operand, or 0 if the action is more than one AllReduce."""
    value, layout, _ = action.source
    if len(action.route) != 1 or action.route[0].op != Collective.ALL_REDUCE or value.sizes is None:
        return 0
    if not is_static(value.dims) and (node := value.producer()) and node.graph.opsets[""] < _SYMBOLIC_SLICES:
        return 0
    return stored_bytes(action.partial_dtype, evaluate(product(layout.local_shape(value.dims))))
