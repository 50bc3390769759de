import numpy as np
import pytest

import specc
from specc.passes.load import load_graph
from specc.runtime.backends.ort import Settings
from specc.runtime.segments import open_bundle
from specc.source.model import Source
from specc.verification.evidence import Coverage, compiled_graph, first_run, telling_runs, unsteadiness
from specc.verification.reference import Reference
from specc.verification.samples import Sampler
from tests.runtime.bundles import numbers, with_weights, write_bundle
from tests.sharding import model

# The names say nothing: a is token ids, b a mask over the cache c and the new tokens, d positions counted from 2.
DECODER = """g (int64[B, S] a, int64[B, T] b, float[B, P, 4] c, int64[B, S] d) => (float[B, ?, 4] y, float[B, S, 4] z)
    <float one = {1}, int64 two = {2}, int64[1] last = {2}, int64[1] zero = {0}, int64[1] axis = {1}> {
    ids = Identity(a)  tokens = Gather(words, ids)
    shifted = Add(d, two)  z = Gather(places, shifted)
    joined = Concat<axis=1>(c, tokens)
    length = Shape<start=1, end=2>(joined)
    cut = Slice(b, zero, length, axis)  wide = Unsqueeze(cut, last)  kept = Cast<to=1>(wide)
    dropped = Sub(one, kept)  y = Sub(joined, dropped) }"""


def first_sample(folder, source, chosen=None, **fields):
    manifest = open_bundle(write_bundle(folder, [source], **fields)).manifest
    return next(iter(Sampler(load_graph(source), manifest, chosen or {})))[1]


@pytest.fixture
def decoder():
    return with_weights(DECODER, words=numbers(1000, 4), places=numbers(12, 4))


def test_values_follow_the_data_flow(tmp_path, decoder):
    feeds = first_sample(tmp_path, decoder)
    assert (feeds["a"].min(), feeds["a"].max(), len(np.unique(feeds["a"]))) == (0, 999, feeds["a"].size)
    assert (feeds["d"].min(), feeds["d"].max()) == (0, 9)
    assert set(feeds["b"].flat) == {0, 1}
    assert feeds["b"][:, 0].all()
    assert feeds["c"].min() < 0 < feeds["c"].max()


@pytest.mark.parametrize("chosen", [{}, {"P": 0}, {"S": 9}, {"T": 20}])
def test_lengths_differ_and_keep_their_relations(tmp_path, decoder, chosen):
    feeds = first_sample(tmp_path, decoder, chosen, requires=[{"dim": "B", "multiple_of": 3}])
    lengths = dict(zip("BSTP", (*feeds["a"].shape, feeds["b"].shape[1], feeds["c"].shape[1]), strict=True))
    assert lengths["B"] % 3 == 0
    assert lengths["T"] == lengths["P"] + lengths["S"]
    assert lengths == lengths | chosen
    assert len({lengths[name] for name in "BSP"}) == 3


def test_lengths_fit_those_that_the_bundle_bound(tmp_path, decoder):
    bound = with_weights(
        DECODER.replace(", S", ", 4").replace("B, T", "B, 23"), words=numbers(9, 4), places=numbers(9, 4)
    )
    manifest = open_bundle(write_bundle(tmp_path, [bound])).manifest
    assert next(iter(Sampler(compiled_graph(Source(decoder), manifest), manifest, {})))[1]["c"].shape == (2, 19, 4)


def test_operators_tie_lengths(tmp_path):
    source = with_weights(
        "g (float[N, K] a, float[M, 3] b) => (float[N, 3] y) { p = MatMul(a, w)  y = Add(p, b) }", w=numbers(11, 3)
    )
    feeds = first_sample(tmp_path, source)
    assert (feeds["a"].shape, feeds["b"].shape) == ((2, 11), (2, 3))


def test_a_mask_of_fused_attention_covers_its_cache_and_the_new_keys(tmp_path):
    source = model(
        """g (float[B, S, 4] x, float[B, 3, 4] state, bool[S, T] mask, float[B, 2, P, D] past)
        => (float[B, S, 4] y, float[B, ?, 4] longer) {
        longer = Concat<axis=1>(state, x)
        y, keys, values = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, mask, past, past) }""",
        23,
    )
    feeds = first_sample(tmp_path, source)
    assert feeds["mask"].shape[1] == feeds["past"].shape[2] + feeds["x"].shape[1]
    assert feeds["past"].shape[3] == 2


