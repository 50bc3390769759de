import pytest

from specc.errors import UndecidableError
from specc.layout.size import at_least, can_divide, evaluate, floor_divide, maximum, minimum, quotient, symbol

batch, seq, past = symbol("batch"), symbol("seq"), symbol("past")


def test_equal_polynomials_are_equal_values():
    assert (past + seq) * batch - batch * past == seq * batch
    assert hash(seq * batch * 2) == hash(2 * batch * seq)
    assert seq + 3 - seq == 3


def test_exact_division():
    assert quotient(batch * 12 * (past + seq), past + seq) == 12 * batch
    assert quotient(batch, seq) is None
    assert quotient(7, 2) is None
    assert quotient(7, 0) is None
    assert str(quotient(batch, 2)) == "batch/2"


def test_only_inputs_can_be_required_to_divide():
    assert can_divide(2, batch)
    assert can_divide(2, past + seq)
    assert not can_divide(2, seq + 1)
    assert not can_divide(2, symbol("found", "opaque"))
    assert not can_divide(2, minimum(seq, 512))


def test_comparisons_hold_only_where_certain():
    assert at_least(past + seq, seq)
    assert at_least(seq, minimum(seq, 512))
    assert not at_least(seq, 1)
    assert maximum(past + seq, past) == past + seq
    with pytest.raises(UndecidableError):
        minimum(seq - 1, 4)


def test_evaluation():
    size = floor_divide(seq + 1, 2) * batch + minimum(seq, 4)
    assert evaluate(size, {"seq": 7, "batch": 3}) == 16
