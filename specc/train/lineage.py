"""How the nodes of a training step relate to those of its forward pass, whose plan they follow."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from specc.autodiff.reverse import Backward
from specc.ir.graph import Node
from specc.schemas.training_pb2 import TrainingStep


def key_of(node: Node) -> str:
    """A node goes by its first result, whose name outlasts writing the graph and reading it again."""
    return node.results[0].name if node.results else node.name


@dataclass
class Lineage:
    """The forward node or value that each part of a step comes from, by name."""

    backward: Backward
    twins: dict[str, str] = field(default_factory=dict)  # the forward value whose layout a copy of it is to have
    originals: dict[str, str] = field(default_factory=dict)  # of the nodes that compute again
    stored_copies: list[str] = field(default_factory=list)  # of weights, which are as those are stored
    stages: dict[str, int] = field(default_factory=dict)
    moments: dict[str, list[str]] = field(default_factory=dict)  # the inputs and outputs, for each parameter
    updates: dict[str, list[str]] = field(default_factory=dict)  # the tensors that each parameter's update makes


class StepModel(NamedTuple):
    """The step before it is annotated."""

    model: onnx.ModelProto
    description: TrainingStep
    lineage: Lineage
