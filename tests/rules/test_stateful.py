"""Layers with a state, and fused attention with a symbolic past, under --tp and --dp."""

import numpy as np
import onnx
import pytest

import specc
from tests.sharding import feeds_for, model, shard, split, values
from tests.stateful import FORMS, hybrid

pytestmark = pytest.mark.filterwarnings("ignore:.*would divide them")

LENGTHS = {"b": 2, "s": 3, "p": 5}


def assert_state_stays_split(plan):
    ports = plan.as_dict()
    layouts = ports["inputs"] | ports["outputs"]
    for name in (name for name in layouts if name.startswith("past_")):
        past, present = (layouts[each].split(",")[1] for each in (name, name.replace("past_", "present_")))
        assert past == present and "/tp" in past


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_split_by_rows_and_by_heads(name):
    source, feeds, layouts = FORMS[name].build()
    assert not split(source, {"rows": 2, "heads": 2}, feeds, **layouts).collectives


@pytest.mark.parametrize(
    ("op", "keys", "tp", "exchanges"),
    [
        ("LinearAttention", 4, 3, {}),
        ("LinearAttention", 2, 2, {"AllToAll": 1}),
        ("GatedDeltaNet", 2, 2, {"AllToAll": 1}),
        ("packed", 4, 2, {}),
    ],
)
def test_a_hybrid_layer_keeps_its_state_split(op, keys, tp, exchanges):
    source = hybrid(op, keys)
    sharded = shard(source, feeds_for(source, LENGTHS), tp=tp)
    assert sharded.collectives == {"AllReduce": 1, **exchanges}
    assert sharded.weight_share == 0.5
    assert_state_stays_split(sharded.plan)
    assert not specc.check(source, dp=2).collectives


def test_attention_with_a_symbolic_past_is_split(tmp_path):
    source = model(
        """g (float[b,s,8] x, float[b,2,p,4] past_k, float[b,2,p,4] past_v, float[b,2,7,4] heard)
            => (float[b,s,8] y, float[b,2,t,4] present_k, float[b,2,t,4] present_v) {
            q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
            a, present_k, present_v = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, , , , past_k, past_v)
            h = MatMul(a, wo) r = MatMul(h, wr) c = com.microsoft.MultiHeadAttention<num_heads=2>(r, heard, heard)
            y = MatMul(c, wc)
        }""",
        **dict.fromkeys(["wq", "wk", "wv", "wo", "wr", "wc"], (8, 8)),
    )
    sharded = shard(source, feeds_for(source, LENGTHS), tp=2)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 2}, 0.5)
    assert_state_stays_split(sharded.plan)
    assert not specc.compile(source, tmp_path / "bundle", dp=2).plan.collectives
    assert '"pads_batch": true' in (tmp_path / "bundle/manifest.json").read_text()


def test_rotary_tables_stay_whole():
    source = model(
        """g (int64[b,s] ids, int64[b,s] at) => (float[b,s,8] y) {
            x = Gather(words, ids) cos = Gather(cosines, at) sin = Gather(sines, at) q = MatMul(x, wq)
            r = RotaryEmbedding<num_heads=2>(q, cos, sin) y = MatMul(r, wo)
        }""",
        23,
        words=(64, 8),
        **dict.fromkeys(["cosines", "sines"], (64, 2)),
        **dict.fromkeys(["wq", "wo"], (8, 8)),
    )
    with pytest.warns(specc.SpeccWarning, match="whole"):
        assert len(specc.check(source, tp=2).collectives) == 2


def test_a_function_does_not_replace_onnxruntime_s_operator():
    source = model(
        "g (float[2,4,3] x) => (float[2,4,3] y) { y, state = com.microsoft.CausalConvWithState(x, w) }", w=(4, 1, 2)
    )
    text = '<domain: "com.microsoft", opset_import: ["": 18]> CausalConvWithState (a, b) => (c, d) {c=Neg(a) d=Neg(b)}'
    source.functions.append(onnx.parser.parse_function(text))
    (rank, _) = split(source, 2, {"x": values((2, 4, 3), np.float32)}, x=[None, "d", None]).ranks
    assert [node.op_type for node in rank.graph.node] == ["CausalConvWithState"]


@pytest.mark.parametrize("options", [{"tp": 2}, {"dp": 2}])
def test_packed_attention_without_a_bias_is_split(options):
    source = model(
        "g (float[b,s,8] x) => (float[b,s,8] y) { a = com.microsoft.Attention<num_heads=2>(x, w) y = MatMul(a, wo) }",
        w=(8, 24),
        wo=(8, 8),
    )
    assert sum(shard(source, feeds_for(source, LENGTHS), **options).collectives.values()) == ("tp" in options)


def test_experts_that_all_run_share_one_sum():
    """Each one's share is a sum over the places that the router gave it, as mobius writes it."""
    expert = """h{0} = MatMul(x, up{0}) e{0} = MatMul(h{0}, down{0}) is{0} = Equal(chosen, n{0})
        f{0} = Cast<to=1>(is{0}) m{0} = Mul(shares, f{0}) s{0} = ReduceSum(m{0}, last) y{0} = Mul(e{0}, s{0})"""
    source = model(
        f"""g (float[b,s,8] x, float[b,s,2] scores) => (float[b,s,8] y) {{
            p = Softmax(scores) shares, chosen = TopK(p, two)
            {expert.format(0)} {expert.format(1)} y = Add(y0, y1) }}""",
        **dict.fromkeys(["up0", "up1", "down0", "down1"], (8, 8)),
        n0=0,
        n1=1,
        two=[2],
        last=[-1],
    )
    assert shard(source, feeds_for(source, LENGTHS), tp=2).collectives == {"AllReduce": 1}
