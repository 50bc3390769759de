"""Where to cut a model into pipeline stages."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from specc.cost.hardware import Hardware
from specc.cost.lengths import assumed_lengths
from specc.cost.profiles import DEFAULT
from specc.cost.work import WorkCounter
from specc.errors import SpeccError
from specc.ir.graph import Graph, Node
from specc.ir.weights import is_stored_weight
from specc.plan.pipeline.stages import predecessors, trunk
from specc.rules import Rules

# How much worse the slowest stage may be, for the sake of cutting where fewer values are live.
_TOLERATED_IMBALANCE = 1.6
_LIGHTEST = 0.25  # and how small a part of what it could have the lightest may get
_NEAR = 1e-3  # a share of the load that makes no difference
_UPDATE_SHARE = 0.1  # of the time of a training step, roughly
_MOST_PLACES = 512  # choosing among places to cut takes quadratic time


class _Cuts(NamedTuple):
    slowest: float  # the load of that stage
    lightest: float
    cuts: list[int]


class StageLoad(NamedTuple):
    """The measure that stages are balanced by: their predicted time on the hardware, and their weights."""

    hardware: Hardware = DEFAULT
    weights_share: float = 0.5

    @classmethod
    def usual(cls, graph: Graph, hardware: Hardware) -> "StageLoad":
        """In training all stages work at once and wait for the slowest, so weights count only for their update."""
        return cls(hardware, _UPDATE_SHARE) if graph.source.is_trained else cls(hardware)

    def of(self, nodes: list[Node], rules: Rules, lengths: Mapping[str, int]) -> np.ndarray:
        """Each node's share of the whole."""
        counter, alike = WorkCounter(lengths), {rules[node]: node for node in nodes}
        known = {rule: self.hardware.compute_seconds(counter.work(n, rule, rule.unsplit)) for rule, n in alike.items()}
        seconds = np.array([known[rules[node]] for node in nodes])
        weights = np.array([sum(v.nbytes for v in node.operands if is_stored_weight(v)) for node in nodes], float)
        shares = [amounts / (amounts.sum() or 1) for amounts in (seconds, weights)]
        return np.asarray((1 - self.weights_share) * shares[0] + self.weights_share * shares[1])


def balance(graph: Graph, rules: Rules, count: int, load: StageLoad) -> dict[Node, int]:
    """Cuts the trunk into `count` runs of like load, where as few values as possible are live."""
    nodes = _sequences_read_early(trunk(graph, rules, ()), graph)
    live, live_bytes = _live(nodes)
    if (most := np.isfinite(live).sum() + 1) < count:
        raise SpeccError(f"{_why_few_cuts(nodes, count)}, so it cannot have {count} stages", f"{most} is the most")
    before = np.concatenate([[0], np.cumsum(load.of(nodes, rules, assumed_lengths(graph)))])
    counts = sorted(set(live[np.isfinite(live)]))

    options = [
        _best_cuts(_thinned(np.flatnonzero(live <= most), live_bytes, count) + 1, before, live_bytes, count)
        for most in (*counts[:4], max(counts, default=0))
    ]
    slowest, lightest = min(option.slowest for option in options), max(option.lightest for option in options)
    fair = [option for option in options if option.slowest <= slowest * _TOLERATED_IMBALANCE]
    cuts = next((option for option in fair if option.lightest >= lightest * _LIGHTEST), fair[-1]).cuts
    return {node: int(np.searchsorted(cuts, index, "right")) for index, node in enumerate(nodes)}


def _why_few_cuts(nodes: list[Node], count: int) -> str:
    if len(nodes) >= count:
        return "the model's sequences cannot go from stage to stage"
    if nested := next((node for node in nodes if node.subgraphs), None):
        remedy = " until --fix gives its condition a value" if nested.op == "If" else ""
        return f"the model's work is inside {nested!r}, which cannot be cut{remedy}"
    return "the model has too little work"


def _sequences_read_early(nodes: list[Node], graph: Graph) -> list[Node]:
    """The same, with each reader of a sequence right after the last of its producers."""
    places: dict[Node, tuple[int, int]] = {}
    for index, node in enumerate(nodes):
        before = [places[producer][0] for producer in predecessors(node, graph) if producer in places]
        places[node] = max(before) if before and any(value.container for value in node.operands) else index, index
    return sorted(nodes, key=places.__getitem__)


def _thinned(places: np.ndarray, live_bytes: np.ndarray, count: int) -> np.ndarray:
    """Where there are very many places, the one with the fewest live bytes of each stretch."""
    if len(places) <= (most := max(_MOST_PLACES, count)):
        return places
    return np.array([stretch[live_bytes[stretch].argmin()] for stretch in np.array_split(places, most)])


def _live(nodes: list[Node]) -> tuple[np.ndarray, np.ndarray]:
    """The number of values that would cross a cut before each node but the first, and their bytes.

    Only tensors can cross, so the number is infinite where anything else would.
    """
    position = {node: index for index, node in enumerate(nodes)}
    changes = np.zeros((3, len(nodes) + 1))
    for index, node in enumerate(nodes):
        for value in node.results:
            last = max((position[use.node] for use in value.uses()), default=index)
            amounts = 1 if value.sizes is not None else len(nodes), value.nbytes, not value.dtype
            changes[:, index] += amounts
            changes[:, last] -= amounts
    counts, sizes, stuck = np.cumsum(changes, axis=1)[:, : max(len(nodes) - 1, 0)]
    return np.where(stuck, np.inf, counts), sizes


def _best_cuts(places: np.ndarray, before: np.ndarray, live_bytes: np.ndarray, count: int) -> _Cuts:
    """Cuts with the least cost of the slowest stage, and the others as even as that allows. Then fewer bytes win."""
    ends = np.array([0, *places, len(before) - 1])
    cost = before[ends][None, :] - before[ends][:, None]
    cost[np.tril_indices(len(ends))] = np.inf
    slowest = cost[0]
    for _ in range(count - 1):
        slowest = np.maximum(slowest[:, None], cost).min(axis=0)
    if slowest[-1] == np.inf:
        return _Cuts(np.inf, 0, [])
    squares = np.where(cost <= slowest[-1] + _NEAR, cost**2, np.inf)
    toll = np.concatenate([[0], live_bytes[places - 1], [0]]) / max(live_bytes.max(initial=0), 1) * _NEAR / count
    total, previous = squares[0], []
    for _ in range(count - 1):
        through = (total + toll)[:, None] + squares
        total = through.min(axis=0)
        previous.append(through.argmin(axis=0))
    chosen = itertools.accumulate(reversed(previous), lambda end, starts: starts[end], initial=len(ends) - 1)
    cuts = sorted(int(ends[index]) for index in chosen)
    return _Cuts(float(slowest[-1]), float(np.diff(before[[0, *cuts]]).min()), cuts[:-1])
