import json

import pytest

from specc.converters import mindspore_file
from specc.converters.lost_details import LostDetails
from specc.errors import SpeccError, SpeccWarning
from specc.schemas import mindspore_pb2 as ms
from specc.spec.text.document import parse
from tests.converters.helpers import SAMPLES, gathered, mlp, with_weights

pytestmark = pytest.mark.filterwarnings("error::specc.errors.SpeccWarning")


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        (tmp_path / "strategy").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return tmp_path / "strategy"

    return saved


def sample():
    return json.loads((SAMPLES / "mlp_strategy.json").read_text())


def operators(**strategies):
    return {"parallel_strategy_item": {k: {"stage": 0, "parallel_strategy": v} for k, v in strategies.items()}}


@pytest.mark.parametrize("form", ["json", "ckpt"])
def test_mindspores_own_files(form):
    assert gathered(mlp(), SAMPLES / f"mlp_strategy.{form}") == {
        "format": 1,
        "devices": 8,
        "tensors": {"b1": [(2, 2)], "w1": [None, (2, 2)], "w2": [(1, 4), None]},
        "nodes": {
            "up": {"strategy": [[2, 1], [1, 2]]},
            "bias": {"strategy": [[2, 2], [2]]},
            "down": {"strategy": [[2, 4], [4, 1]]},
        },
    }


@pytest.mark.parametrize("name", ["mlp", "reference"])
def test_both_forms_are_written_back_to_the_byte(name):
    binary, text = ((SAMPLES / f"{name}_strategy.{form}").read_bytes() for form in ("ckpt", "json"))
    assert mindspore_file.to_binary(mindspore_file.from_binary(binary, name, LostDetails())) == binary
    assert mindspore_file.to_json(mindspore_file.from_json(parse(text, name), LostDetails())) == text.strip()


@pytest.mark.parametrize(
    ("body", "strategy"),
    [
        ("[layer] y = Gemm<transB = 1>(x, dense_w, b)", [[2, 1], [4, 1], [4]]),
        ("t = Transpose(dense_w)  c = Cast<to = 1>(t)  [layer] y = MatMul(x, c)", [[2, 1], [1, 4]]),
    ],
)
def test_a_dense_layer_however_it_was_exported(saved, body, strategy):
    model = with_weights(f"g (float[4,6] x) => (float[4,8] y) {{ {body} }}", dense_w=(8, 6), b=(8,))
    assert gathered(model, saved(operators(MatMul_dense_w=[[2, 1], [4, 1]])))["nodes"] == {
        "layer": {"strategy": strategy}
    }


def test_a_convolution_takes_its_bias_along(saved):
    model = with_weights("g (float[2,2,5,5] x) => (float[2,4,3,3] y) { y = Conv(x, w, b) }", w=(4, 2, 3, 3), b=(4,))
    nodes = gathered(model, saved(operators(Conv2D_w=[[2, 1, 1, 1], [4, 1, 1, 1]])))["nodes"]
    assert nodes == {"Conv_0": {"strategy": [[2, 1, 1, 1], [4, 1, 1, 1], [4]]}}


def test_several_axes_on_one_dimension(saved):
    proto = ms.ParallelStrategyMap.FromString((SAMPLES / "mlp_strategy.ckpt").read_bytes())
    bias = proto.parallel_layout_item[0].parallel_layouts
    bias.tensor_map[0].dim[:] = [0, 2]
    bias.tensor_map.add()
    assert gathered(mlp(), saved(proto.SerializeToString()))["tensors"]["b1"] == [[(1, 2), (4, 2)]]


def test_stages_multiply_the_devices(saved):
    data = sample()
    data["parallel_strategy_item"]["MatMul_w2"]["stage"] = 1
    spec = gathered(mlp(), saved(data))
    assert spec["devices"] == 16
    assert {name: node["stage"] for name, node in spec["nodes"].items()} == {"bias": 0, "up": 0, "down": 1}


def test_what_is_not_read_is_reported(saved):
    data = sample() | {"parallel_out_strategy_item": {}}
    data["parallel_layout_item"]["moments.w1"] = data["parallel_layout_item"]["w1"].copy()
    data["parallel_layout_item"]["w1"]["opt_weight_shard_size"] = 2
    data["parallel_strategy_item"]["Mul_b1"] = data["parallel_strategy_item"]["Add_b1"]
    with pytest.warns(SpeccWarning) as caught:
        gathered(mlp(), saved(data))
    named = [str(warning.message).rpartition(": ")[2] for warning in caught]
    assert sorted(named) == ['"Mul_b1"', '"moments.w1"', '"parallel_out_strategy_item"', '"w1"']


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tensor_map": [3, -1]}, "device matrix .2, 2, 2. lacks"),
        ({"tensor_map": [1, 1]}, "an axis twice"),
        ({"tensor_map": [-2, 1]}, "at least -1"),
        ({"tensor_shape": [64, 16]}, "another model"),
        ({"dev_matrix": [2, 2]}, "disagree"),
        ({"dev_matrix": [4096, 2]}, "4096 ranks"),
        ({"dev_matrix": "8"}, "must be a list"),
    ],
)
def test_a_bad_layout(saved, change, cause):
    data = sample()
    data["parallel_layout_item"]["w1"] |= change
    with pytest.raises(SpeccError, match=cause):
        gathered(mlp(), saved(data))


def test_another_models_file():
    with pytest.raises(SpeccError, match='"MatMul_weight" names no parameter of the model\n  nearest: "w'):
        gathered(mlp(), SAMPLES / "reference_strategy.ckpt")


def test_a_model_or_a_cut_file_is_refused(saved):
    whole = (SAMPLES / "mlp_strategy.ckpt").read_bytes()
    for content in (whole[:2], whole[:20], whole[:-1], mlp().SerializeToString()):
        with pytest.raises(SpeccError, match=r"cut short|holds no operator"):
            gathered(mlp(), saved(content))
