import pytest

from specc.ascend.chips.socs import collectives_of, family_of
from specc.errors import SpeccError, SpeccWarning, UsageError

RINGS = {"AllReduce", "AllGather", "ReduceScatter"}
ALL_TO_ALL = {"AllToAll", "AllToAllV"}
EVERYTHING = RINGS | ALL_TO_ALL | {"Send", "Recv"}


@pytest.mark.parametrize(
    ("soc", "devices", "expected"),
    [
        ("Ascend910B3", 64, EVERYTHING),
        ("Ascend910_9391", 16, EVERYTHING),
        ("Ascend910B", 4, EVERYTHING),
        ("Ascend910B", 8, EVERYTHING - ALL_TO_ALL),
        ("Ascend310P3", 4, RINGS | ALL_TO_ALL),
        ("Ascend310P3", 8, RINGS),
        ("Ascend310B4", 1, set()),
    ],
)
def test_collectives_depend_on_the_chip_and_the_size_of_the_job(soc, devices, expected):
    assert collectives_of(soc, devices) == expected


@pytest.mark.parametrize(
    ("soc", "devices", "expected"),
    [("Ascend310P3", 64, "32 at most"), ("Ascend310B4", 2, "1 at most"), ("Ascend910A", 3, "1, 2, 4 or 8")],
)
def test_a_job_of_a_size_that_the_chip_lacks_is_refused(soc, devices, expected):
    with pytest.raises(SpeccError, match=expected):
        collectives_of(soc, devices)


def test_a_bare_910b_is_of_the_first_generation():
    assert (family_of("Ascend910B").key, family_of("Ascend910B4-1").key) == ("ascend910", "ascend910b")


def test_an_unknown_chip_is_only_a_warning():
    with pytest.warns(SpeccWarning, match="Ascend950PR"):
        assert collectives_of("Ascend950PR", 8) == EVERYTHING


@pytest.mark.parametrize("soc", ["ascend910b3", "910B3", "Ascend910B3; ls"])
def test_a_misspelt_chip_is_refused_with_its_spelling(soc):
    with pytest.raises(UsageError, match='Ascend910B3"'):
        collectives_of(soc, 2)


def test_only_the_chips_before_the_a2_saturate():
    old = ["Ascend310", "Ascend310B4", "Ascend310P3", "Ascend910A", "Ascend910B", "Ascend910ProB"]
    assert [soc for soc in [*old, "Ascend910B3", "Ascend910_9391", "Ascend950"] if family_of(soc).saturates] == old
