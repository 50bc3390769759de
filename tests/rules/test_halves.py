"""Sums in 16 bits whose parts overflow, though the whole does not."""

import numpy as np
import pytest

import specc
from specc.api.planning import make_plan
from specc.plan.candidates import candidates
from specc.plan.cost import price
from tests.sharding import model, split

LARGE = np.float16([[40000, 40000, -40000, -39008]])


def result(folder, text, feeds, ranks=2, **options):
    spec = {"mesh": {"d": ranks}, "tensors": {"x": [None, "d"]}}
    bundle = specc.compile(model(text, last=[1], large=np.float16(1000)), folder / "bundle", spec=spec, **options)
    return specc.Session(bundle, optimize=False).run(None, feeds)[0].item(), bundle.plan.traffic()


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize(("op", "want"), [("ReduceSum", 992), ("ReduceMean", 248), ("ReduceLogSum", np.log(992))])
def test_reductions_keep_float32_partials(tmp_path, op, want, ranks):
    got, _ = result(tmp_path, f"g (float16[1,4] x) => (float16[1,1] y) {{ y = {op}(x, last) }}", {"x": LARGE}, ranks)
    assert got == pytest.approx(want, rel=1e-3)


PRODUCT = "g (float16[1,4] x, float16[4,1] w) => (float16[1,1] y) { y = MatMul(x, w) }"


def test_collectives_add_in_float32(tmp_path):
    feeds = {"x": LARGE, "w": np.ones((4, 1), np.float16)}
    assert result(tmp_path, PRODUCT, feeds, ranks=4, reduce_in="float16")[0] == 992


def test_a_product_is_summed_in_float32_unless_asked(tmp_path):
    feeds = {"x": LARGE, "w": np.ones((4, 1), np.float16)}
    narrow, traffic = result(tmp_path, PRODUCT, feeds, reduce_in="float16")
    assert np.isnan(narrow)
    assert result(tmp_path, PRODUCT, feeds) == result(tmp_path, PRODUCT, feeds, reduce_in="float32")
    assert result(tmp_path, PRODUCT, feeds) == (992, 2 * traffic)


@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm(x, w, bias)",
        'y = Einsum<equation="mk,kn->mn">(x, w)',
        "y = com.microsoft.FusedMatMul(x, w)",
        "i = Unsqueeze(x, image)  k = Reshape(w, kernel)  c = Conv(i, k)  y = Flatten(c)",
        "i = Unsqueeze(x, image)  k = Unsqueeze(w, image)  c = ConvTranspose(i, k)  y = Flatten(c)",
    ],
)
def test_no_product_overflows_by_default(tmp_path, body):
    text = f"""g (float16[1,4] x, float16[4,1] w) => (float16[1,1] y)
        <int64[2] image = {{2, 3}}, int64[4] kernel = {{1, 4, 1, 1}}, float16[1] bias = {{0}}> {{ {body} }}"""
    assert result(tmp_path, text, {"x": LARGE, "w": np.ones((4, 1), np.float16)}) == (992, 4)


def test_a_quantised_product_does_not_overflow():
    source = model(
        """g (float16[1,32] x) => (float16[1,1] y) {
            y = com.microsoft.MatMulNBits<K=32, N=1, bits=4, block_size=16>(x, nines, scales) }""",
        nines=np.full((1, 2, 8), 0x99, np.uint8),  # each code stands for 1
        scales=np.ones((1, 2), np.float16),
    )
    x = np.float16([[5000] * 16 + [-4000] * 16])
    assert split(source, 2, {"x": x}, x=[None, "d"]).collectives == {"AllReduce": 1}


def test_lookups_are_added_in_float32(tmp_path):
    """One rank holds the rows of the first and the last table, which the source never adds to each other."""
    source = model(
        """g (float16[2,1] t, float16[2,1] u, int64[1] i, int64[1] j) => (float16[1,1] y) {
            a = Gather(t, i)  b = Gather(u, j)  c = Gather(t, i)  s = Add(a, b)  y = Add(s, c) }"""
    )
    spec = {"mesh": {"d": 2}, "tensors": {"t": ["d", None], "u": ["d", None]}}
    table = np.float16([[40000], [-40000]])
    feeds = {"t": table, "u": table, "i": np.array([0]), "j": np.array([1])}
    assert specc.Session(specc.compile(source, tmp_path / "bundle", spec=spec)).run(None, feeds)[0] == 40000


@pytest.mark.parametrize(("reduce_in", "width"), [(None, 2), ("float16", 2), ("float32", 4)])
def test_bfloat16_has_the_range_of_float32_and_stays(reduce_in, width):
    source, spec = model(PRODUCT.replace("float16", "bfloat16")), {"mesh": {"d": 2}, "tensors": {"x": [None, "d"]}}
    assert specc.check(source, spec=spec, reduce_in=reduce_in).traffic() == width


def test_a_candidate_is_priced_in_the_type_of_its_partial_sum():
    source = model("g (float16[512,4] x, float16[4,512] w) => (float16[512,512] y) { y = MatMul(x, w) }")
    for reduce_in in (None, "float16"):
        cost = price(make_plan(source, spec={"mesh": {"d": 2}, "tensors": {"x": [None, "d"]}}, reduce_in=reduce_in))
        (chosen,) = (it for it in candidates(cost, cost.plan.graph.nodes[0]) if it.is_chosen)
        assert chosen.transfer_seconds == pytest.approx(cost.transfers.max())
        assert max(it.size for it in cost.lifetimes) == 512 * 512 * (2 if reduce_in else 4)


def test_a_partial_is_summed_before_it_is_scaled(tmp_path):
    text = """g (float16[1,4] x, float16[4,8] w) => (float16[1,1] y) {
        p = MatMul(x, w)  s = Mul(p, large)  y = ReduceSum(s, last) }"""
    assert result(tmp_path, text, {"x": np.float16([[90, 10, -90, -9]]), "w": np.ones((4, 8), np.float16)})[0] == 8000


@pytest.mark.parametrize("name", ["float32", "float16"])
def test_an_emitted_spec_keeps_reduce_in(tmp_path, name):
    specc.check(model(PRODUCT), devices=2, reduce_in=name, emit_spec=tmp_path / "spec.yaml")
    assert f"reduce_in: {name}" in (tmp_path / "spec.yaml").read_text()
