"""Checking class labels on the host, where a wrong one can be named. A kernel would fail, or count from the end."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from specc.errors import SpeccError
from specc.ir.graph import Graph
from specc.layout.size import Size, evaluate, symbols
from specc.source.constant import Array
from specc.train.losses import LABELS, LOSS_SCOPE, is_classification, unmoved


class ClassLabels(NamedTuple):
    """An input that holds class numbers."""

    name: str
    classes: Size
    ignored: int | None  # the label that does not count
    ignores_negative: bool = False

    def counted(self, labels: Array) -> Array:
        return np.asarray(labels >= 0 if self.ignores_negative else labels != self.ignored)

    def check(self, batch: Mapping[str, Array], lengths: Mapping[str, int]) -> None:
        """Does nothing where `lengths` does not tell the number of classes."""
        labels = batch.get(self.name)
        is_known = all(atom.name in lengths for atom in symbols(self.classes) if not atom.operands)
        if labels is None or labels.dtype.kind not in "iu" or not is_known:
            return
        classes = evaluate(self.classes, lengths)
        if len(wrong := np.argwhere(self.counted(labels) & ((labels < 0) | (labels >= classes)))):
            place = tuple(wrong[0].tolist())
            raise SpeccError(
                f"the label {labels[place]} at {self.name}{list(place)} is out of range",
                f"the model has {classes} classes, numbered from 0",
            )


def class_labels(graph: Graph) -> list[ClassLabels]:
    """Finds the inputs that the losses of a forward pass take their labels from."""
    found = []
    for node in graph.nodes:
        if node.op == "GatherElements" and node.name.startswith(f"{LOSS_SCOPE}/"):
            found.append(ClassLabels(LABELS, node.input().dims[-1], None, ignores_negative=True))
        elif is_classification(node) and node.input().rank > 1 and (given := unmoved(node.input(1))) in graph.inputs:
            found.append(ClassLabels(given.name, node.input().dims[1], node.parameter("ignore_index")))
    return found
