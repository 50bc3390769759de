"""The search against plain enumeration, in which the real planner prices every way to split every node."""

import dataclasses
import itertools
import random

import pytest

import specc
from specc.api.planning import make_plan
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.plan.cost import CostModel, PlanCost
from specc.plan.propagate.partials import delay_reductions
from specc.plan.propagate.shardings import Shardings
from specc.plan.reshard.planner import Resharder
from specc.plan.schedule.scheduler import schedule
from specc.rules.rule import Kind
from specc.spec.match.layouts import ValueConstraint
from specc.strategy.search.changes import spread
from tests.sharding import model
from tests.strategy.helpers import SLOW, profile


def seeded_graph(seed, count):
    draw = random.Random(seed)
    sizes = [4, 8, 32, 64]
    shapes, weights, lines = {"v0": (draw.choice(sizes), draw.choice(sizes))}, {}, []
    for index in range(1, count + 1):
        last, name = f"v{index - 1}", f"v{index}"
        rows, width = shapes[last]
        twins = [other for other in shapes if shapes[other] == shapes[last] and other != last]
        op = draw.choice(["MatMul"] * 3 + ["Softmax", "Transpose", "Tanh"] + ["Add"] * 3 * bool(twins))
        if op == "MatMul":
            weights[f"w{index}"] = (width, width := draw.choice([width, *sizes]))
        shapes[name] = (width, rows) if op == "Transpose" else (rows, width)
        other = {"MatMul": f", w{index}", "Add": f", {twins and twins[0]}"}.get(op, "")
        lines.append(f"{name} = {op}({last}{other})")
    first, final = (f"float[{shapes[name][0]},{shapes[name][1]}] {name}" for name in ("v0", f"v{count}"))
    return model(f"g ({first}) => ({final}) {{ {' '.join(lines)} }}", **weights)


def every_assignment(rule, axes):
    loops = [index for index, loop in enumerate(rule.loops) if loop.kind is not Kind.WHOLE]
    for places in itertools.product([None, *loops], repeat=len(axes)):
        own = [
            [axis for axis, place in zip(axes, places, strict=True) if place == loop] for loop in range(len(rule.loops))
        ]
        yield Layout(tuple(blocks(loop.size, each) for loop, each in zip(rule.loops, own, strict=True)))


def every_price(source, mesh, gathers_weights):
    plan = make_plan(source, spec={"mesh": mesh})
    graph, rules, axes = plan.graph, plan.shardings.rules, list(plan.mesh.axes.values())
    cost_model = CostModel(SLOW, Resharder(plan.mesh.devices))
    for chosen in itertools.product(*(list(every_assignment(rules[node], axes)) for node in graph.nodes)):
        assignments = dict(zip(graph.nodes, chosen, strict=True))
        used = {
            weight: Shardings(rules, assignments, {}, {}).wanted(weight)[0]
            for weight in graph.values.values()
            if weight.constant
        }
        pieces = [
            (weight, ValueConstraint(spread(layout, weight.dims, axes)))
            for weight, layout in used.items()
            if gathers_weights
        ]
        pieces = [(weight, pin) for weight, pin in pieces if pin.layout != used[weight]]
        for pins in itertools.chain(*(itertools.combinations(pieces, count) for count in range(len(pieces) + 1))):
            shardings = Shardings(rules, assignments, dict(pins), {})
            shardings = delay_reductions(graph, shardings, plan.stages, set())
            actions, inputs, outputs = schedule(graph, shardings, plan.stages, {}, cost_model.resharder)
            other = dataclasses.replace(plan, shardings=shardings, actions=actions, inputs=inputs, outputs=outputs)
            price = PlanCost(other, cost_model)
            yield price.latency, price.memory.max()


@pytest.mark.parametrize(
    ("seed", "mesh", "count"),
    [*((seed, {"a": 2}, 4) for seed in range(16)), *((seed, {"a": 2, "b": 2}, 2) for seed in range(100, 106))],
)
def test_the_search_finds_the_optimum_at_each_memory_limit(tmp_path, seed, mesh, count):
    source, hardware = seeded_graph(seed, count), profile(tmp_path)
    prices = list(every_price(source, mesh, gathers_weights=True))
    least, fastest = min(memory for _, memory in prices), min(prices)[1]
    for limit in {10**9, int(least), int(least + fastest) // 2}:
        found = specc.check(source, spec={"mesh": mesh}, auto=True, memory=limit, hardware=hardware)
        optimum = min(seconds for seconds, memory in prices if memory <= limit)
        assert found.predicted.latency_seconds == pytest.approx(optimum, rel=3e-4)
        assert found.predicted.memory_bytes <= limit
        assert found.gap == 0
