"""What exporters record of a model's parameters, and undoing what they did to them.

PyTorch's exporters store equal weights once, drop biases of zeros, and store a tied weight again, transposed.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx

from specc.errors import SpeccError, flag_text, warn
from specc.ir.graph import FLOATS
from specc.ir.names import fold_repeats, module_path
from specc.source.constant import Array
from specc.train.ties import Twins, is_anonymous, part_copies, transposed_twins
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


def traced_parameters(model: onnx.ModelProto) -> set[str] | None:
    """Returns the names of a traced function's `Parameter`s, or `None` for any other model."""
    text = notes_of(model.metadata_props).get(TRACED_KEY)
    return None if text is None else set(json.loads(text))


def exported_parameters(graph: onnx.GraphProto) -> set[str]:
    """Returns the names that the dynamo exporter has recorded as parameters."""
    return set(_parameters(graph).values())


def exported_constants(graph: onnx.GraphProto) -> set[str]:
    """Buffers, such as a rotary table, and what was folded from no parameter, such as attention's scale."""
    parameters = exported_parameters(graph)
    constants = {name for name, sources in _folded(graph).items() if parameters.isdisjoint(sources)}
    described: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.value_info, *graph.input, *graph.initializer]
    constants.update(it.name for it in described if notes_of(it.metadata_props).get(_KIND, "PARAMETER") != "PARAMETER")
    return constants - parameters if parameters else set()


def restore(weights: Weights, untied: Collection[str], tied: Collection[str]) -> list[Twins]:
    """Parts and ties weights as the file's records say, and returns the pairs that they leave in doubt.

    The user has said that the weights in `untied` stay apart, and what those in `tied` are tied to.
    """
    restored, twins = list[str](), list[Twins]()
    if parameters := _parameters(weights.graph):
        restored, origins = _restore_recorded(weights, parameters)
        kept = {*weights.stored, *(name for sources in _folded(weights.graph).values() for name in sources), *restored}
        if lost := [name for name in parameters.values() if name not in kept and not _is_alias(name, weights)]:
            warn(f"the file does not have {_named(lost)}, which is unused, tied or optimised away; {_ADVICE}")
        _tie_folded(weights, origins, {*untied, *tied})
    elif weights.model.producer_name == "pytorch":
        restored, twins = part_copies(weights)
        twins += transposed_twins(weights)
    if restored:
        warn(f"the exporter merged or dropped these parameters, which are trained apart again: {_named(restored)}")
    return [pair for pair in twins if {*untied, *tied}.isdisjoint(pair)]


def doubtful_scalars(model: onnx.ModelProto) -> list[str]:
    """Returns the scalars that may be parameters or buffers, which TorchScript's exporter stores alike."""
    if model.producer_name != "pytorch" or _parameters(model.graph):
        return []
    floats = (tensor.name for tensor in model.graph.initializer if tensor.data_type in FLOATS and not tensor.dims)
    return [name for name in floats if not is_anonymous(name)]


def refuse_folded(weights: Weights, trained: Collection[str], untied: Collection[str]) -> None:
    """Raises where the dynamo exporter's constant folding has turned one trained parameter into several."""
    parameters, read = exported_parameters(weights.graph), {name for node in weights.graph.node for name in node.input}
    folded = {name: sources for name, sources in _folded(weights.graph).items() if name in weights.stored}
    for name in sorted((folded.keys() & read).difference(untied)):
        for parameter in sorted(parameters.intersection(folded[name])):
            if not weights.stored[name].dims:  # such as a penalty on the parameter
                is_wrong = any(it in trained for it in (parameter, *(it for it in folded if parameter in folded[it])))
            elif folded[name] == [parameter]:  # a transpose that `restore` has not tied was trained apart before
                is_wrong = parameter in trained and not _is_transposed(weights, name, parameter)
            else:  # a slice can be trained by itself, but not a lookup or broadcast that repeats elements
                is_wrong = parameter in trained or (name in trained and _repeats(weights.array(name)))
            if is_wrong:
                raise SpeccError(
                    f'the exporter has folded a function of "{parameter}" into "{name}", which would not follow it',
                    _ADVICE,
                    f"or give {flag_text('--untie', name)} to take it as it is stored",
                    place=weights.source.place,
                )


def _repeats(array: Array) -> bool:
    """Tells whether the array varies, but not along one of its dimensions."""
    is_same = [not np.ptp(array, axis).any() for axis, length in enumerate(array.shape) if length > 1 and array.size]
    return any(is_same) and not all(is_same)


def _is_transposed(weights: Weights, name: str, other: str) -> bool:
    shape, given = list(weights.stored[name].dims), list(weights.stored.get(other, onnx.TensorProto()).dims)
    return shape != given and shape == given[::-1]


def _named(names: Iterable[str]) -> str:
    return ", ".join(fold_repeats(names))


def _parameters(graph: onnx.GraphProto) -> dict[str, str]:
    """Returns the recorded parameters, under the names that the recorded calls have for them."""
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


def _restore_recorded(weights: Weights, parameters: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Gives each node the parameters that were the arguments of the call that it came from, which it records.

    Returns the names of the new weights, and the parameter that each stored weight comes from.
    """
    known, restored = set(parameters.values()), []
    origins = {name: name for name in known & weights.stored.keys()}
    for name, sources in _folded(weights.graph).items():
        if len(own := known.intersection(sources)) == 1 and name in weights.stored:
            origins[name] = own.pop()
    calls: dict[str, list[onnx.NodeProto]] = {}
    copies: dict[tuple[str, str], str] = {}  # by parameter and stored weight, which may be its transpose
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
                if (key := (name, node.input[index])) not in copies:
                    copies[key] = weights.fresh(name) if name in weights.stored else name
                    weights.copy(node.input[index], copies[key])
                    restored.append(copies[key])
                node.input[index], origins[copies[key]] = copies[key], name
        biases = [name for name in missing if name.endswith("bias") and name not in weights.stored]
        restored += [name for name in biases[:1] if uses and weights.add_bias(uses[-1][0], name)]
    return restored, origins


def _tie_folded(weights: Weights, origins: Mapping[str, str], untied: Collection[str]) -> None:
    """Ties the weights that come from one parameter: the exporter stores one again where it folds a Transpose."""
    first: dict[str, str] = {}
    for name in sorted(origins, key=lambda name: name != origins[name]):  # the parameter itself is the one to keep
        kept = first.setdefault(origins[name], name)
        if kept != name and not {kept, name} & set(untied):
            one, other = weights.array(kept), weights.array(name)
            if one.ndim == 2 and np.array_equal(one.T, other):
                weights.tie(kept, name, is_transposed=True)
