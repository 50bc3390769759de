"""Decoders whose state or positions are not those of a plain Llama are the step too, on a CPU and in a package."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import specc
from tests import seq2seq
from tests.ascend.helpers import SOC
from tests.decoders import DEPTH, PROMPTS, VOCABULARY, assert_greedy, edited, grouped, logits_of, plain
from tests.sharding import model, values

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

TEXTS = [*PROMPTS, [n * 7 % VOCABULARY for n in range(75)]]


def hybrid():
    """A convolution over the last three tokens comes before the first layer."""
    text = """words = Gather(table, input_ids)  channels = Transpose<perm=[0,2,1]>(words)
        mixed, present_conv = com.microsoft.CausalConvWithState(channels, kernel, , past_conv)
        h0 = Transpose<perm=[0,2,1]>(mixed)"""
    source = grouped(layers=1)
    source.graph.node.remove(next(node for node in source.graph.node if node.output == ["h0"]))
    nodes = [*onnx.parser.parse_graph(f"g () => () {{ {text} }}").node, *source.graph.node]
    source.graph.ClearField("node")
    source.graph.node.extend(nodes)
    for ports, name in ((source.graph.input, "past_conv"), (source.graph.output, "present_conv")):
        ports.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4 * DEPTH, 2]))
    return edited(source, "", kernel=values((4 * DEPTH, 1, 3)))


def narrow_values():
    """As DeepSeek's latent attention, whose values have fewer features than its keys."""
    text = """narrow = Slice(vh0, zero, half, minus)  vt0 = Transpose<perm=[0,2,1,3]>(narrow)
        own_heads = Concat<axis=0>(batch, heads, total, half)  vall0 = Reshape(ve0, own_heads)
        o0 = MatMul(c0, wide_again)"""
    source = edited(plain(layers=1), text, wide_again=values((2 * DEPTH, 4 * DEPTH)) / 3)
    for info in (it for it in (*source.graph.input, *source.graph.output) if it.name.endswith("_v0")):
        info.type.tensor_type.shape.dim[3].dim_value = DEPTH // 2
    return source


def three_axes():
    """As Qwen-VL, whose positions have a time, a height and a width."""
    source = edited(plain(layers=1), "height = Gather(position_ids, step)  places = Cast<to=1>(height)")
    next(it for it in source.graph.input if it.name == "position_ids").CopyFrom(
        helper.make_tensor_value_info("position_ids", TensorProto.INT64, [3, "batch", "seq"])
    )
    return source


def standard_attention():
    """As mobius writes it, with the operator's own cache and a mask that is sliced from a running count."""
    text = """counts = CumSum(attention_mask, step)  whole = Shape<start=1>(attention_mask)  from = Sub(whole, seq)
        own = Slice(counts, from, whole, one)  tall_own = Unsqueeze(own, outer)  wide_all = Unsqueeze(counts, middle)
        visible = GreaterOrEqual(tall_own, wide_all)
        mixed0, present_k0, present_v0 = Attention(qr0, kr0, vt0, visible, past_k0, past_v0)"""
    source = plain(layers=1)
    source.opset_import[0].version = 23
    gone = {"present_k0", "present_v0", "ku0", "vu0", "ke0", "ve0", "kall0", "vall0", "kx0", "dots0", "scaled0", "s0"}
    nodes = [node for node in source.graph.node if node.output[0] not in gone | {"masked0", "p0"}]
    source.graph.ClearField("node")
    source.graph.node.extend(nodes)
    return edited(source, text)


def own_positions():
    return plain(layers=1, has_positions=False)


@pytest.mark.parametrize("make", [hybrid, narrow_values, three_axes, standard_attention, own_positions])
def test_rows_of_different_lengths_share_the_step(tmp_path, make):
    source = make()
    bundle = specc.compile(source, tmp_path / "bundle", tp=2, verify=True)
    package = specc.export(bundle, tmp_path / "package", soc=SOC, max_length=90, dim={"batch": 3}, build=False)
    assert not package.on_host
    for folder in (bundle, package.path):
        with specc.Generator(folder) as generator:
            assert generator._decoder.programs[0].manifest.decoder.span
            assert_greedy(source, TEXTS, generator.generate(TEXTS, max_new_tokens=6).tokens)


