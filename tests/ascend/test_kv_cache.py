"""Operators that write into a cache give onnxruntime's results once decomposed."""

import numpy as np
import onnxruntime
import pytest

import specc
from tests.ascend.helpers import SOC, assert_legal_and_equal, export, model, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*no AI Core kernel")

FOUR = "float[?,?,?,?]"


def grouped(length, past, total, attributes="", operands="q, k, v, pk, pv, last, total", heads=4):
    text = f"""g (float[2,{length},{heads * 16}] q, float[2,{length},32] k, float[2,{length},32] v,
                  float[2,2,{past},16] pk, float[2,2,{past},16] pv, int32[2] last)
        => (float[?,?,?] y, {FOUR} keys, {FOUR} values) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>({operands}) }}"""
    weights = {"cos": normal(16, 8), "sin": normal(16, 8, seed=1), "sink": normal(4), "places": np.array([[9], [2]])}
    return model(text, total=np.array(total, np.int32), gq=normal(16), gk=normal(16, seed=1), **weights)


def inputs_for(source, **given):
    shapes = {info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in source.graph.input}
    return {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())} | given


ROTARY = "q, k, v, pk, pv, last, total, cos, sin"
GROUPED = {
    "prompt": (grouped(3, 0, 3), [2, 2]),
    "prompt without a cache": (grouped(3, 0, 3, operands='q, k, v, "", "", last, total'), [2, 2]),
    "padded prompt": (grouped(4, 0, 4, ", do_rotary=1", ROTARY), [3, 1]),
    "padded prompt in a window": (grouped(5, 0, 5, ", local_window_size=2"), [4, 1]),
    "prompt in a long cache": (grouped(3, 8, 3), [2, 2]),
    "growing cache": (grouped(1, 5, 6, ", do_rotary=1", ROTARY), [5, 2]),
    "fixed cache": (grouped(1, 8, 6, ", do_rotary=1, rotary_interleaved=1", ROTARY), [3, 5]),
    "window and cap": (grouped(1, 8, 8, ", local_window_size=3, softcap=1.5, scale=0.4"), [7, 1]),
    "smooth": (grouped(1, 5, 6, ", smooth_softmax=1"), [5, 3]),
    "sinks": (grouped(3, 0, 3, ", do_rotary=1", ROTARY + ', "", "", sink'), [2, 2]),
    "positions": (grouped(1, 5, 6, ", do_rotary=1", ROTARY + ", places"), [5, 5]),
    "packed": (grouped(1, 5, 6, ", do_rotary=1", ROTARY.replace("k, v", '"", ""', 1), heads=8), [5, 5]),
}


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_attention(tmp_path, name):
    source, last = GROUPED[name]
    assert_legal_and_equal(tmp_path, source, inputs_for(source, last=np.int32(last)), opset=11)


def test_query_and_key_norms_come_before_the_rotation(tmp_path):
    """onnxruntime has them only on GPUs, so the reference gets operands that are normalised already."""
    source = grouped(1, 5, 6, ", do_rotary=1, qk_norm_epsilon=0.5", ROTARY + ', "", "", "", "", "", gq, gk')
    inputs = inputs_for(source, last=np.int32([5, 5]))
    with specc.Session(export(tmp_path, [source])) as session:
        results = session.run(None, inputs)
    for name, gain in (("q", normal(16)), ("k", normal(16, seed=1))):
        heads = inputs[name].reshape(2, 1, -1, 16)
        inputs[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.5) * gain).reshape(2, 1, -1)
    reference = onnxruntime.InferenceSession(grouped(1, 5, 6, ", do_rotary=1", ROTARY).SerializeToString())
    for result, expected in zip(results, reference.run(None, inputs), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_a_later_prompt_follows_the_cache(tmp_path):
    source = grouped(3, 4, 7, ", do_rotary=1, local_window_size=4", ROTARY)
    for info in source.graph.input:  # onnxruntime takes these one at a time
        info.type.tensor_type.shape.dim[0].dim_value = 1
    assert_legal_and_equal(tmp_path, source, inputs_for(source, last=np.int32([6])))


@pytest.mark.parametrize(
    ("update", "call", "starts"),
    [
        ("2,3,2,4", "(cache, update)", [0, 0]),
        ("2,3,2,4", "(cache, update, starts)", [3, 1]),
        ("2,3,2,4", '<mode="circular">(cache, update, starts)', [4, 13]),
        ("2,1,5,4", "<axis=1>(cache, update, starts)", [2, 0]),
    ],
)
def test_tensor_scatter(tmp_path, update, call, starts):
    text = (
        f"g (float[2,3,5,4] cache, float[{update}] update, int64[2] starts) => ({FOUR} y) {{ y = TensorScatter{call} }}"
    )
    source = model(text, 24)
    assert_legal_and_equal(tmp_path, source, inputs_for(source, starts=np.int64(starts)))


def test_a_sharded_decoder_has_a_variant_for_prompts_and_one_for_tokens(tmp_path):
    text = """g (float[1,S,16] x, float[1,2,P,16] pk, float[1,2,P,16] pv, int32[1,T] mask) => (float[1,S,16] y) {
        ones = ReduceSum<keepdims=0>(mask, axes) last = Sub(ones, one)
        shape = Shape(mask) length = Gather(shape, one) total = Cast<to=6>(length)
        q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        c, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, pk, pv, last, total)
        y = MatMul(c, wo) }"""
    weights = {"wq": normal(16, 64), "wk": normal(16, 32), "wv": normal(16, 32, seed=1), "wo": normal(64, 16)}
    source = model(text, axes=np.int64([1]), one=np.array(1, np.int32), **weights)
    bundle = specc.compile(source, tmp_path / "bundle", tp=2)
    specc.export(bundle, tmp_path / "package", soc=SOC, dim={"S": [3, 1], "P": [0, 3], "T": [3, 4]}, build=False)
    for new, past in ((3, 0), (1, 3)):
        inputs = {"x": normal(1, new, 16), "pk": normal(1, 2, past, 16), "pv": normal(1, 2, past, 16, seed=1)}
        inputs["mask"] = np.ones((1, past + new), np.int32)
        assert specc.verify(tmp_path / "package", source, inputs).error < 1e-5
