"""The memory that `export` reports is what the stand-in NPU counts, and that NPU has no more."""

import numpy as np
import pytest

import specc
from specc.ascend.chips.socs import family_of
from specc.ascend.package.workspace import Workspace, best_shared_bytes
from specc.cli import main
from specc.cost.profiles import BUILT_IN
from tests.ascend.helpers import SOC, assert_released, build_quickly, calls, compiled, model, normal
from tests.decoders import grouped, plain

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


def peak(npus, devices):
    assert_released(npus, devices)
    return max(int(calls(npus, device)[-2].removeprefix("peak ")) for device in range(devices))


def with_own_cache():
    source = plain()
    next(node for node in source.graph.node if node.op_type == "Softmax").op_type = "Hardmax"
    return source


@pytest.mark.parametrize(
    ("source", "plan", "soc"),
    [
        (grouped(8), {"devices": 1}, SOC),
        (grouped(4), {"tp": 2}, "Ascend310P3"),
        (grouped(8), {"pp": 2}, SOC),
        (with_own_cache(), {"devices": 1}, SOC),
    ],
    ids=["weights as inputs", "constants", "pipeline", "window"],
)
def test_a_decoder_runs_in_the_memory_that_export_reports(npus, tmp_path, monkeypatch, source, plan, soc):
    exported = compiled(tmp_path, source, plan, max_length=500, soc=soc)
    monkeypatch.setenv("STAND_IN_SOC", soc)
    monkeypatch.setenv("STAND_IN_MEMORY", str(exported.memory))
    prompts = ["--token-ids", ",".join(["5"] * 70)] * 3  # which take turns
    flags = ["--backend", "ascend", "--max-new-tokens", "3", "--ignore-eos", "--json"]
    assert main(["generate", str(build_quickly(exported.path)), *prompts, *flags]) == 0
    assert peak(npus, exported.ranks) > 0.9 * exported.memory


@pytest.mark.parametrize("weights", ["inputs", "constants"])
def test_variants_hold_their_weights_once(npus, tmp_path, monkeypatch, weights):
    source = model("g (float[N,512] x) => (float[N,512] y) { t = MatMul(x, w) y = Tanh(t) }", w=normal(512, 512))
    exported = compiled(tmp_path, source, dim={"N": [1, 4]}, weights=weights)
    monkeypatch.setenv("STAND_IN_MEMORY", str(exported.memory))
    with specc.Session(build_quickly(exported.path), backend="ascend") as session:
        for rows in (1, 4, 1):
            session.run(None, {"x": normal(rows, 512)})
    assert 1 << 20 < peak(npus, 1) <= exported.memory < 1.1 * (1 << 20)


def test_the_stand_in_refuses_more_than_it_has(npus, tmp_path, monkeypatch):
    exported = compiled(tmp_path, model("g (float[1000] x) => (float[1000] y) { y = Relu(x) }"))
    monkeypatch.setenv("STAND_IN_MEMORY", "7999")
    with specc.Session(build_quickly(exported.path), backend="ascend") as session:  # noqa: SIM117
        with pytest.raises(specc.OutsideError, match="has_room_for"):
            session.run(None, {"x": np.ones(1000, np.float32)})


def test_only_models_with_small_inputs_share_a_workspace():
    layers, head = [Workspace(own=100, shared=110)] * 3, Workspace(own=20, shared=1000)
    assert [best_shared_bytes(needs) for needs in (layers, [*layers, head], [head])] == [110, 110, 0]


def test_what_cannot_fit_is_refused(tmp_path):
    needed = compiled(tmp_path, grouped(), max_length=200).memory
    assert compiled(tmp_path, grouped(), max_length=200, memory=needed).memory == needed
    with pytest.raises(specc.SpeccError, match=r"(?s)rank 0 needs .* are weights.*more devices"):
        compiled(tmp_path, grouped(), max_length=201, memory=needed)
    with pytest.raises(specc.SpeccError, match="its NPU has 8"):
        compiled(tmp_path, model("g (float[N] x) => (float[N] y) { y = Relu(x) }"), soc="Ascend310", dim={"N": 1 << 30})


def test_no_chip_is_planned_for_with_more_than_export_allows():
    assert [name for name, it in BUILT_IN.items() if it.memory > family_of(name).gibibytes << 30] == []


LARGE = {"auto": True, "devices": 1, "dim": {"N": 1_400_000}}  # an input and a result of 21 GiB each


@pytest.mark.parametrize(
    ("soc", "gibibytes"), [("Ascend310", 8), ("Ascend310B4", 24), ("Ascend310P9", 21), ("Ascend910B4", 32)]
)
def test_auto_plans_for_the_memory_of_the_named_chip(soc, gibibytes):
    source = model("g (float[N,4096] x) => (float[N,4096] y) { y = Relu(x) }")
    with pytest.raises(specc.SpeccError, match=f"no plan fits in {gibibytes}"):
        specc.check(source, soc=soc, **LARGE)
    for override in ({"memory": "64GiB"}, {"hardware": SOC}):
        assert specc.check(source, soc=soc, **LARGE, **override).predicted.memory_bytes > 42 << 30


def test_training_plans_for_the_memory_of_the_named_chip():
    source = model("g (float[N,8] x) => (float[N,8] y) { t = MatMul(x, w) y = Tanh(t) }", w=normal(8, 8))
    options = {"auto": True, "devices": 1, "dim": {"N": 60_000_000}, "soc": "Ascend310"}
    with pytest.raises(specc.SpeccError, match="no training step fits in 8"):
        specc.Trainer(source, "squared_error", specc.SGD(0.1), **options)
