"""Sorting the page's rows into layers, and like layers into groups."""

import re
from collections import Counter
from collections.abc import Sequence

from specc.ir.graph import Node
from specc.ir.names import layer_pattern
from specc.report.text import Json, common_name, counted, listed, seconds_text
from specc.spec.globs import grouped

INPUTS = "inputs"

_NUMBERED = re.compile(r"(?:[^.]*\.)*?\d+(?=\.|$)")
_MOST_ROWS = 400  # of a layer


def layer_of(node: Node) -> str:
    """The path up to its first number, or else its first part. Empty if the node does not say."""
    if numbered := _NUMBERED.match(node.path or node.name.rpartition(".")[0]):
        return numbered[0]
    return node.path.partition(".")[0]


def layers_of(names: Sequence[str]) -> list[Json]:
    """A row with no layer joins the one before. A numbered layer gathers all its rows; any other is one run."""
    layers: list[Json] = []
    numbered: dict[str, Json] = {}
    layer: Json | None = None
    for index, name in enumerate(names):
        name = name or (layer["name"] if layer and layer["name"] != INPUTS else "graph")
        if layer and name != layer["name"]:
            layer = numbered.get(name)
        if layer is None or len(layer["rows"]) == _MOST_ROWS:
            is_numbered = bool(_NUMBERED.fullmatch(name))
            parts = name.split(".")
            layer = {"name": name, "tail": ".".join(parts[-2:]), "number": parts[-1], "rows": []}
            layers.append(layer)
            numbered.update({name: layer} if is_numbered else {})
        layer["rows"].append(index)
    return layers


def groups_of(layers: Sequence[Json], rows: Sequence[Json]) -> list[Json]:
    """Layers are alike if their names differ only in a number, and their rows have the same operators and layouts."""

    def likeness(index: int) -> object:
        name, own = layers[index]["name"], (rows[row] for row in layers[index]["rows"])
        steps = tuple((row["op"], row["stage"], *(held["layout"] for held in row["results"])) for row in own)
        return (layer_pattern(name), steps) if _NUMBERED.fullmatch(name) else index

    def group(indices: list[int]) -> Json:
        own = [rows[row] for row in layers[indices[0]]["rows"]]
        transfers = Counter(row["op"] for row in own if row["is_transfer"] and not row["joins"])
        nodes, seconds = sum(row["is_node"] for row in own), sum(row["seconds"] for row in own)
        name = common_name(layers[index]["name"] for index in indices)
        is_loose = not indices[1:] and not _NUMBERED.fullmatch(name)  # a name such as `model` says little
        parts = listed(row["module"].rpartition(".")[2] for row in own if "." in row["module"]) * is_loose
        return {
            "name": name,
            "parts": parts,
            "layers": indices,
            "note": f"{counted(nodes, 'node')}, {seconds_text(seconds)}{' each' * (len(indices) > 1)}" * bool(nodes),
            "transfers": [f"{count} {op}" for op, count in transfers.items()],
        }

    return [group(indices) for indices in grouped(range(len(layers)), likeness)]
