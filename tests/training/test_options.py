"""Schedules, clipping, parts, stages, recomputation, precision and sharded parameters, against NumPy and one device."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import specc
from specc.api.planning import make_plan
from specc.plan.cost import price
from tests.sharding import model, values
from tests.training.helpers import mlp, samples

MESHES = [
    {"dp": 2, "accumulate": 2},
    {"tp": 2, "recompute": True},
    {"pp": 2},
    {"pp": 2, "accumulate": 4},
    {"pp": 3, "accumulate": 2, "recompute": True},
    {"dp": 4, "shard_parameters": True},
    {"pp": 2, "dp": 2, "tp": 2, "accumulate": 3, "recompute": True, "shard_parameters": True},
    {"pp": 2, "dp": 2, "accumulate": 2, "shard_optimizer": True},
    {"devices": 4, "auto": True, "accumulate": 2},
]


def tied(dropout=False):
    """The first and the last stage read one table."""
    drop = "Dropout<seed = 3>(a1, ratio, yes)" if dropout else "Identity(a1)"
    return model(
        f"""g (int64[N,S] ids) => (float[N,S,12] y) <float ratio = {{0.25}}, bool yes = {{1}}> {{
            h0 = Gather(table, ids)
            u1 = MatMul(h0, up1) a1 = Tanh(u1) k1 = {drop} d1 = MatMul(k1, down1) h1 = Add(h0, d1)
            u2 = MatMul(h1, up2) a2 = Tanh(u2) d2 = MatMul(a2, down2) h2 = Add(h1, d2)
            head = Transpose(table) y = MatMul(h2, head) }}""",
        table=(12, 8),
        **{f"{name}{layer}": shape for layer in "12" for name, shape in (("up", (8, 16)), ("down", (16, 8)))},
    )


def tokens(seed):
    """Early rows have few labels, and the first two none."""
    ids, labels = np.random.default_rng(seed).integers(0, 12, (2, 8, 6))
    return {"ids": ids, "labels": np.where(np.arange(6) < np.arange(-1, 7)[:, None], labels, -100)}


def trained(source, batches, optimizer=None, loss="cross_entropy", **options):
    optimizer = optimizer or specc.Momentum(lambda step: 0.1 / (1 + step))
    with specc.Trainer(source, loss, optimizer, threads=1, **options) as trainer:
        return [trainer.step(batch) for batch in batches], trainer.weights()


def assert_alike(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance)
    assert found[1].keys() == expected[1].keys()
    for name, weight in expected[1].items():
        np.testing.assert_allclose(found[1][name], weight, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("options", MESHES, ids=str)
def test_every_mesh_gives_the_whole_batch_s_update(options):
    batches = list(map(tokens, range(3)))
    expected = trained(tied(dropout=True), batches, clip_norm=0.5)
    assert_alike(trained(tied(dropout=True), batches, clip_norm=0.5, **options), expected)


def test_a_schedule_and_clipping_are_numpy_s():
    source, x = model("g (float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=(4, 4)), values((8, 4))
    w = onnx.numpy_helper.to_array(source.graph.initializer[0])
    for step in range(3):
        gradient = x.T @ (x @ w - x) * 2 / x.size
        w = w - 0.1 * (step + 1) * gradient * min(1, 0.25 / np.linalg.norm(gradient))
    optimizer = specc.SGD(lambda step: 0.1 * (step + 1))
    found = trained(source, [{"x": x, "labels": x}] * 3, optimizer, "squared_error", tp=2, clip_norm=0.25)
    np.testing.assert_allclose(found[1]["w"], w, atol=1e-5)


def test_masks_change_with_the_step_and_not_with_a_resume(tmp_path):
    losses, _ = trained(tied(dropout=True), [tokens(0)] * 3, specc.SGD(0.0))
    assert len(set(losses)) == 3
    for step, options in enumerate([{"dp": 2}, {"tp": 2}, {"pp": 2, "accumulate": 2}]):
        with specc.Trainer(tied(dropout=True), "cross_entropy", specc.SGD(0.0), **options) as trainer:
            if step:
                trainer.load(tmp_path / "run")
            assert trainer.step(tokens(0)) == pytest.approx(losses[step], rel=1e-5)
            trainer.save(tmp_path / "run")


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("options", [{}, MESHES[6]], ids=str)
def test_mixed_precision_follows_float32(half, options):
    batches = list(map(tokens, range(3)))
    found = trained(tied(), batches, clip_norm=0.5, mixed_precision=half, **options)
    assert_alike(found, expected := trained(tied(), batches, clip_norm=0.5), 5e-2)
    assert found[0] != expected[0] and found[1]["table"].dtype == np.float32


def test_a_step_that_overflows_is_skipped_and_the_scale_falls(tmp_path):
    with specc.Trainer(mlp(), "cross_entropy", specc.AdamW(), tp=2, mixed_precision="float16") as trainer:
        before = trainer.weights()
        with pytest.warns(specc.SpeccWarning, match="step 1 overflowed"):
            trainer.step(samples() | {"x": np.full((8, 8), np.inf, np.float32)})
        np.testing.assert_equal(trainer.weights(), before)
        trainer.save(tmp_path / "run")
        assert trainer.step(samples()) > trainer.step(samples())
    assert load_file(tmp_path / "run")["optimizer.halvings"] == 1


def test_sharded_parameters_are_stored_in_pieces():
    step = specc.training_step(mlp(), "cross_entropy", specc.SGD(), dp=4, shard_parameters=True)
    plan = make_plan(step)
    assert {value.name: max(plan.inputs[value].pieces) for value in plan.graph.inputs if value.name[0] == "w"} == {
        "w1": 4,
        "w2": 4,
    }


def test_recomputing_lowers_the_peak():
    layers = " ".join(
        f"u{n} = MatMul(h{n}, w{n}) a{n} = Tanh(u{n}) b{n} = Sin(a{n}) h{n + 1} = Cos(b{n})" for n in range(9)
    )
    source = model(f"g (float[512,8] h0) => (float[512,8] h9) {{ {layers} }}", **{f"w{n}": (8, 8) for n in range(9)})
    plans = (make_plan(specc.training_step(source, "squared_error", specc.SGD(), recompute=it)) for it in (False, True))
    kept, again = (price(plan, plan.hardware).memory.max() for plan in plans)
    assert again < 0.7 * kept


@pytest.mark.parametrize("options", [{"dp": 2}, {"pp": 2, "dp": 2, "recompute": True}], ids=str)
def test_a_batch_norm_updates_its_running_statistics(tmp_path, options):
    source = model(
        """g (float[N,4] x) => (float[N,4] y) {
            n, m2, v2 = BatchNormalization<training_mode = 1, momentum = 0.5>(x, scale, bias, mean, variance)
            a = MatMul(n, u) y = MatMul(a, w) }""",
        **dict.fromkeys(["scale", "variance"], np.ones(4, "f4")),
        **dict.fromkeys(["bias", "mean"], np.zeros(4, "f4")),
        **dict.fromkeys("uw", (4, 4)),
    )
    batch = dict.fromkeys(["x", "labels"], x := values((16, 4)) * 3 + 5)
    with specc.Trainer(source, "squared_error", specc.SGD(0.01), **options) as trainer:
        found = [trainer.step(batch) for _ in range(2)], trainer.weights()
        trainer.save_model(tmp_path / "trained.onnx")
    assert_alike(found, trained(source, [batch] * 2, specc.SGD(0.01), "squared_error"))
    stored = {it.name: onnx.numpy_helper.to_array(it) for it in onnx.load(tmp_path / "trained.onnx").graph.initializer}
    np.testing.assert_allclose(stored["mean"], 0.75 * x.mean(0), rtol=1e-5)
    np.testing.assert_allclose(stored["variance"], 0.25 + 0.75 * x.var(0), rtol=1e-5)


def test_the_user_ties_unties_and_chooses_weights():
    def shapes(source, **options):
        with specc.Trainer(source, "cross_entropy", specc.SGD(), **options) as trainer:
            return trainer.shapes

    assert shapes(tied(), train_only=["up*"]).keys() == {"up1", "up2"}
    assert shapes(tied(), tie={"up2": "up1"}).keys() == {"table", "up1", "down1", "down2"}
    assert list(shapes(tied(), untie=["table"]).values()).count((12, 8)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_norm": 0}, "above 0"),
        ({"clip_norm": float("nan")}, "clip_norm"),
        ({"accumulate": 1.5}, "whole number"),
        ({"mixed_precision": "int8"}, "float16 or bfloat16"),
        ({"train_only": ["w3"]}, 'no weight to train matches "w3"'),
        ({"tie": {"w1": "w2"}}, "w1"),
        ({"untie": ["w3"]}, "w3"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(specc.SpeccError, match=message):
        specc.Trainer(mlp(), "cross_entropy", specc.SGD(), **options)


def test_a_bad_rate_or_batch_changes_nothing():
    rates = [0.1]
    with specc.Trainer(mlp(), "cross_entropy", specc.SGD(lambda _: rates[0]), pp=2, accumulate=4) as trainer:
        before = trainer.weights()
        for batch, message in (
            (samples(3), "cannot run in 4 parts"),
            (samples() | {"labels": np.arange(8)}, "(?i)range"),
        ):
            with pytest.raises(specc.SpeccError, match=message):
                trainer.step(batch)
        rates[0] = -1.0
        with pytest.raises(specc.SpeccError, match="learning rate of step 0"):
            trainer.step(samples())
        assert trainer.steps == 0
        np.testing.assert_equal(trainer.weights(), before)


def test_attention_with_a_row_that_is_all_masked_trains():
    source = model(
        """g (float[N,4] x, float[N,1] mask) => (float[N,4] y) <float zero = {0}> {
            h = MatMul(x, w) masked = Add(h, mask) p = Softmax(masked) nan = IsNaN(p) y = Where(nan, zero, p) }""",
        w=(4, 4),
    )
    batch = {"x": values((2, 4)), "mask": np.float32([[0], [-np.inf]]), "labels": np.zeros((2, 4), "f4")}
    both = trained(source, [batch], specc.SGD(1.0), "squared_error", dp=2, recompute=True)
    first = trained(source, [{name: it[:1] for name, it in batch.items()}], specc.SGD(0.5), "squared_error")
    assert_alike(([2 * both[0][0]], both[1]), first)


def test_a_range_up_to_the_batch_keeps_the_split():
    source = model(
        """g (float[N,4] x) => (float[N,4] y) <float first = {0}, int64 one = {1}, int64[1] last = {1}> {
            shape = Shape<end = 1>(x) rows = Squeeze(shape) start = CastLike(first, rows) r = Range(start, rows, one)
            column = Unsqueeze(r, last) shift = CastLike(column, x) h = MatMul(x, w) y = Add(h, shift) }""",
        w=(4, 4),
    )
    assert specc.check(source, dp=2).traffic() == 0