def test_each_of_two_masks_finds_its_own_length(tmp_path):
    """Reshapes hide both ties, so only running tells which mask is the encoder's."""
    source = with_weights(
        """g (int64[1, E] heard, int64[1, M] a, int64[1, S] said, int64[1, T] b, float[1, P, 1] past)
        => (float[1, ?, 1] y, float[1, ?, 1] z) {
        encoded = Gather(words, heard)  new = Gather(words, said)  all = Concat<axis=1>(past, new)
        fa = Cast<to=1>(a)  sa = Shape(encoded)  ra = Reshape(fa, sa)  y = Add(encoded, ra)
        fb = Cast<to=1>(b)  sb = Shape(all)  rb = Reshape(fb, sb)  z = Add(all, rb) }""",
        words=numbers(9, 1),
    )
    lengths = specc.verify(write_bundle(tmp_path, [source]), source).dims
    assert (lengths["M"], lengths["T"]) == (lengths["E"], lengths["P"] + lengths["S"])
    assert len({lengths[name] for name in "ESP"}) == 3


def test_a_table_fixes_the_length_before_a_strided_convolution(tmp_path):
    source = with_weights(
        "g (float[B, C, F] x) => (float[B, 2, 150] y) { c = Conv<strides=[2], pads=[1, 1]>(x, w)  y = Add(c, table) }",
        w=numbers(2, 8, 3),
        table=numbers(2, 150),
    )
    assert first_sample(tmp_path, source)["x"].shape == (2, 8, 300)


@pytest.mark.parametrize(
    "body", ["t = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(x, t)  y = MatMul(s, x)", "y = Attention<{}>(x, x, x)"]
)
def test_no_sample_is_so_long_that_its_scores_fill_the_memory(tmp_path, body):
    source = model(
        f"g (float[B, S, 2] x) => (float[B, S, 2] y) {{ {body.format('q_num_heads=2, kv_num_heads=2')} }}", 23
    )
    manifest = open_bundle(write_bundle(tmp_path, [source])).manifest
    assert 2048 <= max(lengths["S"] for lengths in Sampler(load_graph(source), manifest, {}).lengths) <= 4096


def test_a_model_that_runs_only_at_batch_1(tmp_path):
    source = with_weights("g (float[B, 4] x) => (float[2, 2] y) { y = Reshape(x, shape) }", shape=np.array([2, 2]))
    bundle = write_bundle(tmp_path, [source])
    assert specc.verify(bundle, source).dims == {"B": 1}
    with pytest.raises(specc.SpeccError, match="the source model itself runs on none"):
        specc.verify(bundle, source, dim={"B": 3})
    with pytest.raises(specc.SpeccError, match="cannot run the source model itself"):
        specc.verify(bundle, source, {"x": numbers(2, 4)})
    with pytest.raises(specc.SpeccError, match='no input has a symbolic dimension "b"'):
        specc.verify(bundle, source, dim={"b": 3})


def test_inputs_of_every_kind(tmp_path):
    source = with_weights(
        """g (seq(float[N]) a, optional(float[2]) b, string[2] c, bfloat16[N] d, bool e, int32[N] f, float[N] h)
        => (float[?] s, float[2] t, string[2] u, float[N] v, bool w, int32[N] q, float[N] r) {
        s = ConcatFromSequence<axis=0>(a)  t = OptionalGetElement(b)  u = Identity(c)  v = Cast<to=1>(d)
        w = Not(e)  q = Div(f, f)  r = Log(h) }"""
    )
    feeds = first_sample(tmp_path, source)
    assert (feeds["h"] > 0).all()
    assert feeds["f"].all()
    assert specc.verify(tmp_path, source).outputs == dict.fromkeys("stuvwqr", 0)


def test_tame_values_where_the_source_refuses_others(tmp_path):
    source = with_weights("g (float[1, 40] x, float[2] scales) => (float[?, ?] y) { y = Resize(x, , scales) }")
    assert specc.verify(write_bundle(tmp_path, [source]), source).error == 0


def test_inputs_on_which_the_source_magnifies_rounding_are_passed_over(tmp_path):
    source = with_weights("g (float[64] x) => (float[64] y) { t = Mul(x, k)  y = Sin(t) }", k=np.float32(150))
    manifest, graph = open_bundle(write_bundle(tmp_path, [source])).manifest, load_graph(source)
    reference = Reference(Source(source), manifest, Settings())
    sampler = Sampler(graph, manifest, {})
    assert unsteadiness(reference, first_run(sampler, manifest, reference)[1]) > 2e-5
    (run,) = telling_runs(sampler, manifest, reference, Coverage(graph, manifest, reference), 1e-4)
    assert unsteadiness(reference, run) <= 2e-5
