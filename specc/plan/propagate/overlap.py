"""Dealing query heads evenly where the KV heads leave one over, by letting neighbouring ranks share a KV head.

Take 3 KV heads with 3 query heads each, on 2 ranks. Whole groups would be 6 and 3 query heads. With an overlapping cut,
the ranks hold the KV heads 0 and 1, and 1 and 2. The layers that make and take the queries are cut into 5 and 4 heads.
Attention needs whole groups, so a rank pads its queries with zeros where the other rank's belong, and drops what comes
of those. That is right because the heads of a group pass through every node between the layers without meeting.
"""

import math
from collections.abc import Iterator, Set
from dataclasses import replace

from specc.ir.graph import Node, Value
from specc.layout.cut import Cut, Cuts, blocks, tidy
from specc.layout.layout import Layout, is_repadding
from specc.plan.constraints.regions import Region, free_factors, has_weight
from specc.plan.propagate.shardings import Shardings
from specc.rules import Rules, slots


def overlap_groups(shardings: Shardings, annotated: Set[Node]) -> Shardings:
    """Returns the shardings with overlapping cuts in each block that gains by them, and has no `annotated` node."""
    rules, result, seen = shardings.rules, replace(shardings, assignments=dict(shardings.assignments)), set[Node]()
    for node, assignment in shardings.assignments.items():
        if (features := rules[node].features) is None or node in seen:
            continue
        cut = next(filter(_leaves_one_over, assignment.dims[features[0]]), None)
        if cut and (regions := _groups_and_members(node, features[0], cut, rules)):
            seen.update(before := {it: result.assignments[it] for it in regions[0].places})
            result.assignments.update(after := dict(_overlapped(before, cut, *regions, rules)))
            if (
                len(after) < len(before)
                or not annotated.isdisjoint(after)
                or not _is_sound(shardings, result, *regions)
            ):
                result.assignments.update(before)
    followed = (it for it in shardings.pins if seen and shardings.pinned(it) == shardings.made(it))
    return replace(result, hints={**shardings.hints, **{it: result.made(it) for it in followed}})


def _leaves_one_over(cut: Cut) -> bool:
    """With more left over, some rank would hold more groups than any does now."""
    common = math.gcd(cut.size, cut.pieces)
    return len(cut.axes) == 1 and cut.size > cut.pieces and cut.size % cut.pieces == common


def _groups_and_members(end: Node, loop: int, cut: Cut, rules: Rules) -> tuple[Region, Region] | None:
    """Returns the regions of the factor that is cut and of the one after it, if both end in the same layers."""
    regions = {it.places[end][1]: it for it in free_factors(end, loop, rules)}
    groups, members = regions.get(cut.outer), regions.get(cut.end)
    if not groups or not members or groups.size != cut.size or groups.has_norm or members.has_norm:
        return None
    is_within = members.places.keys() <= groups.places.keys() and set(members.ends) == set(groups.ends)
    return (groups, members) if is_within and all(_has_both(it, groups, members) for it in groups.ends) else None


def _has_both(node: Node, groups: Region, members: Region) -> bool:
    """Tells whether the two factors stand side by side in one of the node's loops."""
    loop, outer = groups.places[node]
    return members.places.get(node) == (loop, outer * groups.size)


def _overlapped(
    before: dict[Node, Layout], cut: Cut, groups: Region, members: Region, rules: Rules
) -> Iterator[tuple[Node, Layout]]:
    """Yields the new assignment of each node that has the cut."""
    common = math.gcd(cut.size, cut.pieces)
    major, minor = cut.axes[0].divided(common)
    for node, assignment in before.items():
        loop, outer = groups.places[node]
        if (old := cut._replace(outer=outer)) not in assignment.dims[loop]:
            continue
        is_layer = (rules[node].features and has_weight(node)) or node.output().from_weights
        new: Cuts = blocks(common, [major], outer)
        if is_layer and _has_both(node, groups, members):
            new += blocks(cut.size // common * members.size, [minor], outer * common)
        else:
            new += (Cut(outer * common, cut.size // common, (minor,), overlaps=True),)
        cuts = tidy([*(it for it in assignment.dims[loop] if it != old), *new])
        yield node, Layout((*assignment.dims[:loop], cuts, *assignment.dims[loop + 1 :]))


def _is_sound(old: Shardings, new: Shardings, groups: Region, members: Region) -> bool:
    """Tells whether the new cuts pay, take no collective, and let no padding out of the block."""
    dealt, shared = set[Value](), set[Value]()
    for node, (loop, outer) in groups.places.items():
        if node.is_random or node.subgraphs:
            return False
        for _, value, tensor in slots(node, new.rules[node]):
            if place := new.rules[node].place_in(tensor, loop, outer):
                has_members = node in members.places and members.places[node][0] in tensor.loops
                if _is_pinned(old, value, place[0]) or not _suits_a_port(value, place[0], has_members):
                    return False
                if not _stays_local(new, value, may_pad=has_members and value.producer() in members.places):
                    return False
                if value.is_weight and value.producer() is None:
                    (dealt if has_members else shared).add(value)
    return sum(it.nbytes for it in dealt) > sum(it.nbytes for it in shared)


def _is_pinned(shardings: Shardings, value: Value, dim: int) -> bool:
    """A pin that leaves the dimension open, as that of `--dp` does, can follow the new cut."""
    pin = shardings.pins.get(value)
    return pin is not None and (dim not in pin.open or shardings.pinned(value) != shardings.made(value))


def _suits_a_port(value: Value, dim: int, has_members: bool) -> bool:
    if value.is_graph_output() and (has_members or value.producer() is None):
        return False
    return isinstance(value.dims[dim], int) or not (value.is_graph_input() or value.is_graph_output())


def _stays_local(shardings: Shardings, value: Value, may_pad: bool) -> bool:
    made = shardings.made(value)
    return not made.partial and all(
        needed.covers(made) or (may_pad and is_repadding(made, needed)) for needed in shardings.wanted(value)
    )
