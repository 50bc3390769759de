"""Decoders that `--max-length` exports."""

import json
import math
import shutil
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import xxhash
from onnx import numpy_helper

import specc
from specc.ascend.decoder.cache import padded_features
from specc.ascend.probe.cases import CASES
from specc.cli import main
from specc.generate.loop import DecodeLoop
from specc.generate.request import make_requests
from specc.schemas.bundle_pb2 import Port
from tests.ascend.helpers import SOC, assert_released, build_quickly, calls, compiled, model, ops
from tests.ascend.stand_ins.models import shape
from tests.decoders import DEPTH, PROMPTS, VOCABULARY, assert_greedy, edited, grouped, in_float16, plain
from tests.generate.test_slots import chat_in_turns
from tests.release.test_second_release import DECODER, KEPT, PROMPT
from tests.runtime.bundles import edit_manifest
from tests.serve.servers import served

pytestmark = pytest.mark.filterwarnings("ignore:HCCL joins", "ignore:.*fewer heads")

LONG = [[n * 7 % VOCABULARY for n in range(length)] for length in (1, 64, 65, 131)]


def answers(package, prompts, count=6, opening=None, **options):
    with specc.Generator(package, **opening or {}) as generator:
        return generator.generate(prompts, max_new_tokens=count, ignore_eos=True, **options).tokens


@pytest.mark.parametrize(
    ("source", "plan", "options"),
    [
        (plain(), {"tp": 2}, {}),
        (plain(window=5, softcap=3), {"pp": 2, "tp": 2}, {}),
        (plain(), {"dp": 2}, {"dim": {"batch": [2, 4]}}),
        (grouped(), {"tp": 3}, {"soc": "Ascend310P3"}),
        (grouped(window=4, sinks=True, head_norms=True), {"tp": 2}, {"dim": {"batch": 3}, "opset": 12}),
    ],
    ids=["plain", "pipeline", "batches", "a rank with no head", "window, sinks and norms"],
)
def test_any_prompt_that_fits_gives_the_source_s_tokens(tmp_path, source, plan, options):
    package = compiled(tmp_path, source, plan, max_length=137, **options).path
    assert not list(package.glob("host/*"))
    assert_greedy(source, PROMPTS + LONG, answers(package, PROMPTS + LONG))
    assert specc.verify(package, source).error < (1e-2 if "soc" in options else 1e-5)
    with pytest.raises(specc.SpeccError, match="137 that the package was exported for"):
        answers(package, LONG[-1], 8)


def test_float16_exports_and_verifies(tmp_path):
    source = in_float16(grouped())
    package = compiled(tmp_path, source, {"tp": 2}, max_length=20).path
    assert specc.verify(package, source, emulate_float16=True).error < 1e-2


@pytest.mark.parametrize("options", [{"top_k": 5}, {"top_k": 61}, {"top_p": 0.9}, {"temperature": 2}])
def test_sampling_draws_what_the_bundle_draws(tmp_path, options):
    package = compiled(tmp_path, grouped(), {"tp": 2}, max_length=20).path
    assert answers(package, PROMPTS, seed=1, **options) == answers(tmp_path / "bundle", PROMPTS, seed=1, **options)


def test_builds_and_weights_do_not_grow_with_layers_or_ranks(tmp_path):
    def exported(layers, tp):
        return compiled(tmp_path, grouped(layers, heads=8, kv_heads=8), {"tp": tp}, max_length=20)

    small, large = exported(2, 2), exported(9, 8)
    assert (small.segments, large.segments, large.launches, large.collectives) == (14, 14, 20, 19)
    stored = sum(path.stat().st_size for path in large.path.glob("segments/weights/*"))
    assert stored <= sum(len(tensor.raw_data) for tensor in grouped(9, heads=8, kv_heads=8).graph.initializer)


def test_a_token_s_model_only_multiplies_by_its_caches(tmp_path):
    package = compiled(tmp_path, plain(), max_length=77).path
    graphs = (onnx.shape_inference.infer_shapes(onnx.load(path)).graph for path in package.glob("segments/*.onnx"))
    (graph,) = (graph for graph in graphs if [1, 1, 2, DEPTH] in map(shape, graph.output))
    whole = {info.name for info in (*graph.input, *graph.value_info) if math.prod(shape(info)) == 77 * 2 * DEPTH}
    readers = [node for node in graph.node if whole & set(node.input)]
    assert Counter(node.op_type for node in readers) == {"Reshape": 4, "Transpose": 2, "MatMul": 4}
    assert [node.attribute[0].ints for node in readers if node.op_type == "Transpose"] == [[0, 2, 1]] * 2


