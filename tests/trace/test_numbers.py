"""Python numbers that come at run time, large integers and symbolic lengths give NumPy's result, or an error."""

import operator
import warnings

import numpy as np
import pytest

import specc
from tests.trace.helpers import agrees_with_numpy, assert_same, collectives, line_of, rows_split, sample

SMALL = np.uint8([0, 100, 200])


def outcome(function, *args):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*args)
    except (ArithmeticError, ValueError) as error:
        return type(error)


def assigned(x, n):
    x = x.copy()
    x[0] = n
    return x


@pytest.mark.parametrize(
    "function",
    [
        operator.add,
        operator.floordiv,
        operator.truediv,
        operator.lt,
        assigned,
        np.maximum,
        np.dot,
        lambda x, n: np.clip(x > n, 0, x),
        np.full_like,
        lambda x, n: np.clip(x, 0, n),
        lambda x, n: x.clip(n),
        lambda x, n: x * (n - 1),
        lambda x, n: x.astype("int64") ** n,
        lambda x, n: x.astype("float32") * np.sqrt(n),
    ],
)
def test_a_mutable_int_meets_an_array_as_a_plain_one_does(function):
    compiled = specc.jit(rows_split(function), mesh={"dp": 2})
    for n in (3, 0, 255, 256, 300, -1):
        assert_same(outcome(compiled, SMALL, specc.mutable(n)), outcome(function, SMALL, n))
    assert compiled.cache_info().compilations == 1


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "xor"])
def test_arithmetic_between_mutable_numbers_is_python_s(name):
    function = getattr(operator, name)
    compiled = specc.jit(function)
    for a, b in [(7, 2), (-7, 2), (7, 0), (3, 62), (0, 70), (2, -1), (True, True), (2**62, 3)]:
        expected = outcome(function, a, b)
        if type(expected) is int and expected >= 2**63:
            expected = OverflowError
        elif name == "pow" and b < 0:
            expected = ValueError  # Python's result would be a float
        found = outcome(compiled, specc.mutable(a), specc.mutable(b))
        assert (found, type(found)) == (expected, type(expected)), (a, b)


def test_comparisons_of_mutable_numbers_count_as_ints():
    def function(n, x):
        return (n > 1) + (n > 2), -(n == 3), 1 - (n < 2**70), 2.0**n, divmod(20, n), x * (n > 0)

    assert_same(specc.jit(function)(specc.mutable(3), SMALL), function(3, SMALL))


def test_an_int_out_of_bounds_names_its_line_and_fails_in_a_bundle_too(tmp_path):
    compiled = specc.jit(lambda x, n: x + n)  # adds n
    with pytest.raises(OverflowError, match=line_of("# adds n", __file__) + ": .*out of bounds for uint8"):
        compiled(SMALL, specc.mutable(300))
    with specc.Session(compiled.compile(tmp_path / "bundle", SMALL, specc.mutable(1))) as session:
        assert_same(session.run(None, {"x": SMALL, "n": np.array(55)}), [SMALL + 55])
        with pytest.raises(specc.SpeccError, match="OverflowError"):
            session.run(None, {"x": SMALL, "n": np.array(300)})


@pytest.mark.filterwarnings("ignore::specc.SpeccWarning")
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32"])
def test_integer_reductions_are_exact_and_wrap_round(dtype):
    def function(x):
        sums = x.sum(), x.sum(0, keepdims=True), x.sum(-1, dtype="int8"), x.mean(1, dtype=x.dtype)
        products = x.prod(), x.prod((0, 2), keepdims=True), x.prod(1, dtype=x.dtype)
        if dtype == "uint64":
            return sums, products
        return sums, products, np.einsum("ijk->j", x), np.einsum("...i,kj", x, x[0]), np.einsum("ijj", x[:, :, :3])

    limits = np.iinfo(dtype)
    agrees_with_numpy(function, np.random.default_rng(0).integers(limits.min, limits.max, (4, 3, 5), dtype) | 1)


def test_an_exact_sum_is_still_split():
    times = np.full((4, 2), 1700000000123456789)
    total = specc.jit(rows_split(lambda x: x.sum(0)), mesh={"dp": 2}, dims={"args.0": {0: "n"}})
    assert_same([total(times), total(times[:2])], [times.sum(0), times[:2].sum(0)])
    assert collectives(total, times) == ["AllReduce"]


def test_a_product_along_a_symbolic_length_is_exact_or_refused():
    product = specc.jit(lambda x: x.prod(), dims={"x": {0: "n"}})
    assert product(np.full(33, -3)) == (-3) ** 33
    with pytest.raises(OverflowError, match="below 2"):
        product(np.full(35, 3))


def with_lengths(function):
    return specc.jit(function, dims={"x": {0: "n"}, "y": {0: "m"}})


@pytest.mark.parametrize(
    "condition",
    [
        lambda x, y: x.shape == y.shape,
        lambda x, y: x.shape[0] != 3,
        lambda x, y: x.shape[0] - 1 == 2.0,
        lambda x, y: np.int64(3) == x.shape[0],
        lambda x, y: 3 in x.shape,
        lambda x, y: x.shape[0] in {3},
        lambda x, y: x.size,
        lambda x, y: np.array_equal(x.shape, y.shape),
        lambda x, y: (x + x)[1:].shape[0] == 2,
    ],
)
def test_a_branch_on_a_symbolic_length_is_refused(condition):
    with pytest.raises(specc.SpeccError, match=r"test_numbers.py:\d+: Python cannot tell"):
        with_lengths(lambda x, y: x if condition(x, y) else y)(np.ones(3), np.ones(3))


def test_what_holds_for_every_length_is_answered():
    def function(x, y):
        n = x.shape[0]
        answers = x.shape == (x + 1).shape, n + 1 == n, n == -1, n in (None, "n"), bool(n + 1), isinstance(n, int)
        return answers, n == y, 2 * n + y.shape[0], specc.host_call(lambda n: len(range(n)), n, returns=0)

    compiled = with_lengths(function)
    for x in (sample(3), sample(2)):
        assert_same(compiled(x, np.arange(4)), function(x, np.arange(4)))


@pytest.mark.parametrize(("function", "length"), [(np.squeeze, 1), (np.mean, 0), (np.max, 0)])
def test_a_length_at_which_numpy_behaves_otherwise_is_refused(function, length):
    compiled, x = specc.jit(lambda x: function(x), dims={"x": {0: "n"}}), sample(3, 1, dtype="int64")
    assert_same(compiled(x), function(x))
    with pytest.raises(ValueError, match=f"n is {length}"):
        compiled(x[:length])
