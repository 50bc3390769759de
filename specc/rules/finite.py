"""Proving that a partial sum may be scaled term by term.

An infinite factor, or a divisor of zero, turns terms of both signs into opposite infinities. Their sum is NaN where the
source has an infinity. So a divisor must be a constant, and a factor must be one too or have proved bounds, as the
shares that a router gives its experts do.
"""

from collections.abc import Container

from specc.ir.graph import FLOATS, Node
from specc.ir.intervals import UNBOUNDED, Intervals, row_blocks


def scales_safely(node: Node, partial: Container[int], is_training: bool = False) -> bool:
    """Tells whether the other operands of a linear node let those at the positions `partial` pass as partial sums.

    A training step's factors need no proof: it drops a gradient that is not finite, whether NaN or infinite.
    """
    others = [value for index, value in enumerate(node.inputs) if value and index not in partial]
    if (intervals := node.graph.shared.get(Intervals)) is None:
        intervals = node.graph.shared[Intervals] = Intervals(node.graph)
    if node.op == "Div":
        return intervals.is_stored(others[0]) and all(block.all() for block in row_blocks(others[0]))
    factors = (value for value in others if value.dtype in FLOATS and (value.constant or not is_training))
    return all(intervals.of(value) != UNBOUNDED for value in factors)