def test_beams_read_a_replaced_state_again(tmp_path):
    bundle, options = (
        specc.compile(hybrid(), tmp_path / "bundle", tp=2),
        {"max_new_tokens": 6, "settings": {"num_beams": 3}},
    )
    with specc.Generator(bundle) as generator:
        (tokens,) = generator.generate(PROMPTS[0], **options).tokens
    assert tokens == beam_search(hybrid(), PROMPTS[0], 3, 6)


def beam_search(source, prompt, width, count):
    beams = [(0.0, [])]
    for _ in range(count):
        rows = ((score, tokens, logits_of(source, prompt + tokens)[-1]) for score, tokens in beams)
        longer = [
            (score + it, [*tokens, token])
            for score, tokens, row in rows
            for token, it in enumerate(row - np.logaddexp.reduce(row))
        ]
        beams = sorted(longer, reverse=True)[:width]
    return beams[0][1]


def test_a_decoder_of_embeddings_takes_text_or_embeddings(tmp_path):
    whole, decoder = (
        plain(layers=1),
        edited(plain(layers=1), "h0 = Identity(inputs_embeds)  seq = Shape<start=1, end=2>(inputs_embeds)"),
    )
    decoder = edited(decoder, "batch = Shape<end=1>(inputs_embeds)")
    decoder.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("inputs_embeds", TensorProto.FLOAT, ["batch", "seq", 64])
    )
    table = onnx.numpy_helper.to_array(next(it for it in whole.graph.initializer if it.name == "table"))
    lookup = "g (int64[b,s] input_ids) => (float[b,s,64] inputs_embeds) { inputs_embeds = Gather(rows, input_ids) }"
    (folder := tmp_path / "model").mkdir()
    onnx.save(decoder, folder / "decoder_model_merged.onnx")
    with pytest.raises(specc.SpeccError, match="compile the folder that also has its embed_tokens"):
        specc.Generator(specc.compile(folder, tmp_path / "bundle", tp=2))
    onnx.save(model(lookup, opset=13, rows=table), folder / "embed_tokens.onnx")
    onnx.save(model(lookup, rows=table), folder / "vision_encoder.onnx")
    bundle = specc.compile(folder, tmp_path / "bundle", tp=2, verify=True)
    package = specc.export(bundle, tmp_path / "package", soc=SOC, max_length=90, build=False).path
    for each, options in ((bundle, {}), (bundle, {"optimize": False}), (package, {})):
        with specc.Generator(each, **options) as generator:
            assert_greedy(whole, TEXTS, tokens := generator.generate(TEXTS, max_new_tokens=5).tokens)
            embeddings = {"inputs_embeds": [table[text] for text in TEXTS]}
            assert generator.generate(inputs=embeddings, max_new_tokens=5).tokens == tokens


@pytest.mark.parametrize("grows_by", ["past + seq", "past + 1"])
def test_a_merged_decoder_in_a_folder_needs_no_fix(tmp_path, grows_by):
    """A graph that was traced for one token may lack the causal mask."""
    whole, later = plain(), plain()
    if grows_by == "past + 1":
        later = edited(later, "causal = Identity(near)")
    for info in whole.graph.output[1:]:
        info.type.tensor_type.shape.dim[2].dim_param = grows_by
    (folder := tmp_path / "model").mkdir()
    onnx.save(seq2seq.merged(whole, later), folder / "decoder_model_merged.onnx")
    with specc.Generator(specc.compile(folder, tmp_path / "bundle", tp=2, verify=True)) as generator:
        assert_greedy(whole, PROMPTS, generator.generate(PROMPTS, max_new_tokens=5).tokens)
    assert specc.check(folder, tp=2, fix={"use_cache_branch": False}).collectives
