"""Writing globs that match all of a set of repeated layers, and nothing else."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from specc.ir.names import fold_repeats

Thing = TypeVar("Thing")
Fits = Callable[[str, Sequence[str]], bool]  # whether a glob may replace these names

# `*` crosses dots, so `layer.*.output` also matches `layer.0.attention.output`; `layer.*[0-9].output` does not.
_ANY_NUMBER = ("*", "*[0-9]")


def fold_layers(names: Iterable[str], fits: Fits) -> dict[str, list[str]]:
    """The names by the glob that replaces them. A name that no glob fits stands for itself."""
    return {glob: members for group in fold_repeats(names).values() for glob, members in _cover(group, fits)}


def grouped(things: Iterable[Thing], key: Callable[[Thing], Hashable]) -> list[list[Thing]]:
    """The things with equal keys together, in order of first appearance."""
    groups: dict[Hashable, list[Thing]] = {}
    for thing in things:
        groups.setdefault(key(thing), []).append(thing)
    return list(groups.values())


def _cover(group: list[str], fits: Fits) -> Iterator[tuple[str, list[str]]]:
    """`group` differs in layer numbers only."""
    columns = list(zip(*map(_components, group), strict=True))
    varying = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    for wildcard in _ANY_NUMBER:
        glob = "".join(wildcard if index in varying else column[0] for index, column in enumerate(columns))
        if not varying or fits(glob, group):
            yield glob, group
            return
    if len(varying) > 1:  # layers within layers: let the innermost number part them
        for members in grouped(group, lambda name: _components(name)[varying[-1]]):
            yield from _cover(members, fits)
        return
    before, after = (
        "".join(column[0] for column in side) for side in (columns[: varying[0]], columns[varying[0] + 1 :])
    )
    for members in grouped(group, lambda name: _components(name)[varying[0]][:-1]):
        numbers = [_components(name)[varying[0]] for name in members]
        glob = f"{before}{numbers[0][:-1]}{_any_of(number[-1] for number in numbers)}{after}"
        if len(members) > 1 and fits(glob, members):
            yield glob, members
        else:
            yield from ((name, [name]) for name in members)


def _components(name: str) -> list[str]:
    return re.split(r"([./])", name)


def _any_of(characters: Iterable[str]) -> str:
    digits = "".join(sorted(characters))
    return f"[{digits[0]}-{digits[-1]}]" if len(digits) > 2 and digits in "0123456789" else f"[{digits}]"
