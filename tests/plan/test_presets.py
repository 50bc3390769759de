import numpy as np
import pytest

import specc
from tests.sharding import feeds_for, model, shard
from tests.transformers import cross_attention, feeds, gpt2, llama

pytestmark = pytest.mark.filterwarnings("ignore:.*would divide them")


@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 4}, {"tp": 2, "dp": 2}, {"tp": 3}])
def test_fused_qkv_takes_megatrons_count(options):
    sharded = shard(gpt2(), feeds(gpt2()), **options)
    assert sharded.collectives == {"AllReduce": 2 * 2 + 1}
    assert sharded.weight_share < (0.45 if options["tp"] == 3 else 1.1 / options["tp"])


def test_column_picks_the_interleaving_that_makes_attention_free():
    nodes = {"qkv?": {"column": "tp"}, "up?": {"column": "tp"}, "o?": {"row": "tp"}, "down?": {"row": "tp"}}
    sharded = shard(gpt2(), feeds(gpt2()), spec={"mesh": {"tp": 2}, "nodes": nodes})
    assert sharded.plan.nodes["qkv0"].layouts[1:] == ("[16, 3 x 16/tp]", "[3 x 16/tp]")
    assert sharded.collectives == {"AllReduce": 4}


@pytest.mark.parametrize(
    ("tp", "cache", "note"),
    [
        (3, "3/tp", None),
        (2, "3/tp overlapping", "3 heads, groups or features are split unevenly over 2 ranks; 3 ranks would"),
        (4, "3/tp", "split unevenly over 4 ranks"),
        (6, "3/tp:major3", "3 heads or groups are each held by 2 ranks"),
        (12, "3/tp:major3", "each held by 4 ranks"),
    ],
)
def test_grouped_queries_are_cut_at_whole_kv_heads(tp, cache, note, recwarn):
    sharded = shard(llama(), feeds(llama()), tp=tp)
    assert sharded.collectives == {"AllReduce": 2 * 2 + 1}
    ports = sharded.plan.as_dict()
    assert ports["inputs"]["past_k1"] == f"[batch, {cache}, past, 4]"
    assert ports["outputs"]["values1"] == f"[batch, {cache}, past+seq, 4]"
    assert [note in str(warning.message) for warning in recwarn] == [True] * bool(note)


def test_one_kv_head_is_replicated():
    source = llama(kv_heads=1, shared=4)
    sharded = shard(source, feeds(source), tp=4)
    assert sharded.collectives == {"AllReduce": 5}
    assert sharded.plan.as_dict()["inputs"]["past_k0"] == "[batch, 1, past, 4]"


@pytest.mark.parametrize("options", [{"tp": 4}, {"tp": 2, "dp": 2}])
def test_cross_attention_with_half_precision_weights(options):
    sharded = shard(cross_attention(), feeds(cross_attention()), **options)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share < 1.1 / options["tp"]


@pytest.mark.parametrize("make", [gpt2, llama, cross_attention])
def test_data_parallelism_needs_no_collective(make):
    sharded = shard(make(), feeds(make()), dp=2)
    assert (sharded.collectives, sharded.plan.requires) == ({}, {"batch": 2})


def test_dp_splits_only_the_inputs_that_share_the_batch():
    text = """g (float[{0},4] x, float[4,4] w, float[4,{0}] z) => (float[{0},4] y) {{
        h = MatMul(x, w) t = Transpose(z) y = Add(h, t)
    }}"""
    for source, options in ((model(text.format(4)), {}), (model(text.format("n")), {"dim": {"n": 4}})):
        inputs = shard(source, feeds_for(source, {"n": 4}), dp=2, **options).plan.as_dict()["inputs"]
        assert inputs == {"x": "[4/dp, 4]", "w": "[4, 4]", "z": "[4, 4/dp]"}


def test_global_indices_do_not_index_a_local_batch():
    source = model(
        """g (float[batch,3] x) => (float[batch,3] y) {
            lengths = Shape(x) count = Gather(lengths, zero) rows = Range(zero, count, one) at = Unsqueeze(rows, last)
            picked = GatherND(x, at) y = Add(x, picked)
        }""",
        zero=0,
        one=1,
        last=[1],
    )
    assert shard(source, feeds_for(source, {"batch": 6}), dp=2).collectives == {"AllGather": 1}


