"""Padding and microbatches, which need the rows of a batch to be independent."""

import numpy as np
import pytest

import specc
from tests.runtime.bundles import edit_manifest
from tests.sharding import model, values

pytestmark = pytest.mark.filterwarnings("ignore:.*(stops at|runs replicated)")

W = values((2, 2), seed=5)
CONSTANTS = {"flat": [-1], "pairs": [-1, 2], "zero": 0, "one": 1, "rows": [0], "w": W}


def compiled(folder, body, **options):
    source = model(f"g (float[N,2] x) => (float[?,?] y) {{ {body} }}", **CONSTANTS)
    return source, specc.compile(source, folder / "bundle", **options)


@pytest.mark.parametrize(("rows", "microbatches"), [(0, 1), (1, 1), (4, 1), (7, 1), (7, 3)])
def test_any_batch_runs_where_rows_are_independent(tmp_path, rows, microbatches):
    _, bundle = compiled(tmp_path, "f = Reshape(x, flat)  p = Reshape(f, pairs)  y = MatMul(p, w)", dp=3)
    x = values((rows, 2))
    (y,) = specc.Session(bundle).run(None, {"x": x}, microbatches=microbatches)
    np.testing.assert_allclose(y, x @ W, rtol=1e-6, strict=True)


MIXING = [
    "y = Trilu(x)",
    "y = CumSum(x, zero)",
    "y = Softmax<axis=0>(x)",
    "t = Transpose(x)  f = Reshape(t, flat)  y = Reshape(f, pairs)",
    "n = Size(x)  c = Cast<to=1>(n)  y = Mul(x, c)",
    "m = ReduceMean(x, rows)  y = Sub(x, m)",
    "y = RandomNormalLike(x)",
    "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
]


@pytest.mark.parametrize("body", MIXING)
def test_rows_that_mix_are_neither_padded_nor_run_in_parts(tmp_path, body):
    session = specc.Session(compiled(tmp_path, body, dp=2)[1])
    with pytest.raises(specc.SpeccError, match="cannot run in microbatches"):
        session.run(None, {"x": values((4, 2))}, microbatches=2)
    with pytest.raises(specc.SpeccError, match=r"(?s)must be a multiple of.*cannot pad it"):
        session.run(None, {"x": values((3, 2))})


def test_verify_takes_microbatches(tmp_path):
    source, bundle = compiled(tmp_path, "y = MatMul(x, w)", dp=2)
    assert specc.verify(bundle, source, microbatches=3).dims == {"N": 8}
    with pytest.raises(specc.SpeccError, match="too few for 3 microbatches"):
        specc.verify(bundle, source, {"x": values((2, 2))}, microbatches=3)


def test_carried_state_keeps_its_padding_to_itself(tmp_path):
    source = model("g (float[N,2] x, float[N,2] s) => (float[N,2] n) { n = Add(s, x) }")
    session, x = specc.Session(specc.compile(source, tmp_path / "bundle", dp=2), carry={"n": "s"}), values((3, 2))
    session.run(None, {"x": x, "s": x})
    session.run(None, {"x": x})
    np.testing.assert_allclose(session.fetch("s"), 3 * x, rtol=1e-6, strict=True)


def test_inputs_that_name_their_batch_differently(tmp_path):
    source = model("g (float[a,2] x, float[b,1] u) => (float[c,3] y) { y = Concat<axis=1>(x, u) }")
    bundle, x, u = specc.compile(source, tmp_path / "bundle", dp=2), values((3, 2)), values((3, 1))
    assert bundle.plan.collectives == []
    np.testing.assert_array_equal(specc.Session(bundle).run(None, {"x": x, "u": u})[0], np.hstack([x, u]))
    assert specc.verify(bundle, source, dim={"b": 6}).dims == {"a": 6}


def test_one_row_still_broadcasts(tmp_path):
    source = model("g (float[a,2] x, float[b,2] u) => (float[c,2] y) { y = Add(x, u) }")
    bundle, x, u = specc.compile(source, tmp_path / "bundle", dp=2), values((4, 2)), values((1, 2))
    assert bundle.plan.collectives == []
    np.testing.assert_array_equal(specc.Session(bundle).run(None, {"x": x, "u": u})[0], x + u)


def test_a_far_end_of_a_slice_bounds_the_batch(tmp_path):
    source = model("g (int8[N] x) => (int8[?] y) { y = Slice(x, start, end) }", start=[0], end=[10**7])
    bundle = specc.compile(source, tmp_path / "bundle", dp=2)
    assert bundle.plan.collectives == []
    with pytest.raises(specc.SpeccError, match="10,000,000 at most"):
        specc.Session(bundle).run(None, {"x": np.zeros(10**7 + 2, np.int8)})


def test_a_bundle_without_proof_runs_its_batch_whole(tmp_path):
    """The first release took the rows of a triangle for independent."""
    folder = specc.compile(model("g (float[N,4] x) => (float[N,4] y) { y = Trilu(x) }"), tmp_path / "b", devices=1).path
    edit_manifest(folder, lambda manifest: manifest.update(batch="N"))
    with pytest.warns(specc.SpeccWarning, match="runs whole"):
        (y,) = specc.Session(folder).run(None, {"x": values((4, 4))}, microbatches=2)
    np.testing.assert_array_equal(y, np.triu(values((4, 4))))


def test_a_length_of_zero_that_a_reshape_would_copy_is_refused(tmp_path):
    text = (
        "g (float[N,1,M] x) => (float[a,b] y) { s = Shape<start=2>(x)  t = Concat<axis=0>(rest, s)  y = Reshape(x, t) }"
    )
    source, empty = model(text, rest=[-1]), {"x": values((12, 1, 0))}
    session = specc.Session(specc.compile(source, tmp_path / "bundle", dp=2))
    assert session.run(None, {"x": values((0, 1, 3))})[0].shape == (0, 3)
    with pytest.raises(specc.SpeccError, match="compile with --dim M=0"):
        session.run(None, empty, microbatches=2)
    bound = specc.compile(source, tmp_path / "bound", devices=1, dim={"M": 0})
    assert specc.Session(bound).run(None, empty)[0].shape == (0, 1)
