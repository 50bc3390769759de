"""What exporters record of a model's parameters, and undoing what they did to them.

PyTorch's exporters store equal weights once, drop biases of zeros, and store a tied weight again, transposed.
"""

import itertools
import re
from collections.abc import Iterable

import numpy as np
import onnx

from specc.errors import warn
from specc.ir.graph import FLOATS
from specc.ir.names import fold_repeats, module_path
from specc.train.weights import Weights

TRACED_KEY = "specc.parameters"  # in a traced model's metadata: their names, as JSON

# What PyTorch's dynamo exporter records.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"

_ADVICE = "torch.onnx.export(..., dynamo=True, optimize=False) keeps every parameter as it is"


def notes_of(metadata: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in metadata}


def exported_constants(graph: onnx.GraphProto) -> set[str]:
    """Buffers, such as a rotary table, and what was folded from no parameter, such as attention's scale."""
    parameters = set(_parameters(graph).values())
    constants = {name for name, sources in _folded(graph).items() if parameters.isdisjoint(sources)}
    described: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.value_info, *graph.input, *graph.initializer]
    constants.update(it.name for it in described if notes_of(it.metadata_props).get(_KIND, "PARAMETER") != "PARAMETER")
    return constants - parameters if parameters else set()


def restore(weights: Weights, untied: set[str]) -> None:
    """Warns of all that it does, and of what it cannot. The weights in `untied` stay apart."""
    if parameters := _parameters(weights.graph):
        restored = _restore_recorded(weights, parameters)
        kept = {*weights.stored, *(name for sources in _folded(weights.graph).values() for name in sources), *restored}
        if lost := [name for name in parameters.values() if name not in kept and not _is_alias(name, weights)]:
            warn(f"the exporter left out {_named(lost)}, which is not trained unless it is tied to another; {_ADVICE}")
    else:
        restored = _restore_copies(weights) if weights.model.producer_name == "pytorch" else []
    if restored:
        warn(f"the exporter merged or dropped these parameters, which are trained apart again: {_named(restored)}")
    if weights.model.producer_name == "pytorch" and (tied := _tie_transposes(weights, untied)):
        warn(f"these are tied again, since each pair has the same elements: {_named(tied)}; --untie keeps one apart")


def _named(names: Iterable[str]) -> str:
    return ", ".join(fold_repeats(names))


def _parameters(graph: onnx.GraphProto) -> dict[str, str]:
    """By the names that calls have for them."""
    return dict(re.findall(r"(\w+): PARAMETER target='([^']*)'", notes_of(graph.metadata_props).get(_SIGNATURE, "")))


def _folded(graph: onnx.GraphProto) -> dict[str, list[str]]:
    described: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.value_info, *graph.input, *graph.initializer]
    notes = {it.name: text for it in described if (text := notes_of(it.metadata_props).get(_FOLDED_FROM)) is not None}
    return {name: re.findall(r"'([^']*)'", text) for name, text in notes.items()}


def _is_alias(name: str, weights: Weights) -> bool:
    """A tied weight has two names, and the exporter uses one. The module of the other then reads that one."""
    module = name.rpartition(".")[0]
    readers = (node for node in weights.graph.node if module_path(node, node.name) == module)
    return name.endswith(".weight") and any(weights.stored.keys() & node.input for node in readers)


def _restore_recorded(weights: Weights, parameters: dict[str, str]) -> list[str]:
    """Each node records the call that it came from, with the parameters that were its arguments."""
    known, restored = set(parameters.values()), []
    origins = {name: name for name in known & weights.stored.keys()}
    for name, sources in _folded(weights.graph).items():
        if len(own := known.intersection(sources)) == 1 and name in weights.stored:
            origins[name] = own.pop()
    calls: dict[str, list[onnx.NodeProto]] = {}
    for node in weights.graph.node:
        calls.setdefault(notes_of(node.metadata_props).get(_CALL, ""), []).append(node)
    for call, nodes in calls.items():
        wanted = [parameters[it] for it in re.findall(r"%(\w+)", call.partition("(args")[2]) if it in parameters]
        uses = [(node, index) for node in nodes for index, it in enumerate(node.input) if it in origins]
        missing = [name for name in wanted if name not in {origins[node.input[index]] for node, index in uses}]
        for node, index in uses:
            held = origins[node.input[index]]
            alike = [name for name in missing if name.rpartition(".")[2] == held.rpartition(".")[2]] or missing[:1]
            if held not in wanted and alike:
                missing.remove(name := alike[0])
                if name not in weights.stored:
                    weights.copy(node.input[index], name)
                    restored.append(name)
                node.input[index], origins[name] = name, name
        biases = [name for name in missing if name.endswith("bias") and name not in weights.stored]
        restored += [name for name in biases[:1] if uses and weights.add_bias(uses[-1][0], name)]
    return restored


def _restore_copies(weights: Weights) -> list[str]:
    """TorchScript's exporter makes a parameter an Identity of an equal one, whether the two were tied or not."""
    copies = [it for it in weights.graph.node if it.op_type == "Identity" and it.input[0] in weights.stored]
    restored, shared = [], []
    for node in (node for node in copies if weights.stored[node.input[0]].data_type in FLOATS):
        array = weights.array(node.input[0])
        if array.ndim > 1 and np.ptp(array):  # two matrices that were drawn at random are not equal by chance
            shared.append(node.output[0])
        elif array.ndim:
            weights.copy(node.input[0], node.output[0])
            weights.graph.node.remove(node)
            restored.append(node.output[0])
    if shared:
        warn(f"the exporter stored {_named(shared)} as a copy of another, so it is trained as tied; --untie parts them")
    return restored


def _tie_transposes(weights: Weights, untied: set[str]) -> list[str]:
    """The exporter folds the Transpose of a weight, and so stores a tied one twice."""
    matrices = [
        it for it in weights.stored.values() if len(it.dims) == 2 and it.data_type in FLOATS and it.name not in untied
    ]
    tables = {node.input[0] for node in weights.graph.node if node.op_type == "Gather"}
    factors = {node.input[1] for node in weights.graph.node if node.op_type == "MatMul"} - tables
    tied = []
    for table, factor in itertools.product((it for it in matrices if it.name in tables), matrices):
        if factor.name in factors and factor.name in weights.stored and list(factor.dims) == table.dims[::-1]:
            array = weights.array(table.name)
            if np.ptp(array) and np.array_equal(array.T, weights.array(factor.name)):
                tied.append(f"{factor.name} to {table.name}")
                weights.tie(table.name, factor.name, is_transposed=True)
    return tied
