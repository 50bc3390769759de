"""Which weights are trained as one, for graphs in the forms that PyTorch's two exporters write."""

import shlex

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from tests.sharding import model, values
from tests.training.helpers import described

pytestmark = pytest.mark.filterwarnings("ignore:the exporter merged")

W = values((4, 4))


def exported(body, **weights):
    source = model(f"g (float[N,4] x, int64[N] ids) => (float[N,4] y) {{ {body} }}", **weights)
    source.producer_name = "pytorch"
    return source


def two_layers(first, second, array=W, modules=("q", "p")):
    body = f'"{second}" = Identity("{first}") a = MatMul(x, "{first}") y = MatMul(a, "{second}")'
    source = exported(body, **{first: array})
    for node, module in zip(source.graph.node[1:], modules, strict=True):
        node.name = f"/{module}/MatMul"
    return source


def table_and_head(head="onnx::MatMul_2"):
    return exported(f'a = Gather("e.weight", ids) y = MatMul(a, "{head}")', **{"e.weight": W, head: W.T.copy()})


def parameters(source, **options):
    step = specc.training_step(source, "squared_error", specc.SGD(), **options)
    return {each["input"] for each in described(step)["parameters"]}


def test_a_copy_with_a_name_of_its_own_or_one_value_is_a_weight_of_its_own():
    assert parameters(two_layers("q.weight", "p.weight")) == {"q.weight", "p.weight"}
    assert len(parameters(two_layers("onnx::MatMul_1", "onnx::MatMul_2", W * 0))) == 2


def test_a_module_that_is_called_twice_has_one_weight():
    assert parameters(two_layers("onnx::MatMul_1", "onnx::MatMul_2", modules=("q", "q_1"))) == {"onnx::MatMul_1"}


@pytest.mark.parametrize("source", [two_layers("onnx::MatMul_1", "onnx::MatMul_2"), table_and_head()])
def test_a_tie_in_doubt_is_refused_with_flags_that_settle_it(tmp_path, monkeypatch, capsys, source):
    monkeypatch.chdir(tmp_path)
    onnx.save(source, "model.onnx")
    command = ["convert", "model.onnx", "--train", "-o", "step.onnx"]
    assert main(command) == 1
    hints = [line.partition(", give ")[2] for line in capsys.readouterr().err.splitlines() if ", give " in line]
    for count, hint in zip((1, 2), hints, strict=True):
        assert main([*command, *shlex.split(hint)]) == 0
        assert len(described(onnx.load("step.onnx"))["parameters"]) == count


def test_a_tie_that_the_user_made_outlasts_saving(tmp_path):
    source = two_layers("q.weight", "p.weight")
    with specc.Trainer(source, "squared_error", specc.SGD(), tie={"p.weight": "q.weight"}) as trainer:
        trainer.save_model(tmp_path / "trained.onnx")
    assert parameters(tmp_path / "trained.onnx") == {"q.weight"}


def test_weights_that_the_user_parted_are_not_in_doubt_after_saving(tmp_path):
    source = two_layers("onnx::MatMul_1", "onnx::MatMul_2")
    with specc.Trainer(source, "squared_error", specc.SGD(), untie=["onnx::*"]) as trainer:
        trainer.save_model(tmp_path / "trained.onnx")
    assert len(parameters(tmp_path / "trained.onnx")) == 2


def recorded(source, names, folded):
    signature = "\n".join(f"p_{index}: PARAMETER target='{name}'" for index, name in enumerate(names))
    source.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    for name, origin in folded.items():
        notes = source.graph.value_info.add(name=name).metadata_props
        notes.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(origin.split()))
    return source


def test_the_dynamo_exporter_s_records_decide():
    assert parameters(recorded(table_and_head("val_0"), ["e.weight"], {"val_0": "e.weight"})) == {"e.weight"}
    apart = recorded(table_and_head("val_0"), ["e.weight", "h.weight"], {"val_0": "h.weight"})
    assert parameters(apart) == {"e.weight", "val_0"}


def test_a_folded_lookup_is_refused_only_if_it_repeats_a_row():
    def looked_up(rows):
        return recorded(exported("y = Add(x, found)", found=W[rows]), ["table"], {"found": "table indices"})

    assert parameters(looked_up([0, 1])) == {"found"}
    with pytest.raises(specc.SpeccError, match="--untie found"):
        parameters(looked_up([0, 0]))


def test_a_recorded_scalar_is_trained_and_a_folded_function_of_a_parameter_is_refused():
    def scaled():
        return exported("a = MatMul(x, w) e = Exp(k) y = Mul(a, e)", w=W, k=np.float32(2))

    assert parameters(recorded(scaled(), ["w", "k"], {})) == {"w", "k"}
    with pytest.raises(specc.SpeccError, match='folded a function of "w" into "k"'):
        parameters(recorded(scaled(), ["w"], {"k": "w"}))
    with pytest.raises(specc.SpeccError, match=r"(?s)'k' is a parameter or a buffer.*'\*' --train-only k.*--freeze k"):
        parameters(scaled())
    assert parameters(scaled(), freeze=["k"]) == {"w"}
    assert parameters(scaled(), train_only=["*", "k"]) == {"w", "k"}
