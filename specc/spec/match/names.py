"""What a pattern matches: values by name, and nodes by name or module path."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from specc.ir.graph import Call, Graph, Node, Value

Named = Node | Call
_Thing = TypeVar("_Thing")


class Names:
    """Looks up values and nodes by pattern.

    A pattern is an `fnmatch` glob over the whole name, and an exact name always matches itself.
    """

    def __init__(self, graph: Graph) -> None:
        self.values_by_name = {name: [value] for name, value in graph.values.items()}
        self.nodes_by_name: dict[str, list[Named]] = {}
        self.nodes_by_path: dict[str, list[Named]] = {}
        everything: list[Named] = [*graph.calls, *graph.nodes, *graph.removed]
        for node in everything:
            self.nodes_by_name.setdefault(node.name, []).append(node)
            if node.path:
                self.nodes_by_path.setdefault(node.path, []).append(node)

    def values(self, pattern: str) -> list[Value]:
        return _matches(pattern, self.values_by_name)

    def nodes(self, pattern: str) -> list[Named]:
        """By name or by module path."""
        return list(dict.fromkeys(_matches(pattern, self.nodes_by_name) + _matches(pattern, self.nodes_by_path)))


def _matches(pattern: str, things: Mapping[str, list[_Thing]]) -> list[_Thing]:
    names: Iterable[str] = [pattern] if pattern in things else []
    if any(character in pattern for character in "*?["):
        is_match = re.compile(fnmatch.translate(pattern)).match
        names = (name for name in things if name == pattern or is_match(name))
    return [thing for name in names for thing in things[name]]
