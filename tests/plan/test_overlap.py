"""Query heads are dealt evenly, and neighbouring ranks share a KV head."""

import warnings

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from tests.decoders import DEPTH, PROMPTS, assert_greedy, grouped, plain
from tests.runtime.bundles import edit_manifest
from tests.sharding import feeds_for, shard

pytestmark = pytest.mark.filterwarnings("ignore:.*split unevenly")


def feeds(source, rows=1, new=3, past=4):
    tokens, mask = np.arange(rows * new).reshape(rows, new), np.ones((rows, past + new))
    lengths = {"batch": rows, "seq": new, "past": past}
    return feeds_for(source, lengths, input_ids=tokens, attention_mask=mask, position_ids=tokens % new + past)


def heads_of(ranks, weight, dim=1):
    return [it.dims[dim] // DEPTH for rank in ranks for it in rank.graph.initializer if it.name == weight]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tp", "queries", "keys"),
    [
        (9, 3, 2, [5, 4], [2, 2]),
        (15, 5, 4, [4, 4, 4, 3], [2, 2, 2, 2]),
        (20, 10, 4, [5, 5, 5, 5], [3, 3, 3, 3]),
        (10, 5, 3, [4, 4, 2], [2, 2, 1]),  # an even deal would give the middle rank three KV heads
        (3, 3, 2, [2, 1], [2, 1]),
    ],
)
def test_heads_are_dealt_evenly_with_no_more_collectives(heads, kv_heads, tp, queries, keys):
    source = plain(1, heads, kv_heads)
    found = shard(source, feeds(source), tp=tp)
    assert heads_of(found.ranks, "wq0") == heads_of(found.ranks, "wo0", 0) == queries
    assert heads_of(found.ranks, "wk0") == heads_of(found.ranks, "wv0") == keys
    assert found.collectives == {"AllReduce": 3}


@pytest.mark.parametrize(("heads", "kv_heads", "tp"), [(9, 3, 2), (12, 4, 3), (12, 6, 4)])
def test_a_reader_that_knows_no_overlap_gets_the_same(tmp_path, monkeypatch, heads, kv_heads, tp):
    def forget(manifest):
        ports = (port for rank in manifest["ranks"] for port in rank["inputs"] + rank["outputs"])
        factors = [factor for port in ports for dim in port["dims"] for factor in dim.get("factors", [])]
        assert any([factor.pop("overlap", None) for factor in factors])  # noqa: C419 - it must pop all

    source = plain(1, heads, kv_heads)
    bundle, given = specc.compile(source, tmp_path / "bundle", tp=tp).path, feeds(source)
    wanted = specc.Session(bundle).run(None, given)
    edit_manifest(bundle, forget)
    monkeypatch.setattr("specc.bundle.read.restore_ports", lambda graph: None)
    for got, want in zip(specc.Session(bundle).run(None, given), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_carried_cache_stays_on_its_ranks(tmp_path):
    source, carry = plain(1, 9, 3), {f"present_{kind}0": f"past_{kind}0" for kind in "kv"}
    bundle, first = specc.compile(source, tmp_path / "bundle", tp=2).path, feeds(source)
    with warnings.catch_warnings(action="error"):
        session = specc.Session(bundle, carry=carry)
    pasts = dict(zip(carry.values(), session.run(list(carry), first), strict=True))
    second = {name: value for name, value in feeds(source, past=7).items() if name not in pasts}
    np.testing.assert_array_equal(session.run(None, second)[0], specc.Session(bundle).run(None, second | pasts)[0])


@pytest.mark.parametrize(
    "source", [plain(2, 9, 3), grouped(2, 9, 3, sinks=True, head_norms=True)], ids=["plain", "fused"]
)
@pytest.mark.parametrize("plan", [{}, {"dp": 2}, {"pp": 2}, {"sequence_parallel": True}], ids=str)
def test_it_generates(tmp_path, source, plan):
    bundle = specc.compile(source, tmp_path / "bundle", tp=2, **plan)
    assert "overlap" in (bundle.path / "manifest.json").read_text()
    with specc.Generator(bundle) as generator:
        assert_greedy(source, PROMPTS, generator.generate(PROMPTS, max_new_tokens=5).tokens)


@pytest.mark.parametrize("family", [plain, grouped])
def test_it_exports(tmp_path, family):
    source = family(1, 9, 3)
    package = specc.export(source, tmp_path / "package", soc="Ascend910B3", tp=2, max_length=20, build=False).path
    with specc.Generator(package) as generator:
        assert_greedy(source, PROMPTS, generator.generate(PROMPTS, max_new_tokens=5).tokens)
    assert specc.verify(package, source).error < 1e-5


def test_padding_reaches_no_output():
    source = plain(1, 9, 3)
    source.graph.output.append(onnx.helper.make_tensor_value_info("p0", 1, ["batch", 9, "seq", "total"]))
    assert heads_of(shard(source, feeds(source), tp=2).ranks, "wq0") == [6, 3]


def test_a_layout_in_the_spec_holds():
    source = plain(1, 9, 3)
    found = shard(source, feeds(source), tp=2, spec={"tensors": {"past_k0": [None, "tp", None, None]}})
    assert heads_of(found.ranks, "wk0") == [2, 1]


def test_other_formats_get_whole_groups(tmp_path):
    source = plain(1, 9, 3)
    with pytest.warns(specc.SpeccWarning):
        specc.convert(source, tmp_path / "model.onnx", to="ir11", tp=2)
    found = shard(onnx.load(tmp_path / "model.onnx"), feeds(source))
    assert (found.collectives, heads_of(found.ranks, "wq0")) == ({"AllReduce": 3}, [6, 3])


def test_explain_shows_the_overlap(tmp_path, capsys):
    bundle = str(specc.compile(plain(1, 9, 3), tmp_path / "bundle", tp=2).path)
    for flags in (["--tensor", "k0"], ["--node", "k0"], ["--node", "dots0"], ["--tensor", "c0"]):
        assert main(["explain", bundle, *flags]) == 0
        assert "overlapping" in capsys.readouterr().out
    assert main(["explain", bundle, "--html", str(tmp_path / "page.html")]) == 0
