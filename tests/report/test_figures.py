"""The sizes that `explain` shows are those of the tensors that the ranks hold."""

import numpy as np
import pytest

import specc
from tests import decoders
from tests.report.helpers import explained, mlp
from tests.sharding import model

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


def open_head_size():
    """The caches leave the size of a head symbolic, as onnxruntime-genai's builder does."""
    source = decoders.grouped()
    for info in (*source.graph.input[2:], *source.graph.output[1:]):
        info.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    return source


def standard_attention():
    text = """g (float[batch,seq,32] x, float[batch,2,past,8] past_k0, float[batch,2,past,8] past_v0)
        => (float[batch,seq,32] y, float[batch,2,total,8] present_k0, float[batch,2,total,8] present_v0) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        c, present_k0, present_v0 = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v, "", past_k0, past_v0)
        y = MatMul(c, wo) }"""
    return model(text, opset=23, wq=(32, 32), wk=(32, 16), wv=(32, 16), wo=(32, 32))


def cache_after_running(bundle, source, lengths):
    feeds = {}
    for info in source.graph.input:
        kind = info.type.tensor_type
        shape = [dim.dim_value or lengths[dim.dim_param] for dim in kind.shape.dim]
        feeds[info.name] = np.ones(shape, np.float32 if kind.elem_type == 1 else np.int64)
    names = [info.name for info in source.graph.output[1:]]
    return sum(array.nbytes for array in specc.Session(bundle).run(names, feeds))


@pytest.mark.parametrize("make", [open_head_size, decoders.plain, standard_attention])
def test_the_cache_is_as_large_as_running_makes_it(tmp_path, make):
    bundle = specc.compile(source := make(), tmp_path / "bundle", tp=2)
    data = specc.explain(bundle, dim={"batch": 1, "seq": 5, "past": 9}).as_dict()
    lengths = [(call["assumed"]["past"], call["assumed"]["seq"]) for call in (data, *data["calls"].values())]
    assert (list(data["calls"]), lengths) == (["prompt", "token"], [(9, 5), (0, 5), (9, 1)])
    assert sum(rank["cache_bytes"] for rank in data["ranks"]) == 2 * data["cache_bytes"]
    for call in (data, *data["calls"].values()):
        assert 2 * call["cache_bytes"] == cache_after_running(bundle, source, call["assumed"])


def test_a_length_that_the_graph_fixes_is_not_assumed(tmp_path, capsys):
    left_open, known = (
        specc.compile(source, tmp_path / name, tp=2)
        for name, source in (("open", open_head_size()), ("known", decoders.grouped()))
    )
    data, expected = (specc.explain(bundle).as_dict() for bundle in (left_open, known))
    assert data["assumed"] == {"batch": 64, "seq": 64, "past": 64, "total": 128, "kv_cache_dim": decoders.DEPTH}
    assert data["ranks"] == expected["ranks"]
    assert left_open.plan.predicted == known.plan.predicted
    assert "if batch and seq and past are 64" in str(left_open.plan)
    lines = explained(capsys, left_open.path).splitlines()
    assert {"KV", "prompt", "token"} <= {line.partition(" ")[0] for line in lines}


def test_the_search_fits_a_cache_whose_heads_the_graph_fixes():
    options = {"auto": True, "devices": 1, "dim": {"batch": 8, "seq": 1, "past": 4096}}
    needed = specc.check(decoders.grouped(), **options).predicted.memory_bytes
    assert specc.check(open_head_size(), memory=needed, **options).predicted.memory_bytes == needed


@pytest.mark.parametrize(
    ("given", "expected"), [({"total": 1000}, (936, 64)), ({"total": 1000, "past": 1000}, (1000, 64))]
)
def test_the_other_lengths_follow_from_a_given_total(tmp_path, given, expected):
    assumed = specc.explain(specc.compile(decoders.grouped(), tmp_path / "b", tp=2), dim=given).as_dict()["assumed"]
    assert (assumed["past"], assumed["seq"]) == expected


def test_a_length_that_a_weight_fixes_is_not_assumed(tmp_path):
    source = model("g (float[4,K] x) => (float[4,3] y) { y = MatMul(x, w) }", w=(1000, 3))
    data = specc.explain(specc.compile(source, tmp_path / "bundle", devices=1)).as_dict()
    assert (data["assumed"], data["ranks"][0]["activation_bytes"]) == ({"K": 1000}, 4 * (1000 + 3) * 4)


def test_each_rank_has_its_own_piece_of_an_uneven_activation(tmp_path):
    source = model("g (float[5,8] x) => (float[5,8] y) { y = Neg(x) }")
    ranks = specc.explain(specc.compile(source, tmp_path / "bundle", dp=3)).as_dict()["ranks"]
    assert [rank["activation_bytes"] for rank in ranks] == [2 * rows * 8 * 4 for rows in (2, 2, 1)]


def test_parameters_and_optimiser_state_count_as_weights(tmp_path):
    def rank(optimizer):
        step = specc.training_step(mlp(2), "squared_error", optimizer, tp=2)
        return specc.explain(specc.compile(step, tmp_path / "step"), dim={"batch": 1}).as_dict()["ranks"][0]

    parameters = 4 * 16 * 32 * 4 // 2
    assert rank(specc.SGD(0.1))["weight_bytes"] == parameters
    assert rank(specc.AdamW(0.1))["weight_bytes"] == pytest.approx(3 * parameters, abs=16)