@pytest.mark.parametrize("soc", [SOC, "Ascend310P3"])
def test_a_token_takes_one_wait_and_no_allocation(npus, tmp_path, capfd, monkeypatch, soc):
    monkeypatch.setenv("STAND_IN_SOC", soc)
    source, counts = grouped(), []
    package = build_quickly(compiled(tmp_path, source, {"tp": 2}, max_length=20, soc=soc).path)
    for count in (4, 9):
        flags = ["--token-ids", "5,17,30", "--max-new-tokens", str(count), "--ignore-eos", "--json"]
        assert main(["generate", str(package), "--backend", "ascend", *flags]) == 0
        assert_greedy(source, [[5, 17, 30]], json.loads(capfd.readouterr().out)["tokens"])
        assert_released(npus, 2)
        made = calls(npus)
        waits = [index for index, name in enumerate(made) if name == "aclrtSynchronizeStreamWithTimeout"]
        counts.append(Counter(made[waits[2] :]))  # addresses settle in the second step of one token
        (npus / "calls.0").unlink()
    each = {name: count / 5 for name, count in (counts[1] - counts[0]).items() if name != "aclrtSetCurrentContext"}
    queued = {"aclmdlExecuteAsync": 6, "HcclAllReduce": 5, "aclrtMemcpyAsync": 4}
    copied = {
        "aclrtMemcpy": 4,
        "copied 8": 1,
        "copied 16": 1,
        f"copied {31 * 4}": 1,
        f"copied {31 * 8}": 1,
    }  # token and span; candidates
    assert each == {"aclrtSynchronizeStreamWithTimeout": 1, **queued, **copied}


def test_a_pipeline_verifies_on_npus(npus, tmp_path):
    onnx.save(source := plain(), tmp_path / "model.onnx")
    package = build_quickly(compiled(tmp_path, source, {"pp": 2}, max_length=90).path)
    assert main(["verify", str(package), "--model", str(tmp_path / "model.onnx"), "--backend", "ascend"]) == 0
    assert_released(npus, 2)


def test_a_row_s_token_is_one_aligned_copy_for_each_cache(npus, tmp_path):
    """Three float16 heads of 48 take 288 bytes, which no queued copy can step over."""
    source = CASES["slots"].model()
    package = build_quickly(compiled(tmp_path, source, max_length=20, dim={"batch": 3}).path)
    assert_greedy(source, PROMPTS, answers(package, PROMPTS, 4, {"backend": "ascend"}), 1e-2)
    assert calls(npus).count("aclrtMemcpyAsync") == 4 * 3 * 2  # calls, rows, caches
    assert_released(npus, 1)


def test_padding_aligns_the_slots_of_every_rank():
    def padded(heads, ranks, features):
        split = (Port.Dimension(factors=[Port.Factor(count=ranks, index=rank)]) for rank in range(ranks))
        return padded_features("float16", heads, features, [Port(dims=[{}, it, {}, {}]) for it in split])

    assert [padded(8, ranks, 80) for ranks in (1, 4, 8, 3)] == [80, 80, 96, 96]
    assert [padded(2, 2, features) for features in (16, 48, 64, 112)] == [32, 64, 64, 128]


def test_a_package_of_format_2_still_generates_on_npus(npus, tmp_path, capfd):
    """Its cache has heads first, and rows that are not aligned."""
    package, prompt = shutil.copytree(KEPT / "package", tmp_path / "package"), ",".join(map(str, PROMPT))
    build_quickly(package)
    flags = ["--backend", "ascend", "--token-ids", prompt, "--max-new-tokens", "4", "--json"]
    assert main(["generate", str(package), *flags]) == 0
    assert_greedy(onnx.load(DECODER), [PROMPT], json.loads(capfd.readouterr().out)["tokens"])
    assert_released(npus, 2)


@pytest.mark.parametrize("op", ["TopK", "Less"])
def test_verify_notices_a_broken_step(tmp_path, op, monkeypatch):
    monkeypatch.setattr("specc.ascend.decoder.step._CANDIDATES", 8)  # fewer than the vocabulary
    package = compiled(tmp_path, source := grouped(), max_length=20).path
    for path in package.glob("segments/*.onnx"):
        segment = onnx.load(path, load_external_data=False)
        for node in (node for node in segment.graph.node if node.op_type == op):
            node.op_type = node.op_type.replace("Less", "LessOrEqual")
            for attribute in (attribute for attribute in node.attribute if attribute.name == "largest"):
                attribute.i = 0
        onnx.save(segment, path)
    edit_manifest(package, lambda manifest: [resign(package, file) for file in manifest["files"]])
    with pytest.raises(specc.SpeccError, match='"logits" differs on rank 0 after'):
        specc.verify(package, source)


def resign(package, file):
    data = (package / file["path"]).read_bytes()
    file.update(bytes=len(data), checksum=xxhash.xxh3_128_hexdigest(data))


