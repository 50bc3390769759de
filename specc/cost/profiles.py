"""Hardware profiles: the built-in ones, and the files that `specc calibrate` writes."""

import dataclasses
import json
import math
import os
from pathlib import Path

from specc.cost.hardware import Hardware, Link
from specc.errors import SpeccError, UsageError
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

_RUNTIME = "hicann/runtime at d8beaaf0, src/platform/platform_config"
_GE = "hicann/ge at ffdcbc9f, tests/engines/nn_engine/config/data/platform_config"


def _ascend(name: str, folder: str, cores: int, megahertz: int, ddr_rate: int, memory: int, link: Link) -> Hardware:
    """`ddr_rate` is taken to be the bytes that one core reads in a cycle."""
    cycles = cores * megahertz * 1e6
    known = (
        "cores, clock, cube size, ddr_rate and memory" if folder == _RUNTIME else "cores, clock, cube size, ddr_rate"
    )
    return Hardware(
        name=name,
        source=f"{known}: {folder}/{name}.ini. All else is assumed, and nothing was measured on the chip.",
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


BUILT_IN = {
    hardware.name: hardware
    for hardware in (
        _ascend("Ascend310P3", _GE, cores=8, megahertz=1060, ddr_rate=17, memory=21, link=Link(15e-6, 10e9)),
        _ascend("Ascend910A", _GE, cores=32, megahertz=1000, ddr_rate=32, memory=32, link=Link(10e-6, 25e9)),
        _ascend("Ascend910B1", _GE, cores=24, megahertz=1850, ddr_rate=32, memory=64, link=Link(5e-6, 50e9)),
        _ascend("Ascend910B3", _RUNTIME, cores=20, megahertz=1800, ddr_rate=32, memory=64, link=Link(5e-6, 50e9)),
    )
}
DEFAULT = BUILT_IN["Ascend910B3"]

_RATES = ("matrix_flops", "matrix_flops_16bit", "functions_per_second", "memory_bandwidth")
_DELAYS = ("kernel_seconds", "segment_seconds")
_LINKS = ("inside_host", "between_hosts")
_LARGEST = 1e24


def hardware_named(name: PathLike | None, soc: str | None = None) -> Hardware:
    """A built-in profile or a file. With neither, that of the chip `soc` if there is one."""
    if name is None:
        return BUILT_IN.get(soc or "", DEFAULT)
    if found := next((each for each in BUILT_IN.values() if each.name.lower() == os.fspath(name).lower()), None):
        return found
    try:
        with Path(name).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SpeccError(
            f"cannot read the hardware profile: {getattr(error, 'strerror', error)}",
            f"give a file that `specc calibrate` wrote, or one of {', '.join(BUILT_IN)}",
            place=str(name),
        ) from None
    return read_profile(parse(content, str(name)))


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
