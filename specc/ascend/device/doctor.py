"""Finding which parts of CANN, NPUs and MPI are installed, for `specc doctor`."""

from collections.abc import Callable
from typing import NamedTuple

from specc.ascend.atc.cann import find_atc
from specc.ascend.device.libraries import acl, hccl, soc_name
from specc.ascend.device.memory import device_count
from specc.errors import OutsideError
from specc.runtime.backends.launch import mpiexec
from specc.runtime.backends.shared import kernel


class Component(NamedTuple):
    """One thing that building or running a package needs, and whether it was found."""

    name: str
    needed_for: str
    found: bool
    detail: str  # what was found, or why not and what to do


def examine() -> list[Component]:
    return [
        _part("atc", "building a package", _atc),
        _part("ACL", "running on NPUs", lambda: acl().path),
        _part("NPUs", "running on NPUs", _npus),
        _part("HCCL", "running on several NPUs", lambda: hccl().path),
        _part("MPI", "running one process a rank", mpiexec),
        _part("sums", "faster ranks on the CPUs of one host", _shared_sums),
    ]


def _part(name: str, needed_for: str, look: Callable[[], str]) -> Component:
    try:
        return Component(name, needed_for, True, look())
    except OutsideError as error:
        return Component(name, needed_for, False, "; ".join([error.message, *error.details]))


def _atc() -> str:
    if (atc := find_atc()) is None:
        raise OutsideError("not on the PATH", "install the CANN toolkit and source its set_env.sh")
    return f"{atc.path}, version {atc.version or 'unknown'}"


def _shared_sums() -> str:
    if not kernel.IS_BUILT:
        raise OutsideError(
            "the operator was not built", "install a C compiler and Python's headers, and then specc again"
        )
    return str(kernel.native.__file__)


def _npus() -> str:
    try:
        acl()
    except OutsideError:
        raise OutsideError("they cannot be counted without ACL") from None
    if not (count := device_count()):
        raise OutsideError("ACL sees none", "check the driver with npu-smi info")
    return f"{count} x {soc_name() or 'an unnamed chip'}"