@pytest.mark.parametrize(("start", "step", "collectives"), [("zero", "one", {}), ("last", "minus", {"AllGather": 1})])
def test_a_mask_that_is_read_row_by_row_is_not_gathered(start, step, collectives):
    source = model(
        f"""g (int64[batch,3] mask) => (int64[batch,2] y) {{
            lengths = Shape(mask) count = Gather(lengths, zero) last = Sub(count, one)
            numbers = Range({start}, {"count" if start == "zero" else "minus"}, {step})
            column = Reshape(numbers, upright) first = Shape<end=1>(mask) each = Concat<axis=0>(first, pairs)
            rows = Expand(column, each) columns = Expand(at, each) both = Concat<axis=-1>(rows, columns)
            y = GatherND(mask, both)
        }}""",
        zero=0,
        one=1,
        minus=-1,
        upright=[-1, 1, 1],
        pairs=[2, 1],
        at=[[2], [0]],
    )
    assert shard(source, feeds_for(source, {"batch": 6}), dp=2).collectives == collectives


@pytest.mark.parametrize("make", [gpt2, llama])
def test_sequence_parallelism_splits_norms_and_residuals(make):
    sharded = shard(make(), feeds(make()), tp=2, dp=2, sequence_parallel=True)
    assert sharded.collectives == {"AllReduce": 1, "ReduceScatter": 4, "AllGather": 4}
    assert sharded.plan.nodes["n1"].out_layouts[0].startswith("[batch/dp, seq/tp,")


def test_a_spec_overrides_part_of_the_preset():
    spec = {"tensors": {"wup0": [None, None], "logits": [None, None, None]}}
    sharded = shard(gpt2(), feeds(gpt2()), tp=2, spec=spec)
    assert sharded.collectives == {"AllReduce": 4, "AllToAllV": 1}
    assert sharded.plan.nodes["down0"].strategy == ((1, 1, 1), (1, 1))


def test_an_emitted_spec_gives_the_same_plan(tmp_path):
    chosen = specc.check(llama(), tp=6, dp=2, pp=2, sequence_parallel=True, emit_spec=tmp_path / "spec.yaml")
    assert specc.check(llama(), spec=tmp_path / "spec.yaml").as_dict() == chosen.as_dict()


def test_convolution_pairs():
    source = model(
        """g (float[2,4,6,6] x) => (float[2,10] y) {
            a = Conv<pads=[1,1,1,1]>(x, w1, b1) n = BatchNormalization(a, b1, b1, b1, variance) r = Relu(n)
            d = Conv<group=8, pads=[1,1,1,1]>(r, depthwise) c = Conv(d, w2, b2) s = Add(c, x)
            p = GlobalAveragePool(s) f = Flatten(p) y = Gemm<transB=1>(f, head)
        }""",
        w1=(8, 4, 3, 3),
        b1=(8,),
        variance=np.arange(1, 9, dtype=np.float32),
        depthwise=(8, 1, 3, 3),
        w2=(4, 8, 1, 1),
        b2=(4,),
        head=(10, 4),
    )
    sharded = shard(source, tp=2)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, 0.5)


def test_a_head_is_split_even_before_a_softmax():
    source = model("g (float[2,4] x) => (float[2,12] y) { h = MatMul(x, w) y = LogSoftmax(h) }", w=(4, 12))
    sharded = shard(source, tp=3)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 2}, 1 / 3)


def test_tp_says_when_it_finds_nothing():
    with pytest.warns(specc.SpeccWarning, match="found no linear layer"):
        specc.check(model("g (float[4] x) => (float[4] y) { y = Neg(x) }"), tp=2)


def test_a_token_outside_the_table_fails_as_in_the_source(tmp_path):
    bundle = specc.compile(gpt2(), tmp_path / "bundle", tp=2)
    with pytest.raises(specc.SpeccError, match="out of data bounds"):
        specc.Session(bundle).run(None, {"ids": np.array([[51]]), "mask": np.array([[1]])})


def test_tp_says_what_it_leaves_whole():
    source = model(
        "g (float[2,8] x) => (float[2,8] y) { a = MatMul(x, w1) n = Hardmax(a) y = MatMul(n, w2) }",
        w1=(8, 8),
        w2=(8, 8),
    )
    with pytest.warns(specc.SpeccWarning, match='no free split for node "a" .MatMul., .* 50% of the weights'):
        assert shard(source, tp=2).weight_share == 0.75


def test_a_name_that_looks_like_a_glob_stands_for_itself():
    source = model('g (float[4] "x[0]", float[3] x0) => (float[4] y, float[3] z) { y = Neg("x[0]") z = Neg(x0) }')
    assert specc.check(source, dp=2).as_dict()["inputs"] == {"x[0]": "[4/dp]", "x0": "[3]"}
