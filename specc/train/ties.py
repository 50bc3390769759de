"""Which weights of a model from PyTorch's TorchScript exporter are one, and which only have equal values.

That exporter gives a tied parameter one name, and makes a parameter that only equals another an Identity of it. But
where it folds a weight, such as a linear layer's into its transpose, the result has no name of its own, and the two
cases look the same.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from specc.errors import SpeccError, flag_text
from specc.ir.graph import FLOATS
from specc.ir.names import module_path
from specc.train.weights import Weights, is_tie


class Twins(NamedTuple):
    """Two weights with equal elements, of which the file does not say whether they were one."""

    first: str
    second: str


def is_anonymous(name: str) -> bool:
    """Tells a name that no parameter has: `onnx::MatMul_12`, that of a node's result, or a number."""
    return bool(re.match(r".*::|/|(_v_)?\d+$", name))


def part_copies(weights: Weights) -> tuple[list[str], list[Twins]]:
    """Stores each Identity of a weight as a weight, unless it is a tie. Returns those that are sure, and the rest."""
    copies = [it for it in weights.graph.node if it.op_type == "Identity" and it.input[0] in weights.stored]
    readers = Counter(name for node in weights.graph.node for name in node.input)
    parted, twins = [], []
    for node in (it for it in copies if weights.stored[it.input[0]].data_type in FLOATS and not is_tie(it)):
        first, second, array = node.input[0], node.output[0], weights.array(node.input[0])
        is_filled = not array.size or array.min() == array.max()  # as every fresh bias is, so equality says nothing
        has_own_copy = readers[first] == 1 and array.ndim > 1 and not is_filled  # as after --untie
        if not array.ndim or has_own_copy or _is_called_again(weights, first, second):
            continue
        weights.copy(first, second)
        weights.graph.node.remove(node)
        if is_filled or not is_anonymous(second):
            parted.append(second)
        else:
            twins.append(Twins(first, second))
    return parted, twins


def transposed_twins(weights: Weights) -> Iterator[Twins]:
    """Finds each folded matrix that is the transpose of a named one, as a tied head is of the embeddings."""
    matrices = [name for name, it in weights.stored.items() if len(it.dims) == 2 and it.data_type in FLOATS]
    named: dict[bytes, list[str]] = {}
    for name in (name for name in matrices if not is_anonymous(name)):
        named.setdefault(weights.array(name)[:, :1].tobytes(), []).append(name)
    for second in (name for name in matrices if named and is_anonymous(name)):
        array = weights.array(second)
        alike = named.get(array[:1].tobytes(), ()) if array.size and array.min() != array.max() else ()
        yield from (Twins(first, second) for first in alike if np.array_equal(weights.array(first).T, array))


def refuse_twins(twins: Sequence[Twins], trained: Collection[str], place: str) -> None:
    """Raises if training would have to guess."""
    if not (doubtful := [pair for pair in twins if pair.first in trained or pair.second in trained]):
        return
    (first, second), more = doubtful[0], f", and so for {len(doubtful) - 1} more" * (len(doubtful) > 1)
    ties = {pair.second: flag_text("--tie", f"{pair.second}={pair.first}") for pair in reversed(doubtful)}
    raise SpeccError(
        f'the file does not say whether "{second}" is tied to "{first}" or only has the same elements{more}',
        f"if they are tied, give {' '.join(reversed(ties.values()))}",
        f"if not, give {' '.join(flag_text('--untie', name) for name in dict.fromkeys(it.first for it in doubtful))}",
        "torch.onnx.export(..., dynamo=True) records which parameters are tied",
        place=place,
    )


def _is_called_again(weights: Weights, first: str, second: str) -> bool:
    """Tells whether one module reads both. The exporter names the later calls of `fc` as `fc_1`, `fc_2` and so on."""

    def modules(name: str) -> set[str]:
        readers: Iterator[onnx.NodeProto] = (node for node in weights.graph.node if name in node.input)
        return {module_path(node, node.name) for node in readers}

    if not is_anonymous(second) or not (later := modules(second)):
        return False
    names = [*weights.stored, *(name for node in weights.graph.node for name in node.output)]
    is_own_module = any(name.startswith(f"{path}.") for path in later for name in names)
    earlier = modules(first) - later - {""}
    return not is_own_module and all(re.sub(r"_\d+(?=\.|$)", "", path) in earlier for path in later)
