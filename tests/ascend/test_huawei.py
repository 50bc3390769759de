"""Huawei's own operators, in a model or through --fuse, and AIPP."""

import numpy as np
import pytest

import specc
from specc.ascend.probe.cases import CASES
from tests.ascend.helpers import build_quickly, compiled, model, normal, ops
from tests.ascend.stand_ins.aipp import preprocessed
from tests.decoders import PROMPTS, assert_greedy, grouped, in_float16, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*no AI Core kernel")


def results(package, feeds, **options):
    with specc.Session(package, **options) as session:
        return session.run(None, feeds)


def test_a_quantised_convolution_passes_through_and_runs_on_a_cpu(tmp_path):
    text = """g (float[2,1,1,2] x) => (float[2,2,1,2] y) { q = AscendQuant<scale=10.0, offset=-3.0>(x)
        c = Conv<pads=[0,1,0,0]>(q, w, b) y = AscendDequant<relu_flag=1>(c, d) }"""
    scales = np.float32([0.5, 0.25]).view(np.uint32).astype(np.uint64)
    source = model(text, 11, w=np.int8([[[[1, 2]]], [[[-1, 0]]]]), b=np.int32([9, 1]), d=scales)
    package, x = compiled(tmp_path, source, {"dp": 2}).path, np.float32([1, 0.52, 99, 0]).reshape(2, 1, 1, 2)
    assert ops(package) == {"AscendQuant", "Conv", "AscendDequant"}
    # The codes are 7, 2 and 127, -3, each after a padding of -3.
    assert results(package, {"x": x})[0].tolist() == [[[[10, 10]], [[1, 0]]], [[[130, 65]], [[1, 0]]]]
    assert specc.verify(package, source).error == 0


def test_detections_pass_through_and_run_on_a_cpu(tmp_path):
    text = """g (float[N,3,1,4] b, float[N,3,2] s)
        => (float[N,4,4] boxes, float[N,4] scores, float[N,4] classes, int32[N] n) {
        boxes, scores, classes, n = BatchMultiClassNMS<iou_threshold=0.5, score_threshold=0.2, max_size_per_class=2,
            max_total_size=4>(b, s) }"""
    package = compiled(tmp_path, model(text), {"dp": 2}, dim={"N": 2}).path
    boxes = np.float32([[0, 0, 2, 2], [0, 0, 2, 2.2], [5, 5, 6, 6]])
    scores = np.float32([[[0.5, 0], [0.75, 0], [0.25, 1]], [[0, 0]] * 3])
    found = results(package, {"b": np.stack([boxes[:, None]] * 2), "s": scores})
    assert ops(package) == {"BatchMultiClassNMS"}
    np.testing.assert_array_equal(found[0][0], [boxes[2], boxes[1], boxes[2], [0] * 4])
    assert [it.tolist() for it in found[1:]] == [[[1, 0.75, 0.25, 0], [0] * 4], [[1, 0, 0, 0], [0] * 4], [3, 0]]
    with pytest.raises(specc.SpeccError, match="try --opset 16"):
        compiled(tmp_path, model(text), dim={"N": 2}, opset=17)


def test_one_of_them_without_its_attributes_is_refused(tmp_path):
    with pytest.raises(specc.SpeccError, match="scale, offset"):
        compiled(tmp_path, model("g (float[2] x) => (int8[2] y) { y = AscendQuant(x) }"))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.fused])
def test_each_fused_operator_gives_the_source_s_results(cann, tmp_path, name):
    case = CASES[name]
    package = compiled(tmp_path, case.model(), fuse=True, **case.options).path
    assert case.fused in ops(package)
    assert specc.verify(package, case.model(), case.inputs).error < 3e-3


@pytest.mark.parametrize(("bits", "zeros"), [(4, (64, 2)), (8, (64, 4))])
def test_a_fused_product_takes_zero_points(cann, tmp_path, bits, zeros):
    text = f"""g (float[2,3,128] x) => (float[2,3,64] y) {{
        y = com.microsoft.MatMulNBits<K=128, N=64, bits={bits}, block_size=32>(x, w, s, z) }}"""
    random = np.random.default_rng(0)
    source = model(
        text,
        s=normal(64, 4),
        **{k: random.integers(256, size=it, dtype=np.uint8) for k, it in (("w", (64, 4, 4 * bits)), ("z", zeros))},
    )
    package = compiled(tmp_path, source, fuse=True, precision="fp16").path
    assert "NPUWeightQuantBatchMatmulV2" in ops(package)
    assert specc.verify(package, source).error < 2e-3


