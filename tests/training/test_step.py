"""What a training step computes, on one rank."""

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

import specc
from specc.cli import main
from tests.autodiff.helpers import runner
from tests.sharding import model, values
from tests.training.helpers import carried, described, first_state, mlp, samples, train_whole


def linear(opset=18):
    return model("g (float[N,S,3] x) => (float[N,S,4] y) { y = MatMul(x, w) }", opset, w=(3, 4))


def parameters(step):
    return [each["input"] for each in described(step)["parameters"]]


@pytest.mark.parametrize("opset", [9, 11, 18])
def test_cross_entropy_is_the_mean_over_the_labels_that_are_not_negative(opset):
    source, x, labels = linear(opset), values((2, 3, 3)), np.array([[0, -100, 3], [2, 2, -1]])
    step = specc.training_step(source, "cross_entropy", specc.SGD(0.5))
    onnx.checker.check_model(step, full_check=True)
    w, counts = first_state(source, step)["w"], labels >= 0
    logs, hot = log_softmax(x @ w, axis=-1)[counts], np.eye(4)[labels[counts]]
    (loss, nothing), state = train_whole(source, step, [{"x": x, "labels": labels}, {"x": x, "labels": labels * 0 - 1}])
    assert (loss, nothing) == (pytest.approx(-(logs * hot).sum() / 4), 0)
    np.testing.assert_allclose(state["w"], w - 0.5 * x[counts].T @ (np.exp(logs) - hot) / 4, atol=1e-6)


def sgd(w, g, _, __):
    return w - 0.1 * g


def momentum(w, g, kept, _):
    kept["v"] = 0.8 * kept.get("v", 0) + g
    return w - 0.1 * kept["v"]


def adamw(w, g, kept, t):
    kept["m"], kept["v"] = 0.8 * kept.get("m", 0) + 0.2 * g, 0.9 * kept.get("v", 0) + 0.1 * g * g
    return w - 0.1 * (kept["m"] / (1 - 0.8**t) / (np.sqrt(kept["v"] / (1 - 0.9**t)) + 0.01) + 0.3 * w)


@pytest.mark.parametrize(
    ("optimizer", "update"),
    [(specc.SGD(0.1), sgd), (specc.Momentum(0.1, 0.8), momentum), (specc.AdamW(0.1, 0.8, 0.9, 0.01, 0.3), adamw)],
)
def test_optimisers_on_squared_error_match_their_formulas(optimizer, update):
    source, batch = linear(), {"x": values((2, 5, 3)), "labels": values((2, 5, 4), seed=1)}
    step = specc.training_step(source, "squared_error", optimizer)
    w, kept, expected = first_state(source, step)["w"], {}, []
    for t in range(1, 5):
        error = batch["x"] @ w - batch["labels"]
        expected.append(np.mean(error**2))
        w = update(w, np.einsum("nsk,nsm->km", batch["x"], 2 * error / error.size), kept, t)
    losses, state = train_whole(source, step, [batch] * 4)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    np.testing.assert_allclose(state["w"], w, atol=1e-5)


def test_labels_of_a_derived_length_are_checked_and_not_broadcast():
    source = model("g (float[N,S,3] x) => (float[R,3] y) { f = Flatten<axis = 2>(x) y = Mul(f, w) }", w=(3,))
    step = specc.training_step(source, "squared_error", specc.SGD())
    feeds = first_state(source, step) | {"x": values((2, 2, 3))}
    assert runner(step)(feeds | {"labels": feeds["x"].reshape(4, 3) * feeds["w"]})["loss"] == 0
    with pytest.raises(Exception, match="cannot be reshaped"):
        runner(step)(feeds | {"labels": values((1, 3))})


def test_only_weights_with_a_gradient_are_parameters():
    source = model(
        """g (float[N,2,3] x) => (float[N,2,3] y, float[N,2,3] other) {
            v = Identity(variance) n = BatchNormalization(x, scale, bias, mean, v)
            h = Mul(n, half) y = Add(h, frozen) other = Add(x, unused) }""",
        **dict.fromkeys(["scale", "bias", "mean", "variance"], (2,)),
        half=np.float32(0.5),
        frozen=(3,),
        unused=(3,),
    )
    step = specc.training_step(source, "output", specc.SGD(), freeze=["fro*"])
    assert parameters(step) == ["scale", "bias"]
    assert [info.name for info in step.graph.input] == ["x", "scale", "bias"]
    assert parameters(specc.training_step(source, "output", specc.SGD(), loss_of="other")) == ["unused"]


