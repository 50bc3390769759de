"""The operators that ATC parses, from operators.json."""

import json
from functools import cache
from importlib import resources
from typing import Any

from specc.ir.huawei import HUAWEI
from specc.ir.schema import schema_of
from specc.passes.rewrite import UnsupportedError

OPSETS = range(11, 19)


def parsed_opsets(op: str, domain: str = "") -> list[int]:
    """ATC looks a parser up by the model's exact opset, with no fallback."""
    if not domain and op in HUAWEI:
        return list(range(OPSETS[0], HUAWEI[op].newest_opset + 1))
    return [] if domain else list(_table().get(op, {}).get("opsets", []))


def kernel_types(op: str, family: str) -> list[str] | None:
    """The types of first operand that have an AI Core kernel, where that is known."""
    types = _table().get(op, {}).get("kernels", {}).get(family)
    return str(types).split() if types else None


@cache
def _table() -> dict[str, Any]:
    return dict(json.loads(resources.files(__package__).joinpath("operators.json").read_bytes())["operators"])


def no_parser(op: str, domain: str, opset: int) -> UnsupportedError:
    if others := [other for other in parsed_opsets(op, domain) if op in HUAWEI or schema_of(op, other)]:
        return UnsupportedError(f"needs {op}, which ATC does not parse in opset {opset}", f"try --opset {others[-1]}")
    return UnsupportedError(f"needs {op}, for which ATC has no parser")
