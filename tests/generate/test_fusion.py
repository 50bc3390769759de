from collections import Counter

import numpy as np
import pytest
from onnx import numpy_helper

import specc
from specc.bundle.step import read_decoder, step_manifest
from specc.decoder.cpu import keep_whole_scores, reshape_weights_in_place
from specc.decoder.step import make_step
from specc.errors import UnsupportedError
from specc.passes.decompose.grouped import SINKS
from specc.runtime.segments import open_bundle
from tests.decoders import PROMPTS, assert_greedy, edited, plain

LONG = [n * n % 61 for n in range(90)]


def as_step(tmp_path, source):
    bundle = open_bundle(specc.compile(source, tmp_path / "bundle", tp=2).path)
    graph = read_decoder(bundle.folder, bundle.manifest, 0)
    make_step(graph, bundle.manifest.decoder, step_manifest(bundle.manifest, 512), fuses=True)
    return graph


def operators(graph):
    return Counter(node.op for node in graph)


def assert_generates(tmp_path, source, prompts):
    with specc.Generator(tmp_path / "bundle") as generator:
        assert_greedy(source, prompts, generator.generate(prompts, max_new_tokens=8).tokens)


def test_a_plain_export_becomes_the_step(tmp_path):
    found = operators(graph := as_step(tmp_path, plain()))
    assert [found[op] for op in ("GroupQueryAttention", "RotaryEmbedding", "SimplifiedLayerNormalization")] == [2, 4, 4]
    assert found["Softmax"] == found["Sqrt"] == 0
    assert {value.name for value in graph.inputs if "past" not in value.name} == {"input_ids", "specc.span"}


def test_attention_keeps_whole_scores_only_while_they_are_few(tmp_path):
    graph = as_step(tmp_path, plain())
    for pairs, has_sinks in ((128 * 2**20, False), (128 * 512, True)):
        keep_whole_scores(graph, pairs)
        assert [node.has_input(SINKS) for node in graph if node.op == "GroupQueryAttention"] == [has_sinks] * 2


def test_a_reshaped_weight_stays_in_its_file(tmp_path):
    source = plain()
    flat = next(numpy_helper.to_array(it) for it in source.graph.initializer if it.name == "table").reshape(61, 4, 16)
    edited(source, "rows_of = Reshape(flat, by_row) h0 = Gather(rows_of, input_ids)", flat=flat, by_row=[61, 64])
    reshape_weights_in_place(graph := as_step(tmp_path, source))
    table = graph.values["rows_of"]
    assert (table.producer(), table.dims, bool(table.constant.proto.external_data)) == (None, (31, 64), True)
    assert_generates(tmp_path, source, PROMPTS)


def test_a_window_and_a_cap_are_found(tmp_path):
    graph = as_step(tmp_path, plain(window=100, softcap=2.0))
    attributes = next(node.attrs for node in graph if node.op == "GroupQueryAttention")
    assert attributes["local_window_size"] == 100
    assert (attributes["softcap"], attributes["scale"]) == pytest.approx((2.0, 0.25))


@pytest.mark.parametrize(
    "source",
    [plain(turn="top$#, low$#"), edited(plain(), "angles = Mul(tall, uneven)", uneven=np.float32([1] * 15 + [0.999]))],
    ids=["no negation", "unequal halves"],
)
def test_what_only_looks_like_a_rotation_stays(tmp_path, source):
    assert operators(as_step(tmp_path, source))["RotaryEmbedding"] == 0
    assert_generates(tmp_path, source, PROMPTS)


def test_what_only_looks_like_a_norm_stays(tmp_path):
    source = edited(plain(layers=1), "n0_e = Identity(n0_m)  root = Sqrt(n0_e)  n0_s = Add(root, epsilon)")
    assert operators(as_step(tmp_path, source))["SimplifiedLayerNormalization"] == 1


UNFUSABLE = {
    "clipped scores": ("high = Greater(scaled0, most)  s0 = Where(high, most, scaled0)", {"most": np.float32(7)}),
    "a finite bias from some place on": (
        "far = Greater(slots, reach)  lowered = Where(far, less, nothing)  s0 = Add(scaled0, lowered)",
        {"reach": 40, "less": np.float32(-2)},
    ),
    "chunks": ("own = Div(column, size)  theirs = Div(slots, size)  near = Equal(own, theirs)", {"size": 73}),
    "a hole in the middle of the text": (
        "at = Equal(column, place)  first_key = Equal(slots, origin)  hole = And(at, first_key)  near = Not(hole)",
        {"place": 80},
    ),
}


@pytest.mark.parametrize("name", UNFUSABLE)
def test_attention_that_a_trial_could_not_tell_from_plain_stays(tmp_path, name):
    text, constants = UNFUSABLE[name]
    with pytest.raises(UnsupportedError):
        as_step(tmp_path, source := edited(plain(), text, **constants))
    assert_generates(tmp_path, source, [LONG[:76], PROMPTS[0]])


def test_a_bias_by_distance_is_fused(tmp_path):
    text = "far = Greater(ago, reach)  lowered = Where(far, less, nothing)  s0 = Add(scaled0, lowered)"
    source = edited(plain(), text, reach=40, less=np.float32(-2))
    assert operators(as_step(tmp_path, source))["GroupQueryAttention"] == 2
    assert_generates(tmp_path, source, [LONG[:76], PROMPTS[0], LONG[:140]])


def test_the_head_sees_one_position_however_it_is_spelt(tmp_path):
    text = """flat = Reshape(h2, rows_of)  scores = Gemm(flat, head, offsets)
        shape = Concat<axis=0>(batch, seq, minus)  logits = Reshape(scores, shape)"""
    source = edited(plain(), text, rows_of=[-1, 64], offsets=np.zeros(61, np.float32))
    (product,) = (node for node in as_step(tmp_path, source) if node.op == "Gemm")
    assert str(product.input().dims[0]) == "batch"
    assert_generates(tmp_path, source, PROMPTS)
