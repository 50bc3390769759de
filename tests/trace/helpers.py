import copy

import numpy as np

import specc
from specc.trace.trees import leaves


def sample(*shape, dtype="float32", seed=0):
    """Mixed signs; integers have ties and zeros too."""
    random = np.random.default_rng([seed, *shape])
    return (random.normal(size=shape) if np.dtype(dtype).kind == "f" else random.integers(-4, 5, shape)).astype(dtype)


def assert_same(actual, expected, tolerance=2e-5):
    assert [path for path, _ in leaves(actual)] == [path for path, _ in leaves(expected)]
    for (path, got), (_, wanted) in zip(leaves(actual), leaves(expected), strict=True):
        if not isinstance(wanted, np.ndarray | np.generic):
            assert got == wanted, path
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, np.asarray(wanted), tolerance, tolerance, err_msg=path, strict=True)
        else:
            np.testing.assert_array_equal(got, np.asarray(wanted), path, strict=True)


def rows_split(function):
    """`function`, with the first dimension of each array argument split over `dp`."""

    def split(*args, **kwargs):
        def rows(x):
            return specc.constrain(x, ["dp", *[None] * (x.ndim - 1)]) if getattr(x, "ndim", 0) else x

        return function(*map(rows, args), **kwargs)

    return split


def agrees_with_numpy(function, *args, **kwargs):
    """In its result and in what it leaves in its arguments: on one device, and sharded on a mesh with a spare axis."""
    with np.errstate(all="ignore"):
        expected = function(*(written := copy.deepcopy(args)), **kwargs)
    for compiled in (specc.jit(function), specc.jit(rows_split(function), mesh={"dp": 2, "spare": 2})):
        assert_same(compiled(*(own := copy.deepcopy(args)), **kwargs), expected)
        assert_same(own, written)


def collectives(function, *args):
    return [each.op for each in function.check(*args).collectives]


def line_of(text, file):
    """The place of the first line of a test's file that ends in `text`."""
    with open(file) as lines:  # noqa: PTH123
        number = next(number for number, line in enumerate(lines, 1) if line.rstrip().endswith(text))
    return f"{file.rpartition('/')[2]}:{number}"
