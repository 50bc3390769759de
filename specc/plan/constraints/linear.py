"""`column` and `row`: which factor of a linear layer's features an axis should split."""

import math
from typing import NamedTuple

from specc.ir.graph import Node, Value
from specc.layout.cut import Cuts, blocks, tidy
from specc.layout.mesh import Axes, count_of, divisors, merged
from specc.plan.constraints.regions import Region, free_factors
from specc.rules import Rules, slots


class Block(NamedTuple):
    """The layers that are split together, such as the four projections of attention."""

    splits: tuple[tuple[Region, Axes], ...]

    @property
    def main(self) -> Region:
        return self.splits[0][0]

    def cuts(self, node: Node, loop: int) -> Cuts:
        places = ((region.places.get(node), region.size, axes) for region, axes in self.splits)
        return tidy(
            cut for place, size, axes in places if place and place[0] == loop for cut in blocks(size, axes, place[1])
        )


class Blocks:
    """Finds the block of a layer's features, once for all the layers in it."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._found: dict[tuple[Node, int, Axes], Block | None] = {}

    def around(self, node: Node, loop: int, axes: Axes) -> Block | None:
        """`None` if no factor of the loop can be split for free."""
        if (node, loop, axes) not in self._found:
            block = self._found[node, loop, axes] = self._choose(node, loop, merged(axes))
            for region, _ in block.splits if block else ():
                self._found.update(((other, place[0], axes), block) for other, place in region.places.items())
        return self._found[node, loop, axes]

    def _choose(self, node: Node, loop: int, axes: Axes) -> Block | None:
        main = next(free_factors(node, loop, self._rules), None)
        if main is None or not main.ends:
            return Block(((main, axes),)) if main else None
        # The layer that ends the block has all its factors, such as KV heads and the query heads that share each.
        end = main.ends[0]
        on, outer = main.places[end]
        regions = free_factors(end, on, self._rules)
        if outer != 1 and next(free_factors(end, on, self._rules), main).places[end] != (on, outer):
            return None  # the block is split on a factor that this layer lacks, as with a single KV head
        if len(axes) > 1 or main.size % count_of(axes) == 0:
            return Block(((main, axes),))
        following = next((region for region in regions if region.places[end][1] == outer * main.size), None)
        options = [Block(((main, axes),))]
        for major in reversed(divisors(count_of(axes))[:-1]) if following else ():
            parts = zip((main, following), axes[0].divided(major), strict=True)
            options.append(Block(tuple((region, (axis,)) for region, axis in parts if region and axis.size > 1)))
        return min(options, key=lambda it: (_held_bytes(it, main, self._rules), main.size % count_of(it.splits[0][1])))


def _held_bytes(block: Block, main: Region, rules: Rules) -> float:
    """The weights and caches of the fullest rank. Ranks that share a KV head hold it twice, to even out the queries."""
    held: dict[Value, float] = {}
    for node in main.places:
        for _, value, tensor in slots(node, rules[node]):
            if value.is_weight or value.is_graph_output():
                own = (it for it in block.splits if node in it[0].places and it[0].places[node][0] in tensor.loops)
                shares = (-(-region.size // count_of(axes)) / region.size for region, axes in own)
                held[value] = value.nbytes * math.prod(shares)
    return sum(held.values())