@pytest.mark.parametrize(
    ("source", "used", "trials"),
    [(plain(window=5), {"NPURmsNorm"}, 7), (in_float16(grouped(3)), {"NPURmsNorm", "NPUPromptFlashAttention"}, 7)],
    ids=["float32", "float16"],
)
def test_only_what_atc_accepts_is_fused_and_each_form_is_tried_once(cann, tmp_path, source, used, trials):
    with pytest.warns(specc.SpeccWarning, match="take the place of NPU.*EZ3002"):
        package = compiled(tmp_path, source, {"tp": 2}, max_length=20, fuse=True).path
    assert {op for op in ops(package) if op.startswith("NPU")} == used
    assert len((cann / "atc-calls").read_text().splitlines()) == trials
    with specc.Generator(package) as generator:
        assert_greedy(source, PROMPTS, generator.generate(PROMPTS, max_new_tokens=6, ignore_eos=True).tokens, 1e-2)


def test_a_310p_has_no_fused_attention(cann, tmp_path):
    with pytest.warns(specc.SpeccWarning, match="take the place of NPUPromptFlashAttention"):
        package = compiled(tmp_path, CASES["attention"].model(), soc="Ascend310P3", max_length=96, fuse=True).path
    assert "NPUPromptFlashAttention" not in ops(package)


def test_without_atc_nothing_is_fused(tmp_path):
    with pytest.warns(specc.SpeccWarning, match="no atc here"):
        assert "NPURmsNorm" not in ops(compiled(tmp_path, CASES["norm"].model(), fuse=True).path)


IMAGES = "g (float[N,4] other, float[N,3,6,8] x) => (float[N,3,6,8] y, float[N,4] z) { z = Neg(other) y = Neg(x) }"
AIPP = {
    "rgb": "input_format: RGB888_U8 rbuv_swap_switch: true mean_chn_0: 100 min_chn_1: 0.5 var_reci_chn_2: 0.25",
    "yuv": CASES["aipp"].aipp.partition("static")[2].rstrip("} ") + " rbuv_swap_switch: true",
    "crop": """input_format: RGB888_U8 src_image_size_h: 9 src_image_size_w: 12 crop: true load_start_pos_h: 2
        load_start_pos_w: 3 crop_size_h: 5 crop_size_w: 6 padding: true top_padding_size: 1 right_padding_size: 2""",
}


def with_aipp(folder, settings, plan=None, related="related_input_rank: 1", **options):
    text = f"\ufeff# as Notepad saves it\r\naipp_op {{\r\n aipp_mode : static {related} {settings} }}"
    (folder / "aipp.cfg").write_text(text, encoding="utf-8")
    return compiled(folder, model(IMAGES), plan, aipp=folder / "aipp.cfg", dim={"N": [2, 4]}, **options).path


@pytest.mark.parametrize("name", AIPP)
def test_aipp_takes_bytes_on_an_npu_and_on_a_cpu(npus, tmp_path, name):
    package = build_quickly(with_aipp(tmp_path, AIPP[name]))
    with specc.Session(package) as session:
        _, (_, dtype, shape) = session.get_inputs()
    image = np.random.default_rng(0).integers(256, size=shape, dtype=dtype)
    for backend in ("local", "ascend"):
        y, _ = results(package, {"x": image, "other": normal(2, 4)}, backend=backend)
        np.testing.assert_array_equal(y, -preprocessed(AIPP[name], image))
    assert specc.verify(with_aipp(tmp_path, AIPP[name], {"dp": 2}), model(IMAGES)).error == 0


def test_aipp_builds_with_the_defaults_and_refuses_origin(cann, tmp_path):
    script = (with_aipp(tmp_path, AIPP["rgb"], build=True) / "build.sh").read_text()
    assert script.count("--input_format=NCHW") == script.count("--precision_mode_v2=fp16") == 2
    with pytest.raises(specc.UsageError, match="AIPP gives float16"):
        with_aipp(tmp_path, AIPP["rgb"], precision="origin")


@pytest.mark.parametrize(
    ("settings", "related", "expected"),
    [
        ("input_format: RAW10", "", "not settings of AIPP that specc knows"),
        ("", "", "input_format"),
        (AIPP["rgb"], "", '"other" is not that'),
        (AIPP["rgb"], 'related_input_name: "X"', "no input 'X'"),
        (AIPP["rgb"] + " src_image_size_w: 9", "related_input_rank: 1", r"do not give the \[2, 3, 6, 8\]"),
    ],
)
def test_wrong_settings_of_aipp_are_refused(tmp_path, settings, related, expected):
    with pytest.raises(specc.SpeccError, match=expected):
        with_aipp(tmp_path, settings, related=related)
