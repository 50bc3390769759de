"""Every length that specc works out is the one that onnxruntime's kernel gives, bound or symbolic."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import specc
from specc.ir.write import write_model
from specc.layout.size import evaluate, shape_text, symbols
from specc.passes.load import load_graph
from tests.random_graphs import source_outputs
from tests.sharding import model, split, values
from tests.sweeps import some

LENGTHS = (1, 2, 3, 4, 5, 7, 10, 15)
PADDINGS = [{"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
PADDINGS += [{"pads": pads} for pads in ([0, 0], [1, 1], [0, 2], [2, 0])]


def one_node(op, opset, shape, operands, attributes):
    names = ["" if operand is None else f"w{index}" for index, operand in enumerate(operands)]
    stored = [numpy_helper.from_array(np.asarray(w), name) for name, w in zip(names, operands, strict=True) if name]
    node = helper.make_node(op, ["x", *names], ["y"], **attributes)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    graph = helper.make_graph([node], "g", [x], [onnx.ValueInfoProto(name="y")], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def sweep(op, opset, operands=(), shape=(1, 1, "n"), lengths=LENGTHS, is_formula=True, **attributes):
    """The number of lengths that onnxruntime takes."""
    symbolic, count = one_node(op, opset, shape, operands, attributes), 0
    for length in lengths:
        x = values([length if n == "n" else n for n in shape])
        if (results := source_outputs(symbolic, {"x": x})) is None:
            continue
        case, (expected,), count = f"{op} {attributes} {operands} at {length}", results, count + 1
        formulas = load_graph(symbolic).outputs[0].dims
        for formula, wanted in zip(formulas, expected.shape, strict=True):
            if is_formula or all(atom.kind == "input" for atom in symbols(formula)):
                assert evaluate(formula, {"n": length}) == wanted, f"{formula} for {case}"
        bound = load_graph(one_node(op, opset, x.shape, operands, attributes))
        assert bound.outputs[0].dims == expected.shape, case

        written = write_model(bound)
        written.graph.output[0].ClearField("type")
        (again,) = source_outputs(written, {"x": x})
        np.testing.assert_allclose(again, expected, rtol=1e-5, atol=1e-6, err_msg=case)
        inferred = onnx.shape_inference.infer_shapes(written).graph.output[0].type.tensor_type.shape.dim
        for dim, wanted in zip(inferred, expected.shape, strict=False):
            assert not dim.HasField("dim_value") or dim.dim_value == wanted, f"ONNX infers {dim.dim_value} for {case}"
    return count


@pytest.mark.parametrize(
    ("op", "opset", "more"),
    [
        ("MaxPool", 12, {}),
        ("MaxPool", 22, {}),
        ("AveragePool", 11, {"count_include_pad": 1}),
        ("AveragePool", 19, {"count_include_pad": 1}),
        ("AveragePool", 19, {}),
        ("LpPool", 18, {}),
    ],
)
def test_pools(op, opset, more):
    ran, cases = 0, some(itertools.product((1, 2, 3), (1, 2, 5), (1, 2), (0, 1), PADDINGS), 40)
    for kernel, stride, dilation, ceil_mode, padding in cases:
        dilated = {"dilations": [dilation]} if dilation > 1 else {}
        ran += sweep(
            op, opset, kernel_shape=[kernel], strides=[stride], ceil_mode=ceil_mode, **padding | dilated | more
        )
    assert ran > 1.5 * len(cases)


def test_a_pool_that_overhangs_on_one_side_and_drops_a_window_on_the_other():
    for op, kernel, stride, pad in itertools.product(("MaxPool", "AveragePool"), (1, 2), (2, 3), (0, 1)):
        attributes = {"kernel_shape": [3, kernel], "strides": [2, stride], "pads": [0, 0, 0, pad], "ceil_mode": 1}
        assert sweep(op, 19, shape=(1, 1, 4, "n"), **attributes) or pad >= kernel


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(op):
    ran, cases = 0, some(itertools.product((1, 2, 3), (1, 2, 3, 7), (1, 2), PADDINGS), 30)
    for kernel, stride, dilation, padding in cases:
        for extra in ({}, {"output_padding": [1]}, {"output_shape": [8]}) if op == "ConvTranspose" else ({},):
            ran += sweep(op, 17, [values((1, 1, kernel))], strides=[stride], dilations=[dilation], **padding | extra)
    assert ran > 3.5 * len(cases)


@pytest.mark.parametrize("opset", [10, 11, 18])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_by_scales(opset, mode):
    for scale in (0.1, 0.25, 1 / 3, 0.5, 0.7, 0.9, 1, 1.1, 1.5, 2, 3, 300):
        operands = [*[np.float32([])] * (opset > 10), np.float32([1, 1, 1.3, scale])]
        if opset == 10 and scale in (0.7, 0.9):  # it has no sizes to be written with
            formula = load_graph(one_node("Resize", opset, (1, 1, 4, 10), operands, {})).outputs[0].dims[3]
            assert formula == round(10 * scale)
        else:
            assert sweep("Resize", opset, operands, (1, 1, 4, "n"), (*LENGTHS, 20, 30), mode=mode)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resizing_to_sizes(policy):
    for sizes in itertools.product((1, 3, 6, 7), (2, 5, 9)):
        options = {"axes": [2, 3], "keep_aspect_ratio_policy": policy, "is_formula": policy == "stretch"}
        assert sweep("Resize", 18, [None, None, sizes], (1, 1, 4, "n"), **options)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("step", [-3, -1, 1, 2])
def test_slices(step, dtype):
    ends = [np.iinfo(dtype).min, -9, -2, -1, 0, 1, 3, 9, 10**9, 2**31 - 1, np.iinfo(dtype).max]
    for start, stop in some(itertools.product(ends, ends), 30):
        assert sweep("Slice", 13, np.array([[start], [stop], [1], [step]], dtype), (2, "n"), (1, 2, 4, 10))


def test_slices_of_shapes_are_folded_as_onnxruntime_runs_them():
    for start, stop, step in itertools.product((-9, -1, 0, 2, 9), (-9, -1, 0, 9, 2**63 - 1), (-2, -1, 1)):
        text = "g (float[2,3,5,7] x) => (int64[n] y) { s = Shape(x)  y = Slice(s, a, b, zero, c) }"
        source = model(text, a=[start], b=[stop], c=[step], zero=[0])
        (expected,) = source_outputs(source, {"x": values((2, 3, 5, 7))})
        assert load_graph(source).outputs[0].known.tolist() == expected.tolist()


def test_other_operators_with_windows():
    for pads in itertools.product((-2, 0, 3), repeat=2):
        assert sweep("Pad", 13, [[0, 0, pads[0], 0, 0, pads[1]]], lengths=(5, 9))
    for step, frame, onesided in itertools.product((1, 2, 3), (2, 4, 5), (0, 1)):
        assert sweep("STFT", 17, [np.int64(step), None, np.int64(frame)], (1, "n", 1), (5, 8, 13), onesided=onesided)
        assert sweep("STFT", 17, [np.int64(step), values((frame,))], (1, "n", 1), (5, 8, 13), onesided=onesided)
    assert sweep("SpaceToDepth", 13, shape=(1, 1, 2, "n"), blocksize=2)
    assert sweep("DepthToSpace", 13, shape=(1, 4, 2, "n"), blocksize=2)
    assert sweep("Upsample", 9, [np.float32([1, 1, 1.5])])
    for size, onesided in itertools.product((3, 4, 8), (0, 1)):
        assert sweep("DFT", 17, [np.int64(size)], (1, "n", 1), (4, 5), is_formula=False, onesided=onesided)
    for size in (1, 4, 9):
        assert sweep("CenterCropPad", 18, [[size]], lengths=(4, 5), is_formula=False, axes=[2])


def test_a_chain_of_convolutions_keeps_a_short_formula():
    body = " ".join(
        f"x{i + 1} = Conv<strides=[2], pads=[{pad},{pad}]>(x{i}, w)" for i, pad in enumerate([1, 1, 0, 0, 0])
    )
    graph = load_graph(model(f"g (float[b,1,n] x0) => (float[b,1,m] x5) {{ {body} }}", w=(1, 1, 3)))
    assert shape_text(graph.outputs[0].sizes) == "[b,1,div(max(0,n-25),32)]"


BRANCHES = """g (float[4] x, bool c) => (int64[?] y, float[?] z) {{
    r = If(c) <then_branch = a () => (float[4] p) {{ p = Neg(x) }}, else_branch = b () => (float[4] q) {{ q = {} }}>
    y = Shape(r)  z = Reshape(r, flat) }}"""


@pytest.mark.parametrize(
    ("other", "shape"), [("Concat<axis=0>(x, x)", [8]), ("Unsqueeze(x, flat)", [4, 1]), ("Abs(x)", [4])]
)
def test_a_branch_is_not_held_to_the_shape_that_it_declares(tmp_path, other, shape):
    source = model(BRANCHES.format(other), flat=[-1])
    source.graph.value_info.append(helper.make_tensor_value_info("r", TensorProto.FLOAT, [4]))
    session = specc.Session(specc.compile(source, tmp_path / "b", spec={"mesh": {"d": 2}, "tensors": {"x": ["d"]}}))
    for condition, wanted in ((True, [4]), (False, shape)):
        assert session.run(["y"], {"x": values((4,)), "c": np.array(condition)})[0].tolist() == wanted
    assert (load_graph(source).values["r"].sizes == (4,)) == (shape == [4])


@pytest.mark.parametrize(("body", "grows"), [("Concat<axis=0>(v, v)", True), ("Neg(v)", False)])
def test_a_loop_keeps_only_the_lengths_that_its_body_keeps(body, grows):
    source = model(
        f"""g (float[4] x) => (int64[1] y, int64[2] z) {{
        last, all = Loop(n, , x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w, float[3] s) {{
            d = Identity(c)  w = {body}  s = Abs(x) }}>
        y = Shape(last)  z = Shape(all) }}""",
        n=2,
    )
    graph = load_graph(source)
    assert (graph.values["last"].sizes != (4,), graph.values["all"].dims[1]) == (grows, 4)
    split(source, 2, x=["d"])


def test_a_scan_has_the_shapes_of_its_body():
    source = model(
        """g (float[b,5,3] x, float[b,3] s) => (float[?,?] last, float[?,?,?] all) {
        last, all = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            body = f (float[?,?] v, float[?,?] r) => (float[?,?] w, float[?,?] o) {
                w = Add(v, r)  o = Concat<axis=1>(w, r) }> }"""
    )
    assert [shape_text(value.sizes) for value in load_graph(source).outputs] == ["[b,3]", "[b,6,5]"]
