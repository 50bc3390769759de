"""Which of a model's initializers are trained. ONNX stores constants and parameters alike."""

import fnmatch
from collections.abc import Sequence

from specc.errors import SpeccError, flag_text, nearest, some
from specc.ir.graph import FLOATS, Graph, Value
from specc.source.model import Source
from specc.train.exporters import exported_constants, exported_parameters, traced_parameters

# From this operand on, the operator takes running statistics, bounds, ratios or class weights.
_FIRST_SETTING = {
    "BatchNormalization": 3,
    "OneHot": 0,
    **dict.fromkeys(
        ["Clip", "Dropout", "NegativeLogLikelihoodLoss", "Pad", "Resize", "RotaryEmbedding", "SoftmaxCrossEntropyLoss"],
        1,
    ),
}


def trainable(
    source: Source, graph: Graph, freeze: Sequence[str], only: Sequence[str], scalars: Sequence[str]
) -> list[str]:
    """Returns the floating-point initializers that the user chooses. A scalar must be recorded as a parameter.

    `scalars` are those that the file leaves in doubt, of which the user must say what they are.
    """
    proto = source.proto.graph
    stored = [tensor for tensor in proto.initializer if tensor.data_type in FLOATS]
    constants, recorded = exported_constants(proto), exported_parameters(proto)
    names = {it.name: it.name in recorded or (bool(it.dims) and it.name not in constants) for it in stored}
    if (parameters := traced_parameters(source.proto)) is not None:
        names = {name: name in parameters for name in names}
    aliases = {name: _aliases(graph, name) for name in names} if freeze or only else {}

    def matching(pattern: str, verb: str) -> list[str]:
        if not (found := [name for name in names if any(_matches(pattern, it) for it in aliases[name])]):
            known = (alias for own in aliases.values() for alias in own)
            raise SpeccError(f'no weight to {verb} matches "{pattern}"', nearest(pattern, known), place=source.place)
        return found

    if only:  # a weight's own name makes even a constant a parameter
        chosen = {name for pattern in only for name in matching(pattern, "train")}
        names = {name: name in only or (name in chosen and is_trained) for name, is_trained in names.items()}
    frozen = {name for pattern in freeze for name in matching(pattern, "freeze")}
    if not only:
        _refuse_scalars([name for name in scalars if name not in frozen], graph)
    frozen.update(running_statistics(graph))
    return [name for name, is_trained in names.items() if is_trained and name not in frozen]


def _refuse_scalars(names: Sequence[str], graph: Graph) -> None:
    """Raises for a scalar of which the file does not say whether it is a parameter, unless it is only a setting."""
    if doubtful := [name for name in names if not (name in graph.values and is_setting(graph.values[name]))]:
        every = " ".join(flag_text("--train-only", name) for name in ("*", *doubtful))
        raise SpeccError(
            f"the file does not say whether the scalar {some(doubtful)} is a parameter or a buffer",
            f"for a parameter, give {every}",
            f"for a buffer, give {' '.join(flag_text('--freeze', name) for name in doubtful)}",
            place=graph.source.place,
        )


def _matches(pattern: str, name: str) -> bool:
    """A module's path stands for all inside it."""
    return name == pattern or any(fnmatch.fnmatchcase(name, it) for it in (pattern, f"{pattern}.*"))


def _aliases(graph: Graph, name: str) -> list[str]:
    """A weight's name, and the paths of the modules that read it, since exporters leave many weights anonymous."""
    values = list(filter(None, [graph.values.get(name)]))
    for value in values:
        values += [node.output() for node, _ in value.uses() if node.op in ("Cast", "Identity", "Transpose")]
    return [name, *(node.path for value in values for node, _ in value.uses() if node.path)]


def running_statistics(graph: Graph) -> list[str]:
    """The stored means and variances that batch norms in training mode update, each its own."""
    norms = (node for node in graph.nodes if node.op == "BatchNormalization" and node.attrs.get("training_mode"))
    stored = {tensor.name for tensor in graph.source.proto.graph.initializer}
    return [it.name for node in norms for it in node.operands[3:] if it.name in stored and len(it.uses()) == 1]


def is_setting(weight: Value) -> bool:
    """Whether it only configures an operator that reads it."""
    values = [weight]
    for value in values:
        if any(node.op in _FIRST_SETTING and operand >= _FIRST_SETTING[node.op] for node, operand in value.uses()):
            return True
        values += [node.output() for node, _ in value.uses() if node.op in ("Cast", "Identity")]
    return False
