from collections import Counter

import pytest

import specc
from specc.api.generator import open_decoder
from specc.generate.ranks import rewritten
from tests.decoders import PROMPTS, assert_greedy, plain


def fused(tmp_path, source, fuses=True):
    interface, _ = open_decoder(specc.compile(source, tmp_path / "bundle", tp=2).path)
    return rewritten(interface, 0, fuses, 512)


def operators(rank):
    return Counter(node.op_type for node in rank.graph.node)


def test_a_plain_export_runs_fused(tmp_path):
    found = operators(fused(tmp_path, plain()))
    assert [found[op] for op in ("GroupQueryAttention", "RotaryEmbedding", "SimplifiedLayerNormalization")] == [2, 4, 4]
    assert found["Softmax"] == found["Sqrt"] == 0


def test_a_window_and_a_cap_are_found(tmp_path):
    nodes = fused(tmp_path, plain(window=100, softcap=2.0)).graph.node
    attributes = {it.name: it for node in nodes if node.op_type == "GroupQueryAttention" for it in node.attribute}
    assert attributes["local_window_size"].i == 100
    assert (attributes["softcap"].f, attributes["scale"].f) == pytest.approx((2.0, 0.25))


def test_what_only_looks_like_a_rotation_stays(tmp_path):
    source = plain(turn="top$#, low$#")
    assert operators(fused(tmp_path, source))["RotaryEmbedding"] == 0
    with specc.Generator(tmp_path / "bundle") as generator:
        assert_greedy(source, PROMPTS, generator.generate(PROMPTS, max_new_tokens=5).tokens)


def test_without_fusion_only_the_last_position_changes(tmp_path):
    rank = fused(tmp_path, plain(), fuses=False)
    assert operators(rank)["Softmax"] == 2
    logits = next(each for each in rank.graph.output if each.name == "logits")
    assert logits.type.tensor_type.shape.dim[1].dim_param != "seq"
