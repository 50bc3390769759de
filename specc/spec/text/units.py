"""Amounts of memory as people write them."""

import math
import re
from decimal import Decimal

from specc.errors import UsageError

_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
_PREFIXES = "kmgt"


def parse_bytes(amount: str | float) -> int:
    """`8GB` is 8 * 1000**3 bytes and `8GiB` is 8 * 1024**3. A bare number counts bytes."""
    count = 0
    if isinstance(amount, str):
        if found := _AMOUNT.fullmatch(amount.strip()):
            number, prefix, binary = found.groups()
            power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
            count = int(Decimal(number) * (1024 if binary else 1000) ** power)
    elif not isinstance(amount, bool) and math.isfinite(amount):
        count = int(amount)
    if count < 1:
        raise UsageError(f"{amount!r} is not an amount of memory", "write it as 8GB, 8GiB, 512MiB or a number of bytes")
    return count