def test_what_the_dynamo_exporter_calls_constant_is_not_trained():
    names = ["fc.weight", "transposed", "table", "scale"]
    source = model("g (float[N,2] x) => (float[N,2] y) { y = Sum(x, a, b, c, d) }")
    source.graph.node[0].input[1:] = names
    source.graph.initializer.extend(onnx.numpy_helper.from_array(values((2,)), name) for name in names)
    signature = "p_a: PARAMETER target='fc.weight'\np_b: PARAMETER target='out.weight'\nb_c: BUFFER target='table'"
    source.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    for name, key, value in (
        ("transposed", "pkg.onnxscript.optimizer.folded_from", "['out.weight']"),
        ("scale", "pkg.onnxscript.optimizer.folded_from", "['val_1', 'val_2']"),
        ("table", "pkg.torch.export.graph_signature.InputSpec.kind", "BUFFER"),
    ):
        source.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    assert parameters(specc.training_step(source, "output", specc.SGD())) == ["fc.weight", "transposed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "the losses are cross_entropy, squared_error, output"),
        ({"optimizer": "adam"}, "must be a specc.SGD"),
        ({"loss_of": "z"}, 'no output "z"'),
        ({"freeze": "w3"}, 'no weight to freeze matches "w3"'),
        ({"freeze": "*"}, "depends on no parameter"),
        ({"model": model("g (float[N] labels) => (float[N] y) { y = Mul(labels, w) }", w=(1,))}, 'the loss "output"'),
        ({"model": model("g (float[N,2] x) => (int64[N,1] y) { y = ArgMax<axis = 1>(x) }")}, "needs scores"),
        ({"model": model("g (float16[N,2] x) => (float16[N,2] y) { y = Mul(x, w) }", w=np.ones(2, "f2"))}, "float32"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(specc.SpeccError, match=message):
        specc.training_step(**{"model": mlp(), "loss": "cross_entropy", "optimizer": specc.SGD(), **options})


@pytest.mark.parametrize("settings", [{"learning_rate": -1}, {"learning_rate": np.nan}, {"beta2": 1}, {"epsilon": 0}])
def test_an_optimiser_refuses_settings_that_cannot_train(settings):
    with pytest.raises(specc.UsageError, match=next(iter(settings))):
        specc.AdamW(**settings)


def test_a_step_converts_compiles_verifies_runs_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "mlp.onnx")
    assert (
        main(["convert", "mlp.onnx", "--train", "--dp", "2", "--tp", "2", "--shard-optimizer", "-o", "step.onnx"]) == 0
    )
    assert main(["compile", "step.onnx", "-o", "bundle", "--verify"]) == 0
    step = onnx.load("step.onnx")
    feeds = samples() | first_state(mlp(), step)
    np.savez("in.npz", **feeds)
    assert main(["run", "bundle", "--inputs", "in.npz", "-o", "out.npz"]) == 0
    results, expected = np.load("out.npz"), runner(step)(feeds)
    for name in ("loss", *carried(step).values()):
        np.testing.assert_allclose(results[name], expected[name], atol=1e-5)
    assert main(["export", "bundle", "--soc", "Ascend910B1", "--dim", "N=8", "--no-build", "-o", "package"]) == 0
    assert main(["verify", "package", "--model", "step.onnx"]) == 0
    assert "warning" not in capsys.readouterr().err

    assert main(["convert", "step.onnx", "--train", "-o", "again.onnx"]) == 1
    assert main(["convert", "mlp.onnx", "--train", "-o", "mlp.onnx"]) == 2
    assert main(["convert", "mlp.onnx", "--dp", "2", "--loss", "output", "-o", "again.onnx"]) == 2
    assert main(["convert", "mlp.onnx", "--train", "--momentum", "0.5", "-o", "again.onnx"]) == 2
    assert onnx.load("mlp.onnx") == mlp()


def test_the_cost_model_counts_the_backward_pass():
    source = model("g (float[2048,512] x) => (float[2048,512] y) { h = MatMul(x, w) y = MatMul(h, w) }", w=(512, 512))
    step = specc.training_step(source, "output", specc.SGD(), dp=2)
    ratio = specc.check(step).predicted.latency_seconds / specc.check(source, dp=2).predicted.latency_seconds
    assert ratio > 2  # five products for two
