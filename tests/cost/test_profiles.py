import dataclasses
import json

import pytest

import specc
from specc.cli import main
from specc.cost.hardware import Work
from specc.cost.profiles import BUILT_IN, DEFAULT, hardware_named, profile_data, profile_text
from specc.measure.calibrate import _compute_figures, _groups, link_of
from tests.strategy.helpers import SLOW, mlp


@pytest.mark.parametrize("hardware", BUILT_IN.values(), ids=BUILT_IN)
def test_a_profile_reads_back(tmp_path, hardware):
    (tmp_path / "profile.json").write_text(profile_text(hardware))
    assert hardware_named(tmp_path / "profile.json") == hardware == hardware_named(hardware.name.lower())
    assert ".ini" in hardware.source and "assumed" in hardware.source


def test_the_chip_chooses_the_profile_unless_one_is_given():
    assert hardware_named(None, "Ascend310P3").name == "Ascend310P3"
    assert hardware_named("Ascend910A", "Ascend310P3").name == "Ascend910A"
    assert [hardware_named(None, soc).name for soc in ("Ascend310P9", "Ascend910B5")] == ["Ascend310P1", "Ascend910B4"]
    assert hardware_named(None, "Ascend950") == hardware_named(None) == DEFAULT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2, "new": 1}, "format 2, newer than 1"),
        ({"matrix_flop": 1}, 'nearest: "matrix_flops"'),
        ({"memory_bandwidth": 0}, r"profile.json:\d+: `memory_bandwidth` must be a number from 1"),
        ({"kernel_seconds": "nan"}, "`kernel_seconds` must be a number from 0"),
        ({"matrix_flops": [1]}, "not a list"),
        ({"memory": "much"}, "is not an amount of memory"),
        ({"devices_per_host": 0}, "at least 1"),
        ({"inside_host": {"latency": 0}}, "`inside_host` needs `bandwidth`"),
    ],
)
def test_a_wrong_profile_is_refused(tmp_path, changes, message):
    (tmp_path / "profile.json").write_text(json.dumps(profile_data(DEFAULT) | changes, indent=1))
    with pytest.raises(specc.SpeccError, match=message) as raised:
        hardware_named(tmp_path / "profile.json")
    assert raised.value.exit_status == 1


def test_calibration_recovers_the_figures_that_made_its_times():
    known, elements, weights = dataclasses.replace(SLOW, matrix_flops_16bit=3e7), 512 * 768, 768 * 768
    works = {
        "segment": Work(1),
        "kernels": Work(200),
        "copies": Work(6, bytes=6 * 8 * elements),
        "functions": Work(6, functions=6 * elements, bytes=6 * 8 * elements),
        "products": Work(6, matrix_flops=12 * elements * 768, bytes=6 * 4 * (2 * elements + weights)),
        "narrow products": Work(6, matrix_flops_16bit=12 * elements * 768, bytes=6 * 2 * (2 * elements + weights)),
    }
    figures = _compute_figures(
        {name: known.segment_seconds + known.compute_seconds(work) for name, work in works.items()}
    )
    assert figures == pytest.approx({name: getattr(known, name) for name in figures})
    link = known.inside_host
    small, large = (known.transfer_seconds("AllReduce", 4, n, link) - known.segment_seconds for n in (0, 6 * elements))
    assert link_of(small, large, 4) == pytest.approx(link)


def test_links_are_measured_inside_and_between_hosts():
    assert _groups(["a", "a", "b", "b"], 3) == {"inside hosts": (2, 3), "between hosts": (1, 3)}
    assert _groups(["a", "b"], 0) == {"between hosts": (0, 1)}
    assert _groups(["a"], 0) == {}


@pytest.mark.parametrize("devices", [1, 2])
def test_calibrate_writes_a_profile_that_plans_can_use(tmp_path, devices):
    if devices > 1:
        pytest.importorskip("mpi4py")
    assert main(["calibrate", "--devices", str(devices), "--threads", "1", "-o", str(tmp_path / "here.json")]) == 0
    hardware = hardware_named(tmp_path / "here.json")
    assert hardware.devices_per_host == devices
    assert ("no link inside hosts" in hardware.source) == (devices == 1)
    assert specc.check(mlp(1), tp=2, hardware=tmp_path / "here.json").predicted.hardware == hardware.name