def test_verify_takes_the_user_s_tokens(tmp_path):
    package = compiled(tmp_path, source := grouped(), max_length=20).path
    assert specc.verify(package, source, {"input_ids": np.array([[4]])}).dims == {"tokens": 1}
    for tokens, expected in (([[1] * 21], "1 to 20 tokens"), ([[VOCABULARY]], "beyond the 61")):
        with pytest.raises(specc.SpeccError, match=expected):
            specc.verify(package, source, {"input_ids": np.array(tokens)})


def test_a_nan_among_the_logits_is_not_passed_over(tmp_path):
    source = grouped()
    (head,) = (tensor for tensor in source.graph.initializer if tensor.name == "head")
    head.CopyFrom(
        numpy_helper.from_array(np.where(np.arange(VOCABULARY) == 9, np.nan, numpy_helper.to_array(head)), "head")
    )
    with pytest.raises(specc.SpeccError, match="best logit"):
        answers(compiled(tmp_path, source, max_length=20).path, PROMPTS)


def test_a_logit_that_saturates_is_not_passed_over(npus, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_SOC", "Ascend310P3")
    source = in_float16(grouped())
    (head,) = (tensor for tensor in source.graph.initializer if tensor.name == "head")
    head.CopyFrom(numpy_helper.from_array(np.sign(numpy_helper.to_array(head)) * np.float16(3e4), "head"))
    package = build_quickly(compiled(tmp_path, source, max_length=20, soc="Ascend310P3").path)
    assert "IsNaN" not in ops(package)
    with pytest.raises(specc.SpeccError, match="best logit is 65504"):
        answers(package, PROMPTS, opening={"backend": "ascend"})


def test_other_attention_keeps_its_own_cache(tmp_path):
    source = plain()
    next(node for node in source.graph.node if node.op_type == "Softmax").op_type = "Hardmax"
    with pytest.warns(specc.SpeccWarning, match="copied on every token"):
        package = compiled(tmp_path, source, {"tp": 2}, max_length=70).path
    assert "Hardmax" in ops(package)
    assert_greedy(source, PROMPTS + LONG[:2], answers(package, PROMPTS + LONG[:2]))


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (edited(plain(has_positions=False), "s0 = Sin(scaled0)"), {}, "position_ids"),
        (grouped(), {"max_length": 513}, "positions for 512 tokens"),
        (plain(), {"max_length": 10**12}, "1048576 tokens at most"),
        (grouped(), {"max_length": 1}, "2 tokens or more"),
        (grouped(), {"dim": {"seq": 4}}, 'leave out "seq"'),
        (model("g (float[N] x) => (float[N] y) { y = Relu(x) }"), {}, "no decoder"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_built_for_any_prompt_is_refused(tmp_path, source, options, expected):
    with pytest.raises(specc.SpeccError, match=expected):
        compiled(tmp_path, source, **{"max_length": 20} | options)


def test_the_standard_s_attention_shares_its_cache(tmp_path):
    source = plain()
    source.opset_import[0].version = 23
    for layer in range(2):
        (node,) = (node for node in source.graph.node if node.output == [f"mixed{layer}"])
        operands = [f"qr{layer}", f"kall{layer}", f"vall{layer}", "visible"]
        node.CopyFrom(onnx.helper.make_node("Attention", operands, node.output))
    with warnings.catch_warnings(action="error"):
        package = compiled(tmp_path, source, {"tp": 1}, max_length=20).path
    assert_greedy(source, PROMPTS, answers(package, PROMPTS))


def test_a_package_runs_the_smallest_batch_that_holds_the_texts(npus, tmp_path, monkeypatch):
    package = build_quickly(compiled(tmp_path, source := grouped(1), max_length=40, dim={"batch": [1, 2, 4]}).path)
    with specc.Generator(package, backend="ascend") as generator:
        batches = []
        for loaded in generator._decoder.programs:
            size, scatter = loaded.manifest.inputs[0].shape[0].size, loaded.scatter
            monkeypatch.setattr(loaded, "scatter", lambda feeds, n=size, call=scatter: batches.append(n) or call(feeds))
        loop = DecodeLoop(generator._decoder, 16)
        for number, count in enumerate((6, 4, 2)):
            (request,) = make_requests(generator._interface, generator._text, [number], max_new_tokens=count)
            loop.add(number, request, 0)
        while loop.has_work:
            loop.advance()
        assert batches == [4, 4, 2, 2, 1, 1]
        assert_greedy(source, *chat_in_turns(generator, 4, 40)[1:])


def test_a_package_serves_on_npus(npus, tmp_path):
    package = build_quickly(
        compiled(tmp_path, source := grouped(1), {"tp": 2}, max_length=20, dim={"batch": [1, 2]}).path
    )
    with served(package, "--backend", "ascend") as server:
        choices = server.post("/v1/completions", prompt=PROMPTS, max_tokens=5, return_token_ids=True)["choices"]
    assert_greedy(source, PROMPTS, [choice["token_ids"] for choice in choices])
    assert_released(npus, 2)
