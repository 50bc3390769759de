"""Hardware profiles: the built-in ones, and the files that `specc calibrate` writes."""

import dataclasses
import json
import math
import os
import re
from pathlib import Path

from specc.cost.hardware import Hardware, Link
from specc.errors import SpeccError, UsageError, nearest
from specc.files import PathLike
from specc.spec.limits import MOST_BYTES
from specc.spec.text.document import parse
from specc.spec.text.item import Item
from specc.spec.text.units import parse_bytes

FORMAT = 1

_GIB = 1 << 30
_CUBE_FLOPS = 2 * 16**3  # each cycle, a cube core multiplies two 16 x 16 matrices of float16
_VECTOR_LANES = 128
# Assumptions: the share of the peak that kernels reach, float32's share of float16's, and the cycles of one exp.
_ATTAINED, _FLOAT32_SHARE, _FUNCTION_CYCLES = 0.6, 0.25, 8
_ROCE = Link(20e-6, 12e9)

_PLATFORM_FILES = "CANN 8.1.RC1's data/platform_config"


def _ascend(name: str, cores: int, megahertz: int, ddr_rate: int, memory: int, link: Link) -> Hardware:
    """`ddr_rate` is taken to be the bytes that one core reads in a cycle."""
    cycles = cores * megahertz * 1e6
    return Hardware(
        name=name,
        source=f"cores, clock, cube size and ddr_rate: {_PLATFORM_FILES}/{name}.ini. The memory is within that "
        "file's, where it gives one. All else is assumed, and nothing was measured on the chip.",
        memory=memory * _GIB,
        devices_per_host=8,
        matrix_flops=cycles * _CUBE_FLOPS * _ATTAINED * _FLOAT32_SHARE,
        matrix_flops_16bit=cycles * _CUBE_FLOPS * _ATTAINED,
        functions_per_second=cycles * _VECTOR_LANES / _FUNCTION_CYCLES,
        memory_bandwidth=cycles * ddr_rate,
        kernel_seconds=3e-6,
        segment_seconds=30e-6,
        inside_host=link,
        between_hosts=_ROCE,
    )


_PCIE, _FIRST_HCCS, _HCCS = Link(15e-6, 10e9), Link(10e-6, 25e9), Link(5e-6, 50e9)

BUILT_IN = {
    f"Ascend{part}": _ascend(f"Ascend{part}", cores, megahertz, ddr_rate, gibibytes, link)
    for parts, cores, megahertz, ddr_rate, gibibytes, link in (
        ("310", 2, 680, 67, 8, _PCIE),
        ("310B1 310B2 310B3", 1, 1224, 17, 24, _PCIE),
        ("310B4", 1, 500, 8, 24, _PCIE),
        ("310P1", 10, 1060, 17, 21, _PCIE),
        ("310P3", 8, 1060, 17, 21, _PCIE),
        ("310P5", 8, 800, 17, 21, _PCIE),
        ("310P7", 8, 550, 17, 21, _PCIE),
        ("910A", 32, 1000, 32, 32, _FIRST_HCCS),
        ("910B", 30, 900, 32, 32, _FIRST_HCCS),
        ("910ProA", 32, 1100, 32, 32, _FIRST_HCCS),
        ("910ProB", 30, 1150, 32, 32, _FIRST_HCCS),
        ("910PremiumA", 32, 1220, 32, 32, _FIRST_HCCS),
        ("910B1 910_9391 910_9392", 24, 1850, 32, 64, _HCCS),
        ("910B2 910B2C 910_9381 910_9382", 24, 1800, 32, 64, _HCCS),
        ("910B3 910_9372", 20, 1800, 32, 64, _HCCS),
        ("910B4 910B4-1 910_9362", 20, 1500, 32, 32, _HCCS),
    )
    for part in parts.split()
}
DEFAULT = BUILT_IN["Ascend910B3"]

