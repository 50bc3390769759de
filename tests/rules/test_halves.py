"""Sums in 16 bits whose parts overflow, though the whole does not."""

import numpy as np
import pytest

import specc
from tests.sharding import model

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
    assert result(tmp_path, PRODUCT, {"x": LARGE, "w": np.ones((4, 1), np.float16)}, ranks=4)[0] == 992


def test_a_product_stays_in_16_bits_unless_asked(tmp_path):
    feeds = {"x": LARGE, "w": np.ones((4, 1), np.float16)}
    narrow, traffic = result(tmp_path, PRODUCT, feeds)
    assert np.isnan(narrow)
    assert result(tmp_path, PRODUCT, feeds, reduce_in="float32") == (992, 2 * traffic)


def test_a_partial_is_summed_before_it_is_scaled(tmp_path):
    text = """g (float16[1,4] x, float16[4,8] w) => (float16[1,1] y) {
        p = MatMul(x, w)  s = Mul(p, large)  y = ReduceSum(s, last) }"""
    assert result(tmp_path, text, {"x": np.float16([[90, 10, -90, -9]]), "w": np.ones((4, 8), np.float16)})[0] == 8000


def test_an_emitted_spec_keeps_reduce_in(tmp_path):
    specc.check(model(PRODUCT), devices=2, reduce_in="float32", emit_spec=tmp_path / "spec.yaml")
    assert "reduce_in: float32" in (tmp_path / "spec.yaml").read_text()
