import ml_dtypes
import numpy as np
import pytest

from specc.verification.equal import default_tolerance, gap
from tests.runtime.bundles import model

f = np.float32


@pytest.mark.parametrize(
    ("got", "want", "cause"),
    [
        (f([100.005, 0.005]), f([100, 0]), ""),
        (f([100, 0.02]), f([100, 0]), "off by 0.0002 of the largest reference value; at [1] it has 0.02 for 0.0"),
        (f([5e-5]), f([0]), ""),
        (f([2e-4]), f([0]), "off by 0.0002"),
        (f([np.nan, -np.inf, -3.4e38, 1]), f([np.nan, -np.inf, -3.4e38, 1]), ""),
        (f([-3.4e38, 1.1]), f([-3.4e38, 1]), "off by 0.1"),
        (f([np.nan]), f([1]), "out of place"),
        (f([1]), f([np.nan]), "out of place"),
        (f([np.inf]), f([-np.inf]), "out of place"),
        (f([-np.inf]), f([-3.4e38]), "out of place"),
        (f([[1]]), f([1]), "float32 [1,1], not float32 [1]"),
        (np.float64([1]), f([1]), "float64 [1], not float32 [1]"),
        (np.int64([2**60 + 1]), np.int64([2**60]), "1 of 1 elements differ"),
        (np.array(True), np.array(False), "1 of 1 elements differ"),
        (np.array([1.5], ml_dtypes.bfloat16), np.array([1], ml_dtypes.bfloat16), "off by 0.5"),
        (f([]), f([]), ""),
        ([f([1]), f([3])], [f([1]), f([2])], "off by 0.5"),
        ([f([1])], [f([1]), f([2])], "a sequence of 1, not a sequence of 2"),
        (None, f([1]), "empty, not float32"),
        (None, None, ""),
    ],
)
def test_gap(got, want, cause):
    found = gap(got, want, 1e-4).cause
    assert cause in found if cause else not found


def test_16_bit_floats_anywhere_widen_the_tolerance():
    graph = "g (float[2] x) => (float[2] y) {{ t = Cast<to={}>(x)  y = Cast<to=1>(t) }}"
    assert [default_tolerance(model(graph.format(dtype))) for dtype in (11, 10, 16)] == [1e-4, 1e-2, 1e-2]
