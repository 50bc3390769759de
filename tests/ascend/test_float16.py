"""Keeping nodes out of float16, and emulating a chip that computes in it."""

import warnings

import numpy as np
import pytest

import specc
from specc.api.backends import open_backend, open_programs
from specc.cli import main
from specc.runtime.engine import Engine
from tests.ascend.helpers import compiled, model, normal
from tests.runtime.bundles import edit_manifest

pytestmark = pytest.mark.filterwarnings("ignore:float16 first")

P3 = "Ascend310P3"
NORM = """g (T[2,8] x) => (T[2,8] y) { [square] p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e)
    n = Div(x, r) [after] y = Tanh(n) }"""
LARGE = "g (T[8] x) => (T[8] y) { [first] a = Abs(x) [grow] b = Mul(a, k) [shrink] y = Div(b, k) }"


def typed(text, dtype, **weights):
    return model(
        text.replace("T[", f"{'float16' if dtype == np.float16 else 'float'}["),
        **{k: dtype(v) for k, v in weights.items()},
    )


def kept(package):
    return [name.partition("_")[2] for path in package.glob("segments/*.keep") for name in path.read_text().split()]


def test_emulation_shows_the_accuracy_lost(tmp_path):
    source = model("g (float[6,8] x) => (float[6,200] y) { y = MatMul(x, w) }", w=normal(8, 200))
    assert 1e-4 < specc.verify(compiled(tmp_path, source).path, source, emulate_float16=True).error < 2e-3
    with pytest.raises(specc.SpeccError, match="nothing overflows"):
        specc.verify(tmp_path / "package", source, tolerance=1e-5, emulate_float16=True)


@pytest.mark.parametrize(("dtype", "soc"), [(np.float32, P3), (np.float16, P3), (np.float16, "Ascend910B3")])
def test_a_norm_is_kept_without_being_asked(tmp_path, dtype, soc):
    source, x = typed(NORM, dtype, two=2, eps=1e-5), {"x": dtype(9000 * normal(2, 8))}
    package = compiled(tmp_path, source, soc=soc, precision="fp16" if soc == P3 else None).path
    assert ("--keep_dtype" in (package / "build.sh").read_text(), "after" in kept(package)) == (soc == P3, False)
    assert specc.verify(package, source, x, emulate_float16=True).error < 2e-3
    if soc == P3:
        edit_manifest(package, lambda manifest: manifest["segments"][0].update(keeps_types=False))
        with pytest.raises(specc.SpeccError, match='first goes wrong at node "square"'):
            specc.verify(package, source, x, emulate_float16=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_overflow_is_named_and_can_be_kept_by_name(tmp_path, dtype):
    source, x = typed(LARGE, dtype, k=np.full(8, 6e4)), {"x": np.arange(8, dtype=dtype)}
    package = compiled(tmp_path, source, soc=P3, precision="fp16").path
    assert np.allclose(specc.Session(package).run(None, x)[0], x["x"])
    with pytest.raises(specc.SpeccError, match=r'(?s)differs.*at node "grow" \(Mul\), which gives 4.2e\+05'):
        specc.verify(package, source, x)
    compiled(tmp_path, source, soc=P3, precision="fp16", keep_dtype=["gro*", "shrink"])
    assert specc.verify(package, source, x, emulate_float16=True).error < 1e-3
    with pytest.raises(specc.SpeccError, match=r'(?s)"grew" matches no node.*"grow"'):
        compiled(tmp_path, source, soc=P3, keep_dtype="grew")


def test_a_sample_chooses_the_nodes_to_keep(tmp_path):
    source, x = typed(LARGE, np.float32, k=np.full(8, 6e4)), np.arange(8, dtype=np.float32)
    np.savez(tmp_path / "x.npz", x=x)
    flags = ["--soc", P3, "--precision", "fp16", "--no-build", "--keep-dtype-from", str(tmp_path / "x.npz")]
    flags += ["-o", str(tmp_path / "package")]
    assert main(["export", str(specc.compile(source, tmp_path / "bundle", dp=2).path), *flags]) == 0
    assert kept(tmp_path / "package") == ["grow", "shrink"]
    assert specc.verify(tmp_path / "package", source, {"x": x}, emulate_float16=True).error < 1e-3


def test_late_positions_keep_their_angles(tmp_path):
    text = """g (int64[1,4] positions) => (float[1,4,8] y) { p = Cast<to=1>(positions) column = Unsqueeze(p, two)
        angles = MatMul(column, rates) y = Cos(angles) }"""
    source = model(text, two=np.array([2]), rates=np.float32([0.7 ** np.arange(8)]))
    package = compiled(tmp_path, source, soc=P3, precision="fp16").path
    late = {"positions": np.array([[1, 2049, 30001, 70001]])}
    assert specc.verify(package, source, late, emulate_float16=True).error < 2e-3


def test_scores_are_scaled_before_they_overflow_and_a_mask_is_no_fault(tmp_path):
    text = """g (float[2,64] q, float[64,2] k) => (float[2,2] y) { s = MatMul(q, k) t = Div(s, eight)
        u = Add(t, mask) y = Softmax(u) }"""
    source = model(text, eight=np.float32(8), mask=np.float32([[0, -65504], [0, 0]]))
    package, inputs = compiled(tmp_path, source).path, {"q": np.full((2, 64), 40, "f"), "k": np.full((64, 2), -40, "f")}
    with warnings.catch_warnings(action="error"):
        assert specc.verify(package, source, inputs, emulate_float16=True).error == 0


def test_the_sums_of_an_integer_product_do_not_overflow(tmp_path):
    text = """g (float[2,512] x) => (float[2,8] y) { q, a, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z)
        f = Cast<to=1>(i) s = Mul(a, b) y = Mul(f, s) }"""
    source = model(text, w=np.full((512, 8), 60, np.int8), b=np.float32(0.01))
    package = compiled(tmp_path, source, soc=P3, precision="fp16").path
    assert specc.verify(package, source, {"x": np.abs(normal(2, 512))}, emulate_float16=True).error < 3e-3


@pytest.mark.parametrize(("soc", "expected"), [(P3, [65504, -65504, 0]), ("Ascend910B3", [np.inf, -np.inf, np.nan])])
def test_older_chips_saturate_where_newer_ones_overflow(tmp_path, soc, expected):
    source = model("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    programs = open_programs(compiled(tmp_path, source, soc=soc, precision="fp16").path)
    with open_backend("local", as_chip=True) as backend:
        (y,) = Engine(programs, backend).run(None, {"x": np.float32([-1e5, 1e5, np.nan])}, 1)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [
        ("origin", 0, 1e-6),
        ("cube_fp16in_fp32out", 1e-5, 1e-3),
        ("mixed_float16", 3e-4, 2e-3),
        ("mixed_bfloat16", 2e-3, 1e-2),
    ],
)
def test_verify_holds_a_package_to_its_own_precision(tmp_path, precision, least, most):
    source = model("g (float[6,8] x) => (float[6,200] y) { a = MatMul(x, w)  y = Mul(a, a) }", w=normal(8, 200))
    proof = specc.verify(compiled(tmp_path, source, precision=precision).path, source)
    assert least <= proof.error <= most
    assert proof.tolerance == (1e-4 if precision == "origin" else 1e-2)


@pytest.mark.filterwarnings("ignore:the chip")
def test_a_precision_that_is_not_emulated_is_unproved(tmp_path):
    source = model("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    with pytest.raises(specc.UnprovedError, match=r"(?s)mixed_hif8 is not emulated.*--backend ascend"):
        specc.verify(compiled(tmp_path, source, soc="Ascend950", precision="mixed_hif8").path, source)
