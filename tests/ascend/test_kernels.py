"""Each package builds under its precision: a node with no kernel runs on the host, or the precision is refused."""

import warnings

import numpy as np
import onnx
import pytest

import specc
from specc.errors import SpeccWarning
from tests.ascend.helpers import assert_legal_and_equal, compiled, model, normal, ops, segments
from tests.ascend.rules_of_atc import kernel_violations

POOL = "g (float[1,2,4,4] x) => (float[1,2,3,3] y) { t = Neg(x) [pool] y = MaxPool<kernel_shape=[2,2]>(t) }"
GRU = "g (float[5,2,4] x) => (float[5,1,2,4] y) { t = Neg(x) y = GRU<hidden_size=4, linear_before_reset=1>(t, w, w) }"


def on_host(package):
    return {node.op_type for path in package.glob("host/*.onnx") for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("soc", ["Ascend310", "Ascend310B4", "Ascend310P3", "Ascend910A"])
def test_a_precision_that_leaves_no_kernel_is_refused(tmp_path, soc):
    with pytest.raises(specc.SpeccError, match=r'(?s)"pool" \(MaxPool\) has no kernel for float32.*--precision fp16'):
        compiled(tmp_path, model(POOL), soc=soc, precision="origin")
    (segment,) = segments(compiled(tmp_path, model(POOL), soc=soc).path)
    assert [len(list(kernel_violations(segment, soc, it))) for it in ("origin", "fp16")] == [1, 0]


def test_a_convolution_that_a_rewrite_writes_needs_its_kernel_too(tmp_path):
    text = "g (uint8[1,1,4,4] x) => (float[1,1,3,3] y) { i = ConvInteger(x, w)  y = Cast<to=1>(i) }"
    with pytest.raises(specc.SpeccError, match="needs Conv, which has no kernel for float32"):
        compiled(tmp_path, model(text, w=np.ones((1, 1, 2, 2), np.uint8)), soc="Ascend310P3", precision="origin")


def test_what_is_kept_and_has_no_float32_kernel_runs_on_the_host(cann, tmp_path):
    with pytest.warns(SpeccWarning, match="runs on the host, since it is kept in float32"):
        exported = compiled(tmp_path, model(POOL), soc="Ascend310P3", keep_dtype="pool", build=True)
    assert (on_host(exported.path), exported.built) == ({"MaxPool"}, 1)


def test_the_default_precision_builds_where_a_kernel_has_only_float16(cann, tmp_path):
    source = model(GRU, w=normal(1, 12, 4))
    with pytest.warns(SpeccWarning, match="runs on the host, since it has no kernel for float32.*--precision fp16"):
        exported = compiled(tmp_path, source, build=True)
    assert (on_host(exported.path), exported.built) == ({"GRU"}, 1)
    assert specc.verify(exported.path, source).error < 1e-6
    assert "GRU" in ops(compiled(tmp_path, source, precision="fp16", build=True).path)


@pytest.mark.parametrize(
    ("soc", "text"),
    [
        ("Ascend910B3", POOL.replace("MaxPool", "AveragePool")),
        ("Ascend310P3", "g (float[4] x) => (bool[4] y) { y = IsNaN(x) }"),
    ],
)
def test_a_kernel_on_the_ai_cpu_is_a_warning(tmp_path, soc, text):
    with pytest.warns(SpeccWarning, match="no AI Core kernel for float32.*slower AI CPU"):
        assert not on_host(compiled(tmp_path, model(text), soc=soc).path)


def test_bytes_are_pooled_as_floats(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(1, 2, 4, 4), dtype=np.uint8)
    source = model("g (uint8[1,2,4,4] x) => (uint8[1,2,5,5] y) { y = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(x) }")
    (segment,) = segments(assert_legal_and_equal(tmp_path, source, {"x": x}))
    assert not list(kernel_violations(segment, "Ascend910B3", "origin"))


@pytest.mark.parametrize(
    ("options", "is_off"),
    [({}, True), ({"soc": "Ascend310P3"}, False), ({"atc_flags": "--allow_hf32=true"}, False)],
)
def test_origin_does_not_round_convolutions_to_hf32(tmp_path, options, is_off):
    assert (
        "--allow_hf32=false" in (compiled(tmp_path, model(POOL), **options).path / "build.sh").read_text()
    ) == is_off


@pytest.mark.parametrize(
    ("op", "kind", "opset"),
    [("PRelu(x, x)", "int32", 13), ("Add(x, x)", "int8", 13), ("Relu(x)", "int32", 13), ("Max(x, x)", "int32", 11)],
)
def test_what_a_lower_opset_cannot_run_stays_on_the_host(tmp_path, op, kind, opset):
    source = model(f"g ({kind}[4] x) => ({kind}[4] y) {{ y = {op} }}")
    with pytest.warns(SpeccWarning, match=f"runs on the host.*opset {opset}.*a higher --opset"):
        package = compiled(tmp_path, source, opset=opset).path
    assert specc.verify(package, source, {"x": np.array([-3, 0, 2, 7], kind)}).error == 0
    with warnings.catch_warnings(action="ignore"):
        assert not on_host(compiled(tmp_path, source).path)


@pytest.mark.parametrize("op", ["Identity(x)", "Flatten(x)", "Transpose(x)"])
def test_a_type_that_a_lower_opset_lacks_stays_on_the_host(tmp_path, op):
    source = model(f"g (float[2,2] f) => (float[2,2] z) {{ x = Cast<to=16>(f) y = {op} z = Cast<to=1>(y) }}")
    with pytest.warns(SpeccWarning, match="runs on the host.*bfloat16.*opset 11"):
        package = compiled(tmp_path, source, opset=11).path
    assert specc.verify(package, source).error == 0


IMAGE = "g (float[1,2,14,6] x) => (float[?,?,?,?] y) {{ {} }}"


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", "dilations"),
        ('y, i = MaxPool<auto_pad="SAME_LOWER", ceil_mode=1, kernel_shape=[1,1], strides=[3,3]>(x)', "negative"),
        ('y = Resize<mode="cubic", cubic_coeff_a=-0.5>(x, "", scales)', "cubic_coeff_a"),
        ('y = Resize<mode="cubic", exclude_outside=1>(x, "", scales)', "exclude_outside"),
        ('y = RoiAlign<mode="max", output_height=2, output_width=2>(x, rois, rows)', "mode=max"),
    ],
)
def test_what_atc_would_misread_runs_on_the_host(tmp_path, node, cause):
    constants = {"scales": np.float32([1, 1, 2, 2]), "rois": np.float32([[0, 0, 4, 9]]), "rows": np.array([0])}
    source = model(IMAGE.format(node), **{name: it for name, it in constants.items() if name in node})
    with pytest.warns(SpeccWarning, match=f"runs on the host.*{cause}"):
        package = compiled(tmp_path, source).path
    assert specc.verify(package, source).error == 0
