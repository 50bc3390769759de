"""Small graphs with what ordinary files contain."""

import numpy as np
import pytest

import specc
from tests.sharding import BLANK, model, shard, split, values


def test_a_symbolic_batch_survives_windows_resizing_and_slices():
    source = model(
        """g (float[N,2,H,W] x) => (float[?,?,?,?] y) {
            c = Conv<strides=[2,2]>(x, k)  r = Resize(c, , scales)  p = MaxPool<kernel_shape=[2,2], ceil_mode=1>(r)
            s = Slice(p, starts, ends)  shape = Shape(s)  f = Flatten(s)  y = Reshape(f, shape) }""",
        k=(2, 2, 3, 3),
        scales=np.float32([1, 1, 2, 1.5]),
        starts=np.int32([0, 0, 1]),
        ends=np.int32([10**9, 2, -1]),
    )
    assert shard(source, [{"x": values((2, 2, 9, 8))}, {"x": values((6, 2, 7, 13))}], dp=2).collectives == {}


def test_predicted_memory_follows_the_formulas():
    source = model("g (float[1,1,h,w] x) => (float[?,?,?,?] y) { y = MaxPool<kernel_shape=[8,8], strides=[8,8]>(x) }")
    assert specc.check(source, devices=1).predicted.memory_bytes == 4 * (64 * 64 + 8 * 8)


def test_a_slice_with_int32_operands_on_a_split_dimension():
    source = model("g (float[4,8] x) => (float[4,6] y) { y = Slice(x, s, e) }", s=np.int32([0, 1]), e=np.int32([4, 7]))
    assert split(source, 2, x=["d", None]).collectives == {}


def test_what_an_all_to_all_requires_is_known():
    source = model("g (float[N,3] x) => (float[n] y) { y = Reshape(x, flat) }", flat=[-1])
    assert split(source, 3, {"x": values((6, 3))}, x=[None, "d"], y=["d"]).plan.requires == {"N": 3}


@pytest.mark.parametrize("shape", [(3, 0), (0, 2), (0, 0), (3, 2)])
def test_empty_tensors_are_reshaped_without_allowzero(shape):
    source = model("g (float[A,B] x) => (float[?] y) { f = Reshape(x, flat)  y = Neg(f) }", opset=11, flat=[-1])
    assert split(source, 3, {"x": values((shape[0], 3 * shape[1]))}, BLANK, x=[None, "d"], y=["d"]).collectives


def test_two_cuts_of_a_dimension_of_one_on_a_chip_with_few_collectives():
    source = model("g (float[2,1,7] x) => (float[1,7] y) { y = ReduceSum<keepdims=0>(x, first) }", first=[0])
    spec = {"mesh": {"a": 2, "b": 2, "c": 2}, "tensors": {"x": ["a", "c", "b"], "y": ["b", "?"]}}
    assert "AllToAllV" not in shard(source, spec=spec, soc="Ascend310P3").collectives


def test_a_length_is_read_from_a_tensor_of_an_earlier_stage():
    source = model(
        """g (float[N] x) => (float[?] y) {
            found = NonZero(x)  n = Size(found)  count = Range(zero, n, one)  y = Cast<to=1>(count) }""",
        zero=0,
        one=1,
    )
    spec = {"mesh": {"pp": 2}, "nodes": {"found": {"stage": 0}, "count": {"stage": 1}}}
    assert shard(source, {"x": np.float32([1, 0, 2, 3])}, spec=spec).collectives.keys() <= {"Send", "Recv"}


def test_stages_are_not_cut_where_a_sequence_is_live():
    source = model(
        """g (float[N,4] x) => (float[N,4] y) { c = MatMul(x, w)  s = SplitToSequence<axis=1>(c, two)
            a = SequenceAt(s, zero)  d = MatMul(a, u)  e = MatMul(d, v)  b = SequenceAt(s, one)
            y = Concat<axis=1>(e, b) }""",
        w=(4, 4),
        u=(2, 16),
        v=(16, 2),
        zero=0,
        one=1,
        two=2,
    )
    assert len(shard(source, {"x": values((2, 4))}, pp=3).ranks) == 3


def test_an_empty_image_takes_no_halo():
    source = model("g (float[0,1,8] x) => (float[0,1,8] y) { y = Conv<pads=[1,1]>(x, k) }", k=(1, 1, 3))
    assert split(source, 2, x=[None, None, "d"]).collectives == {}


def test_an_empty_operand_of_concat_tells_no_length():
    source = model("g (float[N,2] x) => (int64[2] y) { c = Concat<axis=1>(x, none)  y = Shape(c) }", none=(4, 0))
    assert shard(source, {"x": values((6, 2))}, dp=2).ranks


def test_a_rank_with_an_empty_piece_learns_a_length_in_a_later_stage():
    source = model("g (float[N] x) => (int64[1,?] y) { found = NonZero(x)  y = Neg(found) }")
    tensors = {"found": ["d", None], "y": [None, None]}
    spec = {"mesh": {"pp": 2, "d": 2}, "tensors": tensors, "nodes": {"found": {"stage": 0}, "y": {"stage": 1}}}
    assert len(shard(source, {"x": np.float32([1, 0, 2])}, spec=spec).ranks) == 4
