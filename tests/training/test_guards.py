"""Gradients that are not finite, bad data and paths, other models' checkpoints, and outputs that are probabilities."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file
from scipy.special import log_expit, log_softmax

import specc
from specc.cli import main
from tests.sharding import model, values
from tests.training.helpers import mlp, samples
from tests.training.test_options import assert_alike, trained

GOOD = {"x": values((4, 4)), "labels": values((4, 1))}
BAD = GOOD | {"x": GOOD["x"] * np.float32([[1], [1], [1], [0]])}  # the loss is finite, and the root's slope is not


def lengths():
    return model(
        """g (float[N,4] x) => (float[N,1] y) <int64[1] last = {1}> {
            a = MatMul(x, u) n, m2, v2 = BatchNormalization<training_mode = 1>(a, scale, bias, mean, variance)
            b = Mul(n, x) c = MatMul(b, w) s = ReduceSumSquare(c, last) y = Sqrt(s) }""",
        **dict.fromkeys(["scale", "bias", "mean", "variance"], np.ones(4, "f4")),
        **dict.fromkeys("uw", (4, 4)),
    )


@pytest.mark.parametrize("options", [{}, {"pp": 2, "dp": 2, "tp": 2, "shard_optimizer": True}], ids=str)
def test_a_gradient_that_is_not_finite_changes_nothing(tmp_path, options):
    with specc.Trainer(lengths(), "squared_error", specc.AdamW(), threads=1, **options) as trainer:
        trainer.fit(GOOD, 1, checkpoint=tmp_path / "run")
        before = (tmp_path / "run").read_bytes()
        with pytest.raises(specc.SpeccError, match="the gradient is not finite at step 2"):
            trainer.fit(BAD, 3, checkpoint=tmp_path / "run", save_every=1)
        trainer.save(tmp_path / "after")
    assert (tmp_path / "run").read_bytes() == (tmp_path / "after").read_bytes() == before


def test_a_loss_scale_does_not_hide_a_gradient_that_is_never_finite(tmp_path):
    with specc.Trainer(lengths(), "squared_error", specc.SGD(), mixed_precision="float16") as trainer:
        for steps, message in ((2, "every step overflowed"), (99, "not finite at step 31")):
            with pytest.warns(specc.SpeccWarning, match="overflowed"), pytest.raises(specc.SpeccError, match=message):
                trainer.fit(BAD, steps, checkpoint=tmp_path / "run", save_every=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", ["-o file/out.onnx --checkpoint run", "-o out.onnx --checkpoint file/run"])
def test_a_path_that_cannot_be_written_is_refused_before_any_step(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(specc.Trainer, "step", lambda *_: pytest.fail("a step was taken"))
    onnx.save(mlp(), "mlp.onnx")
    np.savez("data.npz", **samples())
    (tmp_path / "file").touch()
    assert main(f"train mlp.onnx --data data.npz --steps 2 {flags}".split()) == 3
    assert "cannot write" in capsys.readouterr().err


def test_labels_of_any_integer_type_train_and_bad_data_is_named():
    data = samples()
    narrow = [data | {"labels": data["labels"].astype(dtype)} for dtype in ("int32", "uint8")]
    assert_alike(trained(mlp(), narrow), trained(mlp(), [data] * 2), 0)
    with specc.Trainer(mlp(), "cross_entropy", specc.AdamW()) as trainer:
        for bad, message in (
            (data | {"labels": np.int32([0, 1, 2, 3, 4, 5, 6, 7])}, r"the label 6 at labels\[6\] is out of range"),
            (data | {"labels": np.full(8, -100)}, "nothing to learn from"),
            (samples(0), "the data has no rows"),
        ):
            with pytest.raises(specc.SpeccError, match=message):
                trainer.fit(bad, 1, batch_size=1)
        with pytest.raises(specc.SpeccError, match="the batch is empty"):
            trainer.step(samples(0))
        assert trainer.steps == 0


def test_a_negative_label_of_a_model_s_own_loss_does_not_count_from_the_end():
    body = "s = MatMul(x, w) loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(s, t)"
    source = model(f"g (float[N,4] x, int64[N] t) => (float loss) {{ {body} }}", w=(4, 3))
    with pytest.raises(specc.SpeccError, match=r"the label -1 at t\[2\]"):
        trained(source, [{"x": GOOD["x"], "t": np.array([0, -100, -1, 2])}], loss="output")


def classifier(ending, classes=3, scale=1):
    text = f"g (float[N,4] x) => (float[N,{classes}] y) {{ s = MatMul(x, w) {ending} }}"
    return model(text, w=values((4, classes)) * scale)


@pytest.mark.parametrize(
    "ending", ["y = Softmax(s)", "y = LogSoftmax(s)", "t = Transpose(s) p = Softmax<axis = 0>(t) y = Transpose(p)"]
)
def test_probabilities_train_as_their_scores_do(ending):
    """The scores are so far apart that the probabilities underflow."""
    batches = [{"x": GOOD["x"], "labels": np.array([0, 1, 2, -100])}]
    found = trained(classifier(ending, scale=200), batches, tp=2)
    assert_alike(found, trained(classifier("y = Identity(s)", scale=200), batches))
    assert found[0][0] == pytest.approx(-log_softmax(GOOD["x"] @ values((4, 3)) * 200, 1).diagonal().mean(), rel=1e-5)


def test_one_sigmoid_is_a_binary_classifier_and_several_are_refused():
    labels, scores = np.array([0, 1, 1, 0]), GOOD["x"] @ values((4, 1))[:, 0]
    (loss,), _ = trained(classifier("y = Sigmoid(s)", 1), [{"x": GOOD["x"], "labels": labels}])
    assert loss == pytest.approx(-log_expit(scores * (2 * labels - 1)).mean(), rel=1e-5)
    with pytest.raises(specc.SpeccError, match="scores each column by itself"):
        specc.training_step(classifier("y = Sigmoid(s)"), "cross_entropy", specc.SGD())


def with_frozen_body(activation="Tanh", body=1, head=1):
    text = f"g (float[N,4] x) => (float[N,1] y) {{ a = MatMul(x, u) b = {activation}(a) y = MatMul(b, w) }}"
    return model(text, u=values((4, 4)) * body, w=values((4, 1)) * head)


def test_a_checkpoint_knows_its_graph_and_frozen_weights(tmp_path):
    def resume(source, steps):
        with specc.Trainer(source, "squared_error", specc.SGD(), freeze=["u"]) as trainer:
            return trainer.fit(GOOD, steps, checkpoint=tmp_path / "run")

    resume(with_frozen_body(), 1)
    for other in (with_frozen_body(body=2), with_frozen_body("Sin")):
        with pytest.raises(specc.SpeccError, match="another model: the graph, or a weight that is not trained"):
            resume(other, 2)
    assert len(resume(with_frozen_body(head=2), 2)) == 1  # the checkpoint replaces what is trained


def test_a_traced_function_resumes_with_other_rows_and_ranks_but_no_other_body(tmp_path):
    def resume(steps, body=1, activation=np.tanh, rows=None, mesh=None, **options):
        w = specc.Parameter(values((4, 1)), "w")

        def network(x):
            x = specc.constrain(x, ["dp", None]) if mesh else x
            return activation(x.reshape(x.shape[0], 4) @ (values((4, 4)) * body)) @ w

        with specc.Trainer(specc.jit(network, mesh=mesh), "squared_error", specc.SGD(), **options) as trainer:
            trainer.fit(GOOD, steps, batch_size=rows, checkpoint=tmp_path / "run")
        return w.value

    resume(1, rows=2)
    np.testing.assert_equal(resume(2, mesh={"dp": 2}, accumulate=2), load_file(tmp_path / "run")["w"])
    for changes in ({"body": 2}, {"activation": np.sin}):
        with pytest.raises(specc.SpeccError, match="another model"):
            resume(3, **changes)
