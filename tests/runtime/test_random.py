"""Random operators without a seed draw afresh in each session, and alike on all its ranks."""

import threading

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from tests.runtime.bundles import edit_manifest
from tests.sharding import model

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

SPEC = {"mesh": {"d": 2}, "tensors": {"x": ["d", None]}}
ZEROS = {"x": np.zeros((2, 64), "f")}
BRANCH = "{0}_branch = {0}_side () => (float[1,64] r) {{ r = RandomUniform<shape=[1,64]>() }}"
CHOICE = f"If(yes) <{BRANCH.format('then')}, {BRANCH.format('else')}>"
DRAWS = {
    "normal": "n = RandomNormal<shape=[1,64]>()",
    "uniform": "n = RandomUniformLike(half)",
    "bernoulli": "n = Bernoulli(half)",
    "multinomial": "m = Multinomial<sample_size=64>(half)  n = Cast<to=1>(m)",
    "dropout": "n = Dropout(half, ratio, yes)",
    "branch": f"s = ReduceMax<keepdims=0>(x)  c = Less(s, ratio)  n = {CHOICE.replace('yes', 'c')}",
    "function": "n = local.noise()",
}


def noisy(draw):
    """Each rank adds its own replica of the draw to its row, so the rows are equal if the replicas are."""
    text = f"""g (float[2,64] x) => (float[2,64] y) {{ {draw}  y = Add(x, n) }}
        <domain: "local", opset_import: ["": 18]> noise () => (r) {{ r = RandomNormal<shape=[1,64]>() }}"""
    return model(text, half=np.full((1, 64), 0.5, "f"), ratio=np.float32(0.5), yes=True)


def drawn(session, feeds=ZEROS):
    first, second = session.run(["y"], feeds)[0]
    np.testing.assert_array_equal(first, second)
    return first.tobytes()


def assert_afresh(folder):
    sessions = [specc.Session(folder, threads=1) for _ in range(2)]
    assert len({drawn(session) for session in sessions * 2}) == 4


@pytest.mark.parametrize("name", DRAWS)
def test_each_session_and_call_draws_afresh(tmp_path, name):
    source = noisy(DRAWS[name])
    bundle = specc.compile(source, tmp_path / "bundle", spec=SPEC)
    assert_afresh(bundle)
    assert name == "branch" or specc.verify(bundle, source).error == 0


@pytest.mark.parametrize("name", ["normal", "bernoulli", "dropout"])
def test_a_package_draws_afresh(tmp_path, name):
    source = noisy(DRAWS[name])
    bundle = specc.compile(source, tmp_path / "bundle", spec=SPEC)
    package = specc.export(bundle, tmp_path / "package", soc="Ascend910B3", build=False).path
    assert_afresh(package)
    assert specc.verify(package, source).error == 0


def test_a_split_dropout_draws_afresh(tmp_path):
    source = model(
        "g (float[2,64] x) => (float[2,64] y) { y = Dropout(x, ratio, yes) }", ratio=np.float32(0.5), yes=True
    )
    bundle, ones = specc.compile(source, tmp_path / "bundle", spec=SPEC), {"x": np.ones((2, 64), "f")}
    assert len({specc.Session(bundle).run(None, ones)[0].tobytes() for _ in range(2)}) == 2


def test_the_users_seed_stays(tmp_path):
    bundle = specc.compile(noisy("n = RandomNormal<shape=[1,64], seed=7.0>()"), tmp_path / "bundle", spec=SPEC)
    assert drawn(specc.Session(bundle)) == drawn(specc.Session(bundle))


def test_subgraphs_that_use_one_name_draw_apart(tmp_path):
    bundle = specc.compile(noisy(f"a = {CHOICE}  b = {CHOICE}  n = Sub(a, b)"), tmp_path / "bundle", spec=SPEC)
    assert np.frombuffer(drawn(specc.Session(bundle)), "f").any()


def test_a_bundle_without_marks_draws_afresh(tmp_path):
    """Earlier releases wrote the same seeds, but did not mark them."""
    folder = specc.compile(noisy(DRAWS["normal"]), tmp_path / "bundle", spec=SPEC).path
    for path in folder.glob("rank*.onnx"):
        rank = onnx.load(path, load_external_data=False)
        for attribute in (attribute for node in rank.graph.node for attribute in node.attribute):
            attribute.ClearField("doc_string")
        onnx.save(rank, path)
    edit_manifest(folder, lambda manifest: manifest.update(graphs=[]))
    assert_afresh(folder)


def test_replicas_agree_after_a_call_that_failed(tmp_path):
    source = model(
        """g (float[2,64] x, int64[2] i) => (float[2,64] y) {
            n = RandomNormal<shape=[2,64]>()  m = Gather(n, i)  y = Add(x, m) }"""
    )
    session = specc.Session(specc.compile(source, tmp_path / "bundle", spec=SPEC))
    with pytest.raises(specc.SpeccError):
        session.run(None, ZEROS | {"i": np.array([5, 0])})
    drawn(session, ZEROS | {"i": np.array([0, 0])})


def test_replicas_agree_among_threads(tmp_path):
    session, found = specc.Session(specc.compile(noisy(DRAWS["normal"]), tmp_path / "bundle", spec=SPEC)), set()
    threads = [threading.Thread(target=lambda: found.update(drawn(session) for _ in range(200))) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(found) == 800


def test_mpi_ranks_share_a_salt(tmp_path, monkeypatch):
    pytest.importorskip("mpi4py")
    monkeypatch.chdir(tmp_path)
    specc.compile(noisy(DRAWS["normal"]), "bundle", spec=SPEC)
    np.savez("x.npz", **ZEROS)
    for name in ("a.npz", "b.npz"):
        assert main(["run", "bundle", "--backend", "mpi", "--inputs", "x.npz", "-o", name]) == 0
    first, second = np.load("a.npz")["y"], np.load("b.npz")["y"]
    assert (first[0] == first[1]).all() and (second[0] == second[1]).all() and (first != second).any()
