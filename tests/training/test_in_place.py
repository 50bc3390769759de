"""Sums and updates that are done in place, against the whole step on onnxruntime."""

import signal

import numpy as np
import pytest

import specc
from specc.signals import handling, interrupt
from specc.train import fused_update, in_place
from specc.train.batches import batches_of
from tests.sharding import model, values
from tests.training.helpers import assert_trains_as_whole, mlp, samples, train_whole

STAGES = {"mesh": {"pp": 2}, "nodes": {"y": {"stage": 1}}}
SPLIT_ROWS = {"mesh": {"dp": 2, "tp": 2}, "tensors": {"table": ["tp", None], "ids": ["dp", None]}}
SPLIT_COLUMNS = {"mesh": {"tp": 2}, "tensors": {"table": [None, "tp"]}}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Each matrix then has several blocks, and a short last one."""
    monkeypatch.setattr(fused_update, "_BLOCK_BYTES", 40)


@pytest.fixture
def scattered(monkeypatch):
    """The totals that rows were added to."""
    totals, add = [], in_place._add_rows
    monkeypatch.setattr(in_place, "_add_rows", lambda total, *rest: totals.append(total) or add(total, *rest))
    return totals


def embedder(is_tied=False):
    head = "head = Transpose(table)" if is_tied else "head = Identity(w)"
    return model(
        f"""g (int64[N,5] ids) => (float[N,5,11] y) {{
            rows = Gather(table, ids) mixed = MatMul(rows, u) active = Tanh(mixed)
            {head} y = MatMul(active, head) }}""",
        table=(11, 6),
        u=(6, 6),
        **({} if is_tied else {"w": (6, 11)}),
    )


def texts(seed):
    """Ids repeat within and between parts, some count from the end, and each row ends in padding."""
    random = np.random.default_rng(seed)
    ids, labels = random.integers(-3, 4 + seed, (8, 5)), random.integers(0, 11, (8, 5))
    ids[:, -1], labels[:, -1] = 0, -100
    return {"ids": ids, "labels": labels}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"dp": 2}, {"spec": STAGES}, {"spec": SPLIT_ROWS}, {"spec": SPLIT_COLUMNS}], ids=str
)
def test_parts_add_only_their_rows_to_a_table(scattered, is_tied, options):
    batches = [texts(seed) for seed in range(3)]
    assert_trains_as_whole(embedder(is_tied), "cross_entropy", specc.AdamW(0.05), batches, accumulate=3, **options)
    assert bool(scattered) == (not is_tied or options.get("spec") is STAGES)


@pytest.mark.parametrize(
    "optimizer", [specc.SGD(0.1), specc.Momentum(0.1), specc.AdamW(0.05), specc.AdamW(0.05, 0, 0)], ids=str
)
@pytest.mark.parametrize("options", [{}, {"tp": 3, "accumulate": 2}, {"dp": 2, "shard_parameters": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*split unevenly")
def test_a_clipped_update_overwrites_the_state(optimizer, options):
    batches = [samples(seed=seed) for seed in range(3)]
    step = specc.training_step(mlp(), "cross_entropy", optimizer, clip_norm=0.1)
    _, expected = train_whole(mlp(), step, batches)
    with specc.Trainer(mlp(), "cross_entropy", optimizer, clip_norm=0.1, **options) as trainer:
        run = trainer._run()
        before = {name: run._state.piece(name, 0) for name in expected if name != "optimizer.steps"}
        for batch in batches:
            trainer.step(batch)
        for name, piece in before.items():
            assert run._state.piece(name, 0) is piece
            np.testing.assert_allclose(
                run.fetch(name), expected[name], rtol=1e-3, atol=1e-5 * np.abs(expected[name]).max()
            )


def test_a_lone_parameter_of_float64():
    source = model("g (double[N,7] x) => (double[N,3] y) { y = MatMul(x, w) }", w=values((7, 3)).astype("f8"))
    batch = {"x": values((4, 7)).astype("f8"), "labels": values((4, 3)).astype("f8")}
    assert_trains_as_whole(source, "squared_error", specc.AdamW(0.05), [batch] * 3, accumulate=2)


def saved(trainer, path):
    trainer.save(path)
    return path.read_bytes()


@pytest.mark.parametrize("options", [{}, {"pp": 2, "dp": 2}], ids=str)
def test_a_step_that_fails_in_its_last_part_leaves_no_trace(tmp_path, options):
    bad = texts(1)
    bad["ids"][-1, 0] = 11
    found = []
    for fails in (False, True):
        with specc.Trainer(embedder(), "cross_entropy", specc.AdamW(0.05), accumulate=2, **options) as trainer:
            trainer.step(texts(0))
            if fails:
                with pytest.raises(specc.SpeccError):
                    trainer.step(bad)
            trainer.step(texts(2))
            found.append(saved(trainer, tmp_path / "run"))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("owner", "method", "steps"), [(in_place.InPlace, "_defer", 0), (fused_update.FusedUpdate, "apply", 1)]
)
def test_an_interrupted_step_is_taken_whole_or_not_at_all(tmp_path, monkeypatch, owner, method, steps):
    with specc.Trainer(mlp(), "cross_entropy", specc.AdamW(0.05), tp=2) as trainer:
        trainer.fit(samples(), steps)
        expected = saved(trainer, tmp_path / "run")
        batch = next(batches_of(samples(), None, 0))
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given: (original(*given), signal.raise_signal(signal.SIGINT))[0])
    with specc.Trainer(mlp(), "cross_entropy", specc.AdamW(0.05), tp=2) as trainer:
        with handling([signal.SIGINT], interrupt), pytest.raises(KeyboardInterrupt):
            trainer.step(batch)
        assert saved(trainer, tmp_path / "run") == expected
