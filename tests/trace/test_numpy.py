import copy
import operator

import numpy as np
import pytest
from scipy import special

import specc
from tests.trace.helpers import agrees_with_numpy, assert_same, collectives, line_of, rows_split, sample

OPERATORS = "add sub mul truediv floordiv mod lt le gt ge eq ne"


@pytest.mark.parametrize(
    ("left", "right"),
    [("int8", "float32"), ("uint8", "int64"), ("bool", "uint16")],
)
def test_operators_broadcast_and_promote(left, right):
    def every(a, b):
        pairs = [(a, b), (b, 3), (2.5, a), (np.arange(-1, 5, dtype="int16"), a)]
        return {name: [getattr(operator, name)(*pair) for pair in pairs] for name in OPERATORS.split()}

    agrees_with_numpy(every, sample(4, 1, 6, dtype=left), sample(5, 1, dtype=right, seed=1))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_divmod_at_the_edges(dtype):
    extreme = [np.inf, -np.inf, np.nan, 0.1] if "float" in dtype else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = np.array([-7, -3, -1, 0, 1, 3, 7, *extreme], dtype)
    agrees_with_numpy(lambda a, b: (divmod(a, b), divmod(7, b)), values[:, None], values)


def test_bits_and_logic():
    def function(p, q, n):
        logic = [np.logical_and(p, n), np.logical_or(n, q), np.logical_not(n), np.logical_xor(p, q)]
        return p & q, p | q, p ^ q, ~p, p + q, p * q, n & 5, n | n[::-1], n ^ 3, ~n, np.where(p, q, ~q), logic

    agrees_with_numpy(function, sample(6) > 0, sample(6, seed=1) > 0, sample(6, dtype="int32"))


