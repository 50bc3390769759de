"""The search drops what its lower bounds rule out, so a bound that is too high would cost it the optimum."""

import dataclasses
import itertools

import pytest
from onnx import TensorProto

from specc.api.planning import make_plan
from specc.ir.collectives import EVERY_COLLECTIVE
from specc.ir.graph import Value
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, row_major
from specc.plan.constraints.read import Constraints
from specc.plan.cost import CostModel, price
from specc.plan.reshard.planner import Resharder
from specc.strategy.search.bounds import Bounds
from specc.strategy.search.changes import Changes
from specc.strategy.search.groups import NodeGroups
from tests import transformers
from tests.sharding import model
from tests.strategy.helpers import SLOW, preset_predictions, profile


def layouts(shape, axes):
    for places in itertools.product([None, "partial", *range(len(shape))], repeat=len(axes)):
        on = {place: [a for a, own in zip(axes, places, strict=True) if own == place] for place in places}
        dims = tuple(blocks(length, on.get(dim, ())) for dim, length in enumerate(shape))
        yield Layout(dims).pending("sum", on.get("partial", ()))


@pytest.mark.parametrize("collectives", [EVERY_COLLECTIVE, EVERY_COLLECTIVE - {"AllToAllV", "AllToAll"}])
@pytest.mark.parametrize(("sizes", "shape"), [((2, 4), (64, 16, 8)), ((4, 2), (197, 24)), ((3, 3), (36, 900))])
def test_no_change_of_layout_takes_less_than_its_bound(sizes, shape, collectives):
    hardware = dataclasses.replace(SLOW, devices_per_host=sizes[1])
    changes = Changes(CostModel(hardware, Resharder(sizes[0] * sizes[1], collectives)), rules={})
    value, all_layouts = Value("x", TensorProto.FLOAT, shape), list(layouts(shape, row_major(sizes)))
    pairs = [(source, target) for source in all_layouts for target in all_layouts if not target.partial]
    assert [pair for pair in pairs if changes.least(value, *pair)[0] > changes.exact(value, *pair) * 1.0001] == []
    assert (
        sum(changes.least(value, *pair)[0] for pair in pairs) > sum(changes.exact(value, *pair) for pair in pairs) / 4
    )


@pytest.mark.parametrize(
    "source",
    [
        transformers.gpt2(),
        model(  # two towers, which stages run side by side
            "g (float[1,64] x) => (float[1,64] y) { a = MatMul(x, u) b = MatMul(x, v) y = Add(a, b) }",
            u=(64, 64),
            v=(64, 64),
        ),
    ],
    ids=["chain", "towers"],
)
def test_no_preset_takes_less_than_its_bound(source, tmp_path):
    plan = make_plan(source, devices=1)
    bounds = Bounds(
        NodeGroups(plan.graph, plan.shardings.rules, Constraints(Axis(1, 1), {})), price(plan, SLOW).cost_model
    )
    for (stages, _, _), predicted in preset_predictions(source, 4, hardware=profile(tmp_path)).items():
        assert 0 < bounds.seconds(4, stages, False) <= predicted.latency_seconds
        assert 0 < bounds.seconds(4, stages, True) <= predicted.period_seconds
