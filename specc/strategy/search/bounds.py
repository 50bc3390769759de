"""Lower bounds on the time and memory of any plan, which spare the search from planning most meshes."""

from specc.ir.graph import Node
from specc.plan.cost import CostModel
from specc.strategy.search.groups import NodeGroups, batch_lengths


class Bounds:
    """Lower bounds for one graph on one kind of hardware."""

    def __init__(self, groups: NodeGroups, cost_model: CostModel) -> None:
        self._groups, self._hardware = groups, cost_model.hardware
        # Splitting a node divides all of its time but the kernel's start.
        kernels = {it: cost_model.counter.work(it.node, it.rule, it.rule.unsplit).kernels for it in groups.all}
        self._fixed = {group: count * self._hardware.kernel_seconds for group, count in kernels.items()}
        self._divisible = {
            it: cost_model.compute(it.node, it.rule, it.rule.unsplit) - self._fixed[it] for it in groups.all
        }
        weights, batch = list(groups.graph.weights()), set(batch_lengths(groups.graph))
        self.weight_bytes = sum(value.nbytes for value in weights)
        self.unbatched_weight_bytes = sum(value.nbytes for value in weights if batch.isdisjoint(value.dims))
        self._known: dict[tuple[int, int, bool], float] = {}

    def seconds(self, devices: int, stages: int, is_pipelined: bool) -> float:
        """Every node is split over all the devices of its stage, and nothing is communicated."""
        key = (devices, stages, is_pipelined)
        if key not in self._known:
            each = {group: fixed + self._divisible[group] * stages / devices for group, fixed in self._fixed.items()}
            seconds = {node: each[self._groups.of[node]] for node in self._groups.graph.nodes}
            path = 0 if is_pipelined or stages == 1 else _longest_path(seconds)
            self._known[key] = self._hardware.segment_seconds + max(sum(seconds.values()) / stages, path)
        return self._known[key]


def _longest_path(seconds: dict[Node, float]) -> float:
    done: dict[Node | None, float] = {}
    for node, own in seconds.items():
        done[node] = own + max((done.get(value.producer(), 0) for value in node.operands), default=0)
    return max(done.values(), default=0)
