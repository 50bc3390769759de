"""What ATC cannot take runs on the host."""

import json
import warnings

import numpy as np
import pytest

import specc
from tests.ascend.helpers import assert_legal_and_equal, assert_released, build_quickly, compiled, model, normal, ops

pytestmark = pytest.mark.filterwarnings("ignore:.*no AI Core kernel")

MANY = """g (float[1,2,4,4] x, float[1,6,4] boxes, float[1,1,6] scores, int64[1] n)
    => (int64[?,?] z, int64[?,?,?,?] i, int64[?,?] kept, float[?,?,?,?] r, float[?,?,?,?] c, float[?] k) {
    t = Tanh(x) [find] found = NonZero(t) [after] z = Neg(found) [pool] p, i = MaxPool<kernel_shape=[2,2]>(t)
    s = Sigmoid(scores) [nms] kept = NonMaxSuppression(boxes, s, n)
    [shrink] r = Resize<mode="linear", antialias=1>(x, "", half)
    [product] running = CumProd(t, one) c = Abs(running) [count] k = ConstantOfShape(n) }"""
RECURRENT = "g (float[3,3,4] x) => (float[?,?,?,?] y) {{ [it] y = {}(x, w, r, b) }}"


def moved(folder, source, inputs=None, **options):
    """The notes, and for each step whether the host runs it."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        package = compiled(folder, source, **options).path
    assert specc.verify(package, source, inputs).error < 1e-5
    manifest = json.loads((package / "manifest.json").read_text())
    on_host = {segment["name"] for segment in manifest["segments"] if segment.get("is_on_host")}
    steps = manifest["variants"][0]["schedules"][0]["steps"]
    return [str(it.message) for it in notes if "host" in str(it.message)], [
        it.get("segment") in on_host for it in steps
    ]


def test_all_that_moves_is_one_piece_and_is_told_by_its_cause(npus, tmp_path):
    source = model(MANY, 26, half=np.float32([1, 1, 0.5, 0.5]), one=np.array(1))
    inputs = {"x": normal(1, 2, 4, 4), "boxes": normal(1, 6, 4), "scores": normal(1, 1, 6), "n": np.array([3])}
    notes, on_host = moved(tmp_path, source, inputs)
    expected = {"find": "run time", "pool": "Indices", "nms": "run time", "shrink": "antialias", "product": "no parser"}
    for (name, cause), note in zip(expected.items(), notes, strict=False):
        assert f'"{name}"' in note and cause in note
    assert (on_host, "runs 1 more" in notes[-1]) == ([False, True, False], True)
    assert specc.verify(build_quickly(tmp_path / "package"), source, inputs, backend="ascend").error < 1e-5
    assert_released(npus, 1)


@pytest.mark.parametrize(("work", "pieces"), [("Relu(m)", [True]), ("MatMul(m, w)", [True, False, True])])
def test_only_heavy_work_between_host_nodes_goes_back_to_the_npu(tmp_path, work, pieces):
    text = f"""g (float[8,4] x, bool[8] c) => (float[?,4] y) {{
        some = Compress<axis=0>(x, c) m = ReduceMean<axes=[0]>(some) t = {work} y = Add(some, t) }}"""
    assert moved(tmp_path, model(text, w=normal(4, 4)), {"x": normal(8, 4), "c": np.arange(8) % 3 == 0})[1] == pieces


def test_a_length_passes_between_pieces_of_the_host(tmp_path):
    text = """g (float[8,4] x, bool[8] c) => (float[?,4] y) { some = Compress<axis=0>(x, c) shape = Shape(some)
        m = ReduceMean<axes=[0]>(some) t = MatMul(m, w) y = Expand(t, shape) }"""
    assert moved(tmp_path, model(text, 11, w=normal(4, 4)), {"x": normal(8, 4), "c": np.arange(8) < 5})[1] == [
        True,
        False,
        True,
    ]


def test_strings_stay_on_the_host(npus, tmp_path):
    text = """g (string[3] words) => (string[3] longer, float[3] y) {
        longer = StringConcat(words, ending) same = Equal(words, wanted) f = Cast<to=1>(same) y = Exp(f) }"""
    source = model(text, 20, ending=np.array(["é"], object), wanted=np.array(["b"], object))
    inputs = {"words": np.array(["a", "b", "c"], object)}
    assert moved(tmp_path, source, inputs)[1] == [True, False]
    assert specc.verify(build_quickly(tmp_path / "package"), source, inputs, backend="ascend").error < 1e-6


def test_a_spectrum_is_made_on_the_host(tmp_path):
    text = "g (float[1,64,1] x) => (float[1,7,9,3] y) { s = STFT(x, step, window) y = MatMul(s, w) }"
    assert moved(tmp_path, model(text, step=np.array(8), window=normal(16), w=normal(2, 3)))[1] == [True, False]


def test_a_branch_that_atc_cannot_take_moves_its_if(tmp_path):
    text = """g (float[2,4] x, bool c) => (float[2,4] y) { e = Exp(x)
        [choice] y = If<then_branch = a () => (float[2,4] t) { s = Softmax<axis=0>(e) [inner] t = CumProd(s, one) },
            else_branch = b () => (float[2,4] t) { t = Gelu(e) }>(c) }"""
    (note,), on_host = moved(tmp_path, model(text, 26, one=np.array(1)))
    assert ('"choice"' in note, '"inner"' in note, on_host) == (True, True, [False, True])


@pytest.mark.parametrize(
    ("call", "gates", "cause"),
    [
        ("LSTM<hidden_size=4, clip=0.5>", 4, "clip"),
        ("LSTM<hidden_size=4, input_forget=1>", 4, "input_forget"),
        ('LSTM<hidden_size=4, activations=["Sigmoid", "Relu", "Tanh"]>', 4, "activations"),
        ("GRU<hidden_size=4>", 3, "linear_before_reset=0"),
    ],
)
def test_attributes_that_atc_would_drop_move_a_recurrence(tmp_path, call, gates, cause):
    weights = {"w": normal(1, 4 * gates, 4), "r": normal(1, 4 * gates, 4, seed=1), "b": normal(1, 8 * gates)}
    (note,), _ = moved(tmp_path, model(RECURRENT.format(call), **weights))
    assert f"has {cause}, which ATC would drop" in note


def test_a_plain_lstm_goes_to_atc(tmp_path):
    weights = {"w": normal(1, 16, 4), "r": normal(1, 16, 4, seed=1), "b": normal(1, 32)}
    assert "LSTM" in ops(assert_legal_and_equal(tmp_path, model(RECURRENT.format("LSTM<hidden_size=4>"), **weights)))


def test_an_operator_of_another_opset_suggests_it(tmp_path):
    source = model("g (int32[4] x) => (int32[4] y) { y = BitwiseNot(x) }", 18)
    assert "try --opset 18" in moved(tmp_path, source)[0][0]
    assert moved(tmp_path, source, opset=18) == ([], [False])


def test_random_numbers_are_drawn_in_every_call_and_session(npus, tmp_path):
    source = model("g () => (float[8] y) { y = RandomNormal<shape=[8]>() }")
    with pytest.warns(specc.SpeccWarning, match="on the host, since it draws random numbers"):
        package = compiled(tmp_path, source).path
    draws = []
    for _ in range(2):
        with specc.Session(package, backend="ascend") as session:
            draws += [session.run(None, {})[0].tobytes() for _ in range(2)]
    assert len(set(draws)) == 4
