"""Every remedy that `explain` offers is pasted into a command line, and must do what it promised."""

import json
import shlex

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from tests import decoders
from tests.report.helpers import explained, mlp
from tests.sharding import model

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


def wide(batch="batch"):
    """Two layers that are large enough to be worth splitting."""
    text = f"""g (float[{batch},512] x) => (float[{batch},512] y) {{
        ["/up/MatMul"] h = MatMul(x, up)  a = Relu(h)  ["/down/MatMul"] y = MatMul(a, down) }}"""
    return model(text, up=(512, 512), down=(512, 512))


def oddly_named():
    source = wide()
    for port in (*source.graph.input, *source.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "rows + $(it's) 1"
    return source


@pytest.fixture
def apply_each(tmp_path, capsys):
    """Compiles a model, applies each remedy, compares the outcome with the promise, and returns their flags."""

    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def apply(source, plan, lengths="", target=""):
        if isinstance(source, onnx.ModelProto):
            onnx.save(source, source := tmp_path / "model.onnx")
        lengths, target = shlex.split(lengths), shlex.split(target)
        run("compile", source, *shlex.split(plan), *target, "-o", tmp_path / "first")
        before = run("explain", tmp_path / "first", "--model", source, *lengths)
        remedies = [remedy for remedy in before["remedies"] if remedy["command"] == "compile"]
        capacity = before["hardware"]["memory_bytes"]
        for remedy in remedies:
            run("compile", source, *shlex.split(remedy["flags"]), *target, "-o", tmp_path / "second")
            after = run("explain", tmp_path / "second", *lengths)
            assert all(after[key] == remedy[key] for key in ("seconds", "memory_bytes", "devices"))
            assert (after["assumed"], after["bound"]) == (before["assumed"], before["bound"])
            assert after["memory_bytes"] <= capacity
            if before["memory_bytes"] <= capacity:
                assert after["seconds"] < before["seconds"] and after["devices"] <= before["devices"]
                assert all(call["seconds"] <= before["calls"][name]["seconds"] for name, call in after["calls"].items())
        return [remedy["flags"] for remedy in remedies]

    return apply


@pytest.mark.parametrize(
    ("make", "plan", "lengths", "target", "best"),
    [
        (wide, "--tp 4", "--dim batch=8192", "", "--dp 4"),
        (wide, "--tp 4", "--dim batch=8191", "", "--devices 1"),  # which no split of the batch can run
        (wide, "--tp 2", "--dim batch=8192", "--soc Ascend310P3", "--dp 2"),
        (
            oddly_named,
            """--pp 2 --dim "rows + $(it's) 1=8192" """,
            "",
            "",
            "--dp 2 --dim 'rows + $(it'\"'\"'s) 1=8192'",
        ),
        (lambda: decoders.grouped(layers=1), "--tp 2 --sequence-parallel", "--dim batch=1", "", "--devices 1"),
    ],
)
def test_each_remedy_gives_what_it_promises(apply_each, make, plan, lengths, target, best):
    assert apply_each(make(), plan, lengths, target)[0] == best


def test_a_remedy_carries_what_the_spec_bound(apply_each, tmp_path):
    text = "g (float[N,512] x, float gain) => (float[N,512] y) { h = Mul(x, gain)  [m] y = MatMul(h, w) }"
    (tmp_path / "spec.yaml").write_text("mesh: {a: 2}\ndims: {N: 8192}\nnodes: {m: {row: a}}\n")
    flags = apply_each(model(text, w=(512, 512)), f"--spec {tmp_path}/spec.yaml --fix gain=2")
    assert flags[0] == "--dp 2 --dim N=8192 --fix gain=2"


def test_a_plan_that_does_not_fit_gets_enough_devices(apply_each):
    assert apply_each(wide(), "--dp 2", f"--dim batch={2**26}") == ["--dp 8"]


@pytest.mark.parametrize("plan", ["--dp 4 --dim batch=8192", "--auto --devices 4 --dim batch=8192", "--devices 1"])
def test_the_best_plan_gets_no_remedy(apply_each, plan):
    assert apply_each(wide(), plan) == []


def test_a_search_is_not_told_to_exceed_its_memory(apply_each):
    assert "--devices 1" in apply_each(wide(1), "--tp 2")
    assert apply_each(wide(1), "--auto --devices 2 --memory 1.1MiB") == []


def test_without_the_model_nothing_unpriced_is_advised(tmp_path, capsys):
    bundle = specc.compile(wide(), tmp_path / "bundle", tp=4).path
    data = explained(capsys, bundle, "--json")
    assert (data["remedies"], data["plans_priced"]) == ([], None)
    assert explained(capsys, bundle).endswith("give specc explain the source model with --model.\n")
    with pytest.raises(specc.SpeccError, match="not the model that the bundle was compiled from"):
        specc.explain(bundle, model=mlp())
    with pytest.raises(specc.UsageError, match="whole plans"):
        specc.explain(bundle, model=wide(), node="h")


def test_microbatches_are_advised_only_where_they_can_run_and_gain(tmp_path):
    def remedies(source, **lengths):
        return specc.explain(specc.compile(source, tmp_path / "bundle", pp=2), dim=lengths).as_dict()["remedies"]

    assert remedies(wide(2**17)) == remedies(wide(), batch=2) == []
    (remedy,) = remedies(wide(), batch=2**17)
    flag, count = shlex.split(remedy["flags"])
    part = specc.explain(tmp_path / "bundle", dim={"batch": 2**17 // int(count)}).as_dict()
    assert remedy["seconds"] == pytest.approx(part["seconds"] + (int(count) - 1) * part["period_seconds"])
    np.savez(tmp_path / "x.npz", x=np.ones((int(count), 512), np.float32))
    files = [f"{tmp_path}/bundle", "--inputs", f"{tmp_path}/x.npz", "-o", f"{tmp_path}/y.npz"]
    assert main([remedy["command"], *files, flag, count]) == 0


def test_the_page_and_the_terminal_show_the_same_remedies(browser, tmp_path):
    bundle = specc.compile(source := oddly_named(), tmp_path / "bundle", tp=4, dim={"rows + $(it's) 1": 8192})
    report = specc.explain(bundle, model=source, html=tmp_path / "plan.html")
    flags = [remedy["flags"] for remedy in report.as_dict()["remedies"]]
    browser.open(tmp_path / "plan.html", width=390)
    assert flags and browser.each("#remedies code", "innerText") == flags
    assert all(f"compile with {each}\n" in str(report) for each in flags)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.opt_in
@pytest.mark.parametrize(
    ("plan", "has_remedy"),
    [
        ("--auto --devices 4 --dim batch_size=1 --dim sequence_length=512", False),
        ("--tp 4 --dim batch_size=1 --dim sequence_length=512", True),
        ("--tp 4 --sequence-parallel", True),
        ("--dp 2 --pp 2", True),
    ],
)
def test_minilm(apply_each, minilm, plan, has_remedy):
    flags = apply_each(minilm, plan)
    assert bool(flags) == has_remedy
    assert not any(flag in plan and flag in each for each in flags for flag in ("--auto", "--sequence-parallel"))