def test_functions_of_one_element():
    names = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh exp expm1 fabs floor isfinite isinf isnan
    log log10 log1p log2 negative positive reciprocal rint sign sin sinh sqrt square tan tanh"""
    functions = {name: getattr(np, name) for name in names.split()} | {"erf": special.erf, "expit": special.expit}
    x = np.array([*sample(11) * 2, 0, -1, np.inf, -np.inf, np.nan], "float32")
    agrees_with_numpy(lambda x: {name: function(x) for name, function in functions.items()}, x)
    agrees_with_numpy(
        lambda n: (np.sqrt(n), np.floor(n), np.isnan(n), abs(n), -n, np.sign(n)), sample(8, dtype="int64")
    )


def test_small_arguments_keep_their_digits():
    x = np.array([1e-30, -1e-10, 1e-7, -3e-5, 1e-3, 0.4], "float32")
    np.testing.assert_allclose(specc.jit(lambda x: (np.log1p(x), np.expm1(x)))(x), (np.log1p(x), np.expm1(x)), 1e-5)


def test_powers():
    agrees_with_numpy(lambda x: (x**2, abs(x) ** 0.5, 2**x, x**-1, abs(x) ** x), sample(6))
    agrees_with_numpy(lambda n: (n**0, n**1, n**3, n**5, 2 ** (n % 5)), np.array([-3, 0, 7, 2_000_003]))


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integer_powers_and_shifts_are_exact(dtype):
    a, counts = np.array([-128, -3, -1, 0, 3, 127]).astype(dtype), np.array([0, 1, 7, 8, 39, 63, 64, 101], dtype)
    agrees_with_numpy(lambda a, n: (a**n, a**counts, a << n, a >> n, 1 << n, a >> 2), a[:, None], counts)


def test_integers_compare_by_value():
    def function(small, large, n):
        return small < 300, small == -1, small <= -1, n != 2**70, large > n, n >= large, large == n

    n = np.array([-1, 0, 5, 2**62 + 1])
    agrees_with_numpy(function, n.astype("uint8"), n.astype("uint64"), n)
    assert specc.jit(operator.lt)(np.arange(4, dtype="uint8"), specc.mutable(257)).all()


def test_logarithms_of_powers_are_whole():
    tens, twos = np.array([float(10**n) for n in range(16)]), 2.0 ** np.arange(-64, 64)
    agrees_with_numpy(lambda a, b: (np.floor(np.log10(a)), np.floor(np.log2(b)), np.ceil(np.log2(b))), tens, twos)
    agrees_with_numpy(lambda x: (np.log10(x), np.log2(x)), np.array([1e-44, 1e-38, 3e38, 0.999], "float32"))
    assert_same(specc.grad(np.log2)(np.array([0.5, 3, 8])), 1 / (np.array([0.5, 3, 8]) * np.log(2)))


def test_every_spelling_of_an_option():
    def function(x):
        copied, same = copy.copy(x), x.astype(x.dtype, copy=False)
        same[0] = 1
        return [
            [x.sum(0, None, None, True), x.max(0, None, True), x.sum(axis=0, out=None), x.std(0, float, None, 1)],
            [x.astype(dtype="float16"), x.astype(float, casting="safe"), x.copy("C"), x.flatten("C"), x.nbytes],
            [x.reshape(3, 4, order="C"), np.concatenate([x, x], dtype=float), np.stack([x[0, 0], 1.0])],
            [np.ones(2, like=x), np.full(2, 3, like=x), str(np.result_type(x, 1.0)), x.take([True, False, True], 1)],
            [x, copied, copy.deepcopy([x])],
        ]

    agrees_with_numpy(function, sample(4, 3))


def test_products():
    def function(a, b, v):
        return a @ b, v @ b, a @ v, v @ v, sample(2, 6) @ b, np.dot(a, b), np.outer(v, v), np.einsum("bij,jk->kb", a, b)

    agrees_with_numpy(function, sample(4, 3, 6), sample(6, 5), sample(6))


@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool"])
def test_reductions(dtype):
    def function(x):
        names = "sum prod mean max min any all var std"
        return (
            {name: [getattr(x, name)(axis) for axis in (None, 0, (-1, 1), ())] for name in names.split()},
            [x.sum(1, keepdims=True), np.var(x, 0, ddof=1), x.cumsum(), x.cumsum(0), x[:0].sum(0)],
            [x.argmax(), x.argmin(0), x.argmax(-1, keepdims=True), x.argmax(keepdims=True)],
        )

    agrees_with_numpy(function, sample(4, 3, 2, dtype=dtype))


def test_extremes_keep_nan():
    x = sample(4, 20)
    x[1, 3] = x[2, 19] = x[3, 0] = np.nan
    agrees_with_numpy(lambda x: (x.max(1), x.min(0), x.max(), np.maximum(x, 0), np.minimum(0, x), x.argmax(1)), x)


def test_large_integers_stay_exact():
    x = np.array([[2**60 + 1, 3], [2**53 + 1, -(2**40) - 1]])
    agrees_with_numpy(lambda x: (x + 1, x.max(0), x.min(1), x % 7, x // 3), x)


def test_shapes_and_joins():
    def function(x):
        return [
            [x.T, x.mT, x.transpose(1, 0, 2), x.swapaxes(0, -1), np.moveaxis(x, 0, 2), x.reshape(-1, 4), x.flatten()],
            [np.expand_dims(x, (0, -1)), x[:, :1].squeeze(), np.broadcast_to(x, (2, 4, 3, 6)), x.astype(int)],
            [np.concatenate([x, np.ones((4, 1, 6))], 1), np.stack([x, -x], -1), np.split(x, 2), np.split(x, [1, 3], 2)],
            [
                np.zeros(2, like=x),
                np.zeros_like(x),
                np.ones_like(x, int, shape=(2,)),
                np.full_like(x, 7),
                np.tril(x),
                np.triu(x, 1),
            ],
            [
                x.clip(-0.5, 1),
                np.clip(x, None, 0),
                x.round(1),
                x.take([5, 0], 2),
                np.where(x > 0, x, 0),
                x[0] + [1] * 6,
            ],
            [x.shape, x.ndim, x.size, len(x), np.shape(x), str(x.dtype), [*x], np.array([x[0], x[1]], like=x)],
        ]

    agrees_with_numpy(function, sample(4, 3, 6))


INDICES = [
    *(1, -1, (), ..., None, np.s_[1:3], np.s_[1:3, ::], np.s_[::-1], np.s_[-9:9:2, 4:0:-2], np.s_[3:1], np.s_[-9::-1]),
    *(np.s_[..., 2], np.s_[None, 1, ..., None, -2:], np.s_[1, 2, 3], np.s_[:, np.int64(1)], np.s_[2::-1, None, :2]),
    *([3, 0, -1], np.s_[:, [[0, 1], [4, 4]]], np.s_[[0, 1], :, [5, 2]], np.s_[:, [0, 1], [5, 2]], np.s_[1, :, [0, 2]]),
    *(np.s_[1:, None, [2], 3], np.s_[:, [0, 1], ..., [5, 2]], np.s_[[[0], [2]], [1, 3]], []),
    *(np.array([True, False, True, True]), np.s_[..., sample(5, 6) > 0]),
]


def test_indexing():
    agrees_with_numpy(lambda x: [x[index] for index in INDICES], sample(4, 5, 6))


@pytest.mark.parametrize("trailing", [1, 9])
def test_assignment(trailing):
    def function(x, source):
        results = [x.copy() for _ in INDICES]
        for result, index in zip(results, INDICES, strict=True):
            shape = np.empty(x.shape)[index].shape[::-1][:trailing][::-1]
            result[index] = source[: int(np.prod(shape))].reshape(shape)
        return results

    agrees_with_numpy(function, sample(4, 5, 6), sample(200, dtype="float64"))


def test_traced_indices_and_masks():
    def function(x, rows):
        scattered, masked = x.copy(), x.copy()
        scattered[rows, 1:] = x[:4, :2] * 10
        masked[x < 0] = 9
        masked[x[:, 0] > 0] = x[0]
        return x[rows], x[rows, rows % 3], x[rows[0]], np.asarray(sample(6), like=x)[rows], scattered, masked

    agrees_with_numpy(function, sample(6, 3), np.array([5, -6, 2, 5]))


def test_a_traced_mask_beside_other_entries():
    def function(x):
        rows, columns = x[:, 0, 0] > 0, x[0, 0] > 0
        indices = [(x > 0,), (rows, ...), (..., columns), (rows, 2), (1, slice(1, 3), columns), (None, rows, ..., 0)]
        results = [x.copy() for _ in indices]
        for result, index in zip(results, indices, strict=True):
            result[index] = x[0, 0, :1]
        x[:, x[0, :, 0] > 0, 1:] = [1, 2, 3, 4, 5]
        return x, results

    agrees_with_numpy(function, sample(4, 5, 6))


def test_slice_assignment_leaves_other_dimensions_split():
    def function(a, b):
        a[:, 1:3] = b
        return a

    assert collectives(specc.jit(rows_split(function), mesh={"dp": 4}), sample(8, 5), sample(8, 2)) == []


def test_writes_go_through_views():
    def function(a, b):
        alias, row, copy, corner = a, a[2], a.copy(), a[0, 0]
        a[1:3, ::] = b
        a[0][1] = 5
        a[1:] += a[:-1]
        row *= 2
        corner += 1
        cell = a[3, 2, ...]
        cell += 4
        np.split(a, 2)[1][...] -= 3
        flat = (a + 1).reshape(-1)
        flat += 1
        return a, alias, row, copy, corner, flat

    agrees_with_numpy(function, sample(4, 3), sample(2, 3))


def test_a_result_is_not_the_callers_array():
    x = sample(3)
    specc.jit(lambda x: x)(x)[0] = 9
    assert_same(x, sample(3))


def test_a_write_that_cannot_be_followed_is_refused():
    def function(a):
        a.T[0] = 1  # through a transpose
        return a

    with pytest.raises(specc.SpeccError, match=line_of("# through a transpose", __file__) + "\n.*copy"):
        specc.jit(function)(sample(2, 2))


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda x: x + np.ones(5), ValueError, "broadcast"),
        (lambda x: x[4], IndexError, "out of bounds"),
        (lambda x: x[[0, 4]], IndexError, "out of bounds"),
        (lambda x: x[x], IndexError, "integer"),
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda x: x.reshape(5), ValueError, "cannot reshape"),
        (lambda x: operator.setitem(x, 0, np.ones(2)), ValueError, "broadcast"),
        (lambda x: operator.iadd(x.astype(int), 0.5), TypeError, "float64"),
        (lambda x: x.sum(where=x > 0), specc.SpeccError, "numpy.sum with `where`"),
        (lambda x: x.ravel("F"), specc.SpeccError, "another order"),
        (lambda x: x.astype(int, casting="safe"), TypeError, "safe"),
        (lambda x: x[:0].argmax(0), ValueError, "empty"),
        (lambda x: operator.setitem(x, x[0] > 0, 1), IndexError, "mask"),
        (lambda x: {x}, specc.SpeccError, "set cannot carry"),
        (lambda x: (row for row in x), specc.SpeccError, "generator cannot carry"),
        (lambda x: x * 1j, TypeError, "complex"),
        (lambda x: x @ x, specc.SpeccError, r"test_numpy.py:\d+: .*MatMul"),
        (lambda x: x[x > 0], specc.SpeccError, "numpy.where"),
        (lambda x: np.linalg.svd(x), specc.SpeccError, "numpy.linalg.svd cannot run(.|\n)*host_call"),
        (lambda x: np.add.reduce(x), specc.SpeccError, "add.reduce cannot run"),
        (lambda x: np.asarray(x), specc.SpeccError, "host_call"),
        (lambda x: range(x.argmax()), specc.SpeccError, "plain Python value"),
        (lambda x: operator.iadd(np.zeros(3), x), specc.SpeccError, r"a = a \+ b"),
        (lambda x: np.arctan(x.astype(float)), specc.SpeccError, "no Atan for float64"),
        (lambda x: specc.ops.non_zero(x), specc.SpeccError, "depends on values"),
    ],
)
def test_errors(function, error, text):
    with pytest.raises(error, match=text):
        specc.jit(function)(sample(4, 3))
