import numpy as np
import pytest

import specc
from specc.errors import SpeccWarning
from specc.runtime import executor
from tests.runtime.bundles import cache, edit_manifest, linear, numbers, split, write_bundle


@pytest.fixture
def rows(tmp_path):
    """Two ranks that take half of the rows each."""
    graph = "g (float[H, 3] a, int64[H] b, float[3] c) => (float[H, 3] y, float[3] d) { y = Add(a, c)  d = Neg(c) }"

    def tensor(name, dtype, *shape):
        return {"name": name, "dtype": dtype, "shape": [{"size" if n == 3 else "symbol": n} for n in shape]}

    return write_bundle(
        tmp_path,
        [graph] * 2,
        lambda rank: [split("a", 2, 0, 2, rank), split("b", 1, 0, 2, rank), split("y", 2, 0, 2, rank)],
        inputs=[tensor("a", "float32", "batch", 3), tensor("b", "int64", "batch"), tensor("c", "float32", 3)],
        outputs=[tensor("y", "float32", "batch", 3), tensor("d", "float32", 3)],
        requires=[{"dim": "batch", "multiple_of": 2}],
        fixed=[{"name": "use_cache", "value": "true"}],
        batch="batch",
    )


def feeds(count=4, **changes):
    given = {"a": numbers(count, 3), "b": np.arange(count), "c": numbers(3, seed=1)} | changes
    return {name: value for name, value in given.items() if value is not None}


def test_one_session_serves_any_length(tmp_path):
    bundle, _, w = linear(tmp_path)
    with specc.Session(bundle) as session:
        assert session.get_inputs() == [("x", "float32", ["N", 8])]
        for count in (3, 1, 0, 5):
            x = numbers(count, 8)
            np.testing.assert_array_equal(session.run(["y"], {"x": x})[0], x @ w, strict=True)
    with pytest.raises(specc.SpeccError, match="closed"):
        session.run(None, {"x": x})


def test_results_outlive_later_calls_and_the_session(rows):
    with specc.Session(rows) as session:
        (first,) = session.run(["d"], feeds(c=[1, 2, 3]))
        session.run(["d"], feeds(c=[4, 5, 6]))
    assert first.tolist() == [-1, -2, -3]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (feeds(a=None), 'input "a" is missing\n  it is float32 [batch,3]'),
        (feeds(aa=numbers(1)), 'no input "aa"\n  nearest: "a"'),
        (feeds(use_cache=np.array(True)), "it was fixed to true when compiling"),
        (feeds(a=np.zeros((4, 3))), 'input "a" is float64 [4,3], but must be float32 [batch,3]'),
        (feeds(a=numbers(4, 2)), 'input "a" is float32 [4,2], but must be float32 [batch,3]'),
        (feeds(a=numbers(12)), "is float32 [12]"),
        (feeds(b=[0.5] * 4), 'input "b" is float64'),
        (feeds(b=np.arange(2)), '"batch" is 4 in dimension 0 of "a", but 2 in dimension 0 of "b"'),
        (feeds(3), '"batch" is 3 in dimension 0 of "a", but must be a multiple of 2'),
    ],
)
def test_bad_inputs(rows, given, message):
    with pytest.raises(specc.SpeccError) as caught:
        specc.Session(rows).run(None, given)
    assert message in str(caught.value)


def test_an_even_split_is_required_without_the_whole_tensors_too(rows):
    edit_manifest(rows, lambda manifest: [manifest.pop(key) for key in ("inputs", "outputs", "requires")])
    with pytest.raises(specc.SpeccError, match="must be a multiple of 2"):
        specc.Session(rows).run(None, feeds(3))


def test_unknown_output_backend_and_provider(rows):
    with pytest.raises(specc.SpeccError, match='no output "yy"'):
        specc.Session(rows).run(["yy"], feeds())
    with pytest.raises(specc.UsageError, match='no backend "gpu"'):
        specc.Session(rows, backend="gpu")
    with pytest.raises(specc.OutsideError, match='no provider "abacus"'):
        specc.Session(rows, provider="abacus")


def test_microbatches_keep_the_multiple(rows, monkeypatch):
    edit_manifest(rows, lambda manifest: manifest.update(pads_batch=True))
    seen, run = [], executor.Executor.attempt
    monkeypatch.setattr(executor.Executor, "attempt", lambda self, it: seen.append(len(it[0]["a"])) or run(self, it))
    given = feeds(10)
    y, d = specc.Session(rows).run(None, given, microbatches=3)
    assert seen == [1, 2, 2]
    np.testing.assert_array_equal(y, given["a"] + given["c"])
    np.testing.assert_array_equal(d, -given["c"])


def test_microbatches_are_refused(rows):
    with pytest.raises(specc.SpeccError, match="too few for 3 microbatches"):
        specc.Session(rows).run(None, feeds(4), microbatches=3)
    edit_manifest(rows, lambda manifest: manifest.pop("batch"))
    with pytest.raises(specc.SpeccError, match="rows are independent"):
        specc.Session(rows).run(None, feeds(4), microbatches=2)


def check_cache(session):
    steps = [numbers(count, 4, seed=count) for count in (3, 1, 2)]
    totals = [session.run(None, {"x": steps[0], "past": numbers(0, 4)})]
    session.fetch("past")[...] = 99  # the caller's copy
    totals += [session.run(None, {"x": step}) for step in steps[1:]]
    assert totals == [[total] for total in np.cumsum([step.sum() for step in steps])]
    np.testing.assert_array_equal(session.fetch("present"), np.concatenate(steps))
    assert session.run(None, {"x": steps[1], "past": steps[2]}) == [steps[1].sum() + steps[2].sum()]


def test_carried_state_stays_in_pieces(tmp_path, monkeypatch):
    session = specc.Session(cache(tmp_path), carry={"present": "past"})
    with pytest.raises(specc.SpeccError, match="no value before the first call"):
        session.fetch("past")
    check_cache(session)
    monkeypatch.setattr("specc.runtime.loaded.join", None)
    session.run(None, {"x": numbers(1, 4)})


def test_carried_state_in_another_layout_is_moved(tmp_path):
    with pytest.warns(SpeccWarning, match="gathered and split again"):
        check_cache(specc.Session(cache(tmp_path, gathered=True), carry={"present": "past"}))


def test_carrying_an_unknown_name(tmp_path):
    with pytest.raises(specc.SpeccError, match='cannot carry "passed": the bundle has no such input'):
        specc.Session(cache(tmp_path), carry={"present": "passed"})