_RATES = ("matrix_flops", "matrix_flops_16bit", "functions_per_second", "memory_bandwidth")
_DELAYS = ("kernel_seconds", "segment_seconds")
_LINKS = ("inside_host", "between_hosts")
_LARGEST = 1e24


def hardware_named(name: PathLike | None, soc: str | None = None) -> Hardware:
    """Gives a built-in profile or a file's. With no `name` it is that of the chip `soc`."""
    if name is None:
        return _profile_of(soc or "")
    if found := next((each for each in BUILT_IN.values() if each.name.lower() == os.fspath(name).lower()), None):
        return found
    try:
        with Path(name).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SpeccError(
            f"cannot read the hardware profile: {getattr(error, 'strerror', error)}",
            f"give a file that `specc calibrate` wrote, or a chip's name; {nearest(os.fspath(name), BUILT_IN)}",
            place=str(name),
        ) from None
    return read_profile(parse(content, str(name)))


def _profile_of(soc: str) -> Hardware:
    """An unknown chip counts as the smallest of its series, such as the 310P, or else as the default."""
    series = re.match(r"Ascend(310[BP]|910B(?=\d)|910_93)", soc)
    relatives = [it for it in BUILT_IN.values() if series and re.match(rf"{series[0]}\d", it.name)]
    return BUILT_IN.get(soc) or min(relatives, key=lambda it: it.memory, default=DEFAULT)


def profile_data(hardware: Hardware) -> dict[str, object]:
    links = {key: getattr(hardware, key)._asdict() for key in _LINKS}
    return {"format": FORMAT, **dataclasses.asdict(hardware), **links}


def profile_text(hardware: Hardware) -> str:
    return json.dumps(profile_data(hardware), indent=2) + "\n"


def read_profile(item: Item) -> Hardware:
    given = item.entries("a hardware profile", "{format: 1, name: ...}")
    if "format" in given and (found := given["format"].number("`format`")) > FORMAT:
        raise SpeccError(f"this profile has format {found}, newer than {FORMAT}", "upgrade specc", place=item.place)
    given = _entries(
        item, "a hardware profile", [*profile_data(DEFAULT), "probe"], optional=("format", "source", "probe")
    )
    try:
        memory = parse_bytes(given["memory"].name("`memory`"))
    except UsageError as error:
        raise SpeccError(error.message, *error.details, place=given["memory"].place) from None
    inside_host, between_hosts = (_link(given[key], key) for key in _LINKS)
    return Hardware(
        name=given["name"].name("`name`"),
        source=given["source"].name("`source`") if "source" in given and not given["source"].is_null else "",
        memory=memory,
        devices_per_host=given["devices_per_host"].number("`devices_per_host`"),
        inside_host=inside_host,
        between_hosts=between_hosts,
        **{key: _figure(given[key], key, least=1) for key in _RATES},
        **{key: _figure(given[key], key, least=0) for key in _DELAYS},
    )


def _entries(item: Item, what: str, keys: list[str], optional: tuple[str, ...] = ()) -> dict[str, Item]:
    given = item.entries(what, f"{{{keys[0]}: ...}}")
    item.check_keys(what, keys)
    if missing := [key for key in keys if key not in given and key not in optional]:
        raise SpeccError(f"{what} needs {', '.join(f'`{key}`' for key in missing)}", place=item.place)
    return given


def _link(item: Item, key: str) -> Link:
    given = _entries(item, f"`{key}`", list(Link._fields))
    return Link(_figure(given["latency"], "latency", least=0), _figure(given["bandwidth"], "bandwidth", least=1))


def _figure(item: Item, key: str, least: float) -> float:
    try:
        number = float(item.value) if isinstance(item.value, str) else math.nan
    except ValueError:
        number = math.nan
    if not least <= number <= _LARGEST:
        raise item.unexpected(f"`{key}`", f"a number from {least} to {_LARGEST:g}")
    return number
