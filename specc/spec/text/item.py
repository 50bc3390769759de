"""A parsed spec file: values that know where they were written.

Scalars stay text until the reader knows what it wants, so an axis called `no` or a node called `1.10` keeps its name.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specc.errors import Faults, SpeccError, nearest, printable
from specc.spec.limits import DEEPEST, LARGEST_NUMBER, MOST_VALUES

NULLS = frozenset(["", "~", "null", "Null", "NULL", "None", "none", "NONE"])
_WHOLE_NUMBER = re.compile(r"\s*([+-]?\d{1,30}(?:_\d{3})*)(?:\.0*)?\s*")
_LONGEST_SHOWN = 80


@dataclass(frozen=True, slots=True)
class Item:
    """A value of a spec file, with the file and line that it stands in."""

    value: "str | list[Item] | dict[str, Item]"
    place: str
    is_quoted: bool = False

    @staticmethod
    def of(data: object, place: str) -> "Item":
        """Python's own mappings, sequences and scalars."""
        count = 0

        def convert(value: Any, depth: int) -> Item:
            nonlocal count
            count += 1
            check_extent(depth, count, place)
            value = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, Mapping):
                return Item({storable(key, place): convert(inner, depth + 1) for key, inner in value.items()}, place)
            if isinstance(value, Sequence) and not isinstance(value, str | bytes):
                return Item([convert(inner, depth + 1) for inner in value], place)
            return Item(storable(value, place), place, isinstance(value, str))

        return convert(data, 0)

    @property
    def is_null(self) -> bool:
        return isinstance(self.value, str) and self.value in NULLS

    @property
    def is_number(self) -> bool:
        return isinstance(self.value, str) and bool(_WHOLE_NUMBER.fullmatch(self.value))

    def unexpected(self, what: str, wanted: str, *details: str) -> SpeccError:
        return SpeccError(f"{what} must be {wanted}, not {self}", *details, place=self.place)

    def name(self, what: str) -> str:
        if not isinstance(self.value, str) or self.is_null:
            raise self.unexpected(what, "a name")
        return self.value

    def number(self, what: str, least: int = 1) -> int:
        found = _WHOLE_NUMBER.fullmatch(self.value) if isinstance(self.value, str) else None
        if not found:
            raise self.unexpected(what, "a whole number")
        number = int(found[1])
        if not least <= number <= LARGEST_NUMBER:
            raise self.unexpected(what, f"at least {least}" if number < least else f"at most {LARGEST_NUMBER}")
        return number

    def elements(self, what: str, example: str) -> list["Item"]:
        if not isinstance(self.value, list):
            raise self.unexpected(what, f"a list such as {example}")
        return self.value

    def one_or_more(self) -> list["Item"]:
        return self.value if isinstance(self.value, list) else [self]

    def entries(self, what: str, example: str) -> dict[str, "Item"]:
        """A mapping's entries. Null stands for none, as when all are commented out."""
        if self.is_null or self.value == []:
            return {}
        if not isinstance(self.value, dict):
            hint = ["put a space after the colon"] if isinstance(self.value, str) and ":" in self.value else []
            raise self.unexpected(what, f"a mapping such as {example}", *hint)
        return self.value

    def check_keys(self, what: str, known: Collection[str]) -> None:
        faults = Faults()
        for key, item in self.value.items() if isinstance(self.value, dict) else ():
            if key not in known:
                hint = "put a space after the colon" if ":" in key else nearest(key[:_LONGEST_SHOWN], known)
                faults.add(SpeccError(f"{what} has no key {quoted(key)}", hint, place=item.place))
        faults.raise_any()

    def plain(self) -> Any:
        """Python's own containers. Booleans and nulls take their type; numbers stay text."""
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if self.is_quoted:
            return self.value
        return None if self.is_null else {"true": True, "false": False}.get(self.value.lower(), self.value)

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return "null" if self.is_null else self.value.strip() if self.is_number else quoted(self.value)
        return "a list" if isinstance(self.value, list) else "a mapping"


def quoted(text: str) -> str:
    """Text from a file as messages show it."""
    return f'"{printable(text[:_LONGEST_SHOWN])}{"..." * (len(text) > _LONGEST_SHOWN)}"'


def storable(value: object, place: str) -> str:
    """The value as text that a protobuf string can hold."""
    try:
        return str(value).encode().decode()
    except ValueError:
        raise SpeccError("the spec holds invalid Unicode, or a number of thousands of digits", place=place) from None


def check_extent(depth: int, values: int, place: str) -> None:
    if depth > DEEPEST:
        raise SpeccError(f"the spec nests more than {DEEPEST} deep, which is the limit", place=place)
    if values > MOST_VALUES:
        raise SpeccError(
            f"the spec holds more than {MOST_VALUES:,} values, which is the limit",
            "an alias counts as all that it stands for",
            place=place,
        )
