import json

import pytest

import specc
from tests.sharding import feeds_for, model, shard
from tests.transformers import feeds, gpt2, llama

pytestmark = pytest.mark.filterwarnings("ignore:.*would divide them")


@pytest.mark.parametrize("make", [gpt2, llama])
@pytest.mark.parametrize("pp", [2, 3])
def test_only_the_hidden_state_crosses_a_cut(make, pp):
    source = make(layers=4)
    sharded = shard(source, feeds(source), pp=pp)
    sent = [(each.op, each.source.rsplit(",", 1)[0]) for each in sharded.plan.collectives]
    assert sent == [("Send", "[batch, seq")] * (pp - 1)
    assert sharded.weight_share < 1.5 / pp


def test_a_tied_table_goes_to_each_stage_that_uses_it():
    sharded = shard(gpt2(layers=3), feeds(gpt2()), pp=3)
    assert [any(t.name == "table" for t in rank.graph.initializer) for rank in sharded.ranks] == [True, False, True]


def test_a_stage_takes_only_its_own_cache():
    sharded = shard(llama(), feeds(llama()), pp=2)
    assert {info.name for info in sharded.ranks[1].graph.input} - {"ids"} == {"mask", "past_k1", "past_v1"}


def test_stages_combine_with_tp_and_dp():
    sharded = shard(gpt2(), feeds(gpt2()), pp=2, dp=2, tp=2)
    assert sorted(each.op for each in sharded.plan.collectives) == ["AllReduce"] * 5 + ["Send"]


@pytest.mark.parametrize("options", [{"pp": 2}, {}])
def test_the_spec_moves_a_cut(options):
    spec = {"mesh": {"pp": 2}, "nodes": {"down3": {"stage": 0}, "logits": {"stage": 1}}}
    sharded = shard(gpt2(layers=4), feeds(gpt2()), spec=spec, **options)
    assert [sharded.plan.nodes[name].stages for name in ("qkv3", "logits")] == [(0,), (1,)]


CHAIN = "g (float[4,4] x) => (float[4,4] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"


def test_strategies_count_the_devices_of_their_stage():
    nodes = {"a": {"strategy": [[2, 1], [1, 1]]}, "y": {"stage": 1, "strategy": [[1, 1], [1, 2]]}}
    sharded = shard(model(CHAIN, w=(4, 4)), spec={"devices": 4, "nodes": nodes})
    assert [each.op for each in sharded.plan.collectives] == ["Send", "AllGather"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"nodes": {"a": {"stage": 1}, "y": {"stage": 0}}}, '"y" .MatMul. is in stage 0, but reads from node "b"'),
        ({"nodes": {"a": {"stage": 2}}}, "there is no stage 2"),
        ({"nodes": {"y": {"stage": 1}}, "tensors": {"x": ["pp", None]}}, "pp numbers the pipeline stages"),
    ],
)
def test_impossible_stages_are_refused(spec, message):
    with pytest.raises(specc.SpeccError, match=message):
        specc.check(model(CHAIN, w=(4, 4)), spec={"mesh": {"pp": 2}} | spec)


def test_more_stages_than_work():
    with pytest.raises(specc.SpeccError, match="too little work, so it cannot have 5 stages"):
        specc.check(model(CHAIN, w=(4, 4)), pp=5)


def test_a_length_that_only_running_tells_reaches_a_later_stage():
    source = model(
        """g (float[6] x) => (float[1,n] y) {
            found = NonZero(x) shape = Shape(found) total = ReduceSum(x) y = Expand(total, shape)
        }"""
    )
    nodes = {"found": {"stage": 0}, "y": {"stage": 1}}
    sharded = shard(source, feeds_for(source, x=[0, 1, 0, 2, 3, 0]), spec={"mesh": {"pp": 2}, "nodes": nodes})
    assert [each.tensor for each in sharded.plan.collectives] == ["found"]


@pytest.mark.parametrize(
    ("body", "batch"),
    [
        ("y = Softmax<axis=1>(x)", "n"),
        ("y = Softmax<axis=0>(x)", ""),
        ("m = ReduceMean(x) y = Sub(x, m)", ""),
        ("n = Shape<end=1>(x) f = Cast<to=1>(n) y = Div(x, f)", ""),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", ""),
        ("t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x)", ""),
    ],
)
def test_the_manifest_says_whether_rows_are_independent(tmp_path, body, batch):
    bundle = specc.compile(model(f"g (float[n,4] x) => (float[n,4] y) {{ {body} }}"), tmp_path / "bundle", devices=1)
    assert json.loads((bundle.path / "manifest.json").read_text()).get("batch", "") == batch
