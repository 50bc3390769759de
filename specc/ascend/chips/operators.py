"""The operators that ATC parses, and the kernels that each chip has for them, from operators.json."""

import json
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from specc.ascend.device.libraries import ACL_TYPES
from specc.errors import UnsupportedError
from specc.ir.infer.huawei import HUAWEI
from specc.ir.schema import schema_of

OPSETS = range(11, 19)


def parsed_opsets(op: str, domain: str = "") -> list[int]:
    """ATC looks a parser up by the model's exact opset, with no fallback."""
    if not domain and op in HUAWEI:
        return list(range(OPSETS[0], HUAWEI[op].newest_opset + 1))
    return [] if domain else list(_table().get(op, {}).get("opsets", []))


class Kernels(NamedTuple):
    """The types of first operand for which a chip has a kernel."""

    ai_core: frozenset[str]
    ai_cpu: frozenset[str]


@cache
def kernels_of(op: str, rank: int, family: str) -> Kernels | None:
    """Gives `None` where CANN's tables do not say. `rank` is that of the first operand."""
    entry = _table().get(op, {})
    entry = entry.get("3d", entry) if rank == 5 else entry
    for families, types in entry.get("ai_core", {}).items():
        if family.removeprefix("ascend") in families.split():
            slow = ACL_TYPES if entry["ai_cpu"] == "any" else entry["ai_cpu"].split()
            return Kernels(frozenset(types.split()), frozenset(slow))
    return None


@cache
def _table() -> dict[str, Any]:
    return dict(json.loads(resources.files(__package__).joinpath("operators.json").read_bytes())["operators"])


def no_parser(op: str, domain: str, opset: int) -> UnsupportedError:
    if others := [other for other in parsed_opsets(op, domain) if op in HUAWEI or schema_of(op, other)]:
        return UnsupportedError(f"needs {op}, which ATC does not parse in opset {opset}", f"try --opset {others[-1]}")
    return UnsupportedError(f"needs {op}, for which ATC has no parser")
