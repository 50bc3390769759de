"""Module paths, which both PyTorch exporters record, and the folding of repeated layers' names."""

import itertools
import re
from collections.abc import Iterable

import onnx

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_INDEX = re.compile(r"(?<![^./])\d+(?![^./])")  # a whole component of a path


def module_path(node: onnx.NodeProto, name: str) -> str:
    """`encoder.layer.0.attention.self.query`, or nothing if the node does not say."""
    for entry in node.metadata_props[:]:
        if entry.key == _SCOPES_KEY:
            scopes = re.findall(r"'([^']*)'", entry.value)
            return str(scopes[-2]) if len(scopes) > 1 else ""
    parts = filter(None, name.split("/"))
    # TorchScript names a Sequential and then its member: `layer/layer.0`.
    return ".".join(part for part, after in itertools.pairwise(parts) if not after.startswith(f"{part}."))


def layer_pattern(name: str) -> str:
    """The name with `*` for each layer's number."""
    return _INDEX.sub("*", name)


def fold_repeats(names: Iterable[str]) -> dict[str, list[str]]:
    """The names by `layer_pattern`, in order. A name that is not repeated stands for itself."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(layer_pattern(name), []).append(name)
    return {pattern if len(group) > 1 else group[0]: group for pattern, group in groups.items()}


def fresh(taken: dict[str, int], hint: str) -> str:
    """Takes a name that nothing else has: `hint` itself if that is free."""
    name = hint
    while name in taken:
        taken[hint] += 1
        name = f"{hint}_{taken[hint]}"
    taken[name] = 0
    return name
