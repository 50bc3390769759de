"""From a MindSpore strategy file to a Spec. The file knows operators only by the parameters that they use."""

import glob
import math
from collections.abc import Iterator

from specc.converters.lost_details import LostDetails
from specc.converters.mindspore_file import StoredOperator, StoredParameter, StrategyFile
from specc.converters.mindspore_names import Reader, is_bias, onnx_operators, readers_of, scales_a_layer_norm
from specc.errors import Faults, SpeccError, nearest
from specc.ir.graph import Graph, Value
from specc.layout.mesh import row_major
from specc.layout.size import shape_text
from specc.plan.constraints.strategy import subjects
from specc.rules import rule_of
from specc.schemas import spec_pb2 as pb
from specc.spec.text.item import quoted
from specc.spec.validate import check_ranks


def to_spec(file: StrategyFile, graph: Graph, name: str, losses: LostDetails) -> pb.Spec:
    if not file.operators and not file.parameters:
        raise SpeccError("the strategy file holds no operator and no parameter", place=name)
    spec, faults = pb.Spec(), Faults()
    stages = {operator.stage for operator in file.operators.values()}
    for key, operator in file.operators.items():
        with faults.collect():
            for annotation in () if _repeats(key, file) else _node_annotations(key, operator, graph, losses):
                if len(stages) > 1:
                    annotation.stage = operator.stage
                elif operator.stage:
                    losses.add("a file of one pipeline stage is read as no pipeline", key)
                if annotation.HasField("strategy") or len(stages) > 1:
                    spec.nodes.append(annotation)
    for parameter_name, parameter in file.parameters.items():
        with faults.collect():
            if value := graph.values.get(parameter_name):
                spec.tensors.append(_tensor_annotation(value, parameter))
            else:  # an optimiser's state is saved beside the weights
                losses.add("the model has no such parameters", parameter_name)
    with faults.collect():
        if devices := _stage_devices(file, name):
            spec.devices = devices * (max(stages) + 1 if len(stages) > 1 else 1)
    faults.raise_any()
    if not spec.nodes and not spec.tensors:
        raise SpeccError("nothing in the strategy file belongs to this model", place=name)
    return spec


def _repeats(key: str, file: StrategyFile) -> bool:
    """A gathered weight has an entry for its AllGather, and a bias may have one as each kind of addition."""
    op, _, parameter = key.partition("_")
    return op == "AllGather" or (op == "BiasAdd" and f"Add_{parameter}" in file.operators)


def _stage_devices(file: StrategyFile, name: str) -> int:
    """A saved device matrix has the axis of repeats too, so it covers all the devices of a stage."""
    counts = sorted({math.prod(parameter.matrix) for parameter in file.parameters.values()})
    if len(counts) > 1:
        raise SpeccError(f"the device matrices disagree on the number of devices: {counts}", place=name)
    if counts:
        check_ranks([counts[0], 1 + max((one.stage for one in file.operators.values()), default=0)], name)
    return counts[0] if counts else 0


def _node_annotations(
    key: str, operator: StoredOperator, graph: Graph, losses: LostDetails
) -> Iterator[pb.NodeAnnotation]:
    splits = [(key[:at], key[at + 1 :]) for at, character in enumerate(key[:100]) if character == "_"]
    op, parameter = next((split for split in splits if split[1] in graph.values), ("", ""))
    if not parameter:
        weights = (value.name for value in graph.values.values() if value.constant)
        hint = nearest(key.partition("_")[2][:200], weights)
        raise SpeccError(f"{quoted(key)} names no parameter of the model", hint, place=operator.place)
    every = list(readers_of(graph.values[parameter]))
    readers = [
        it for it in every if it.node.op in onnx_operators(op) or (op == "LayerNorm" and scales_a_layer_norm(it))
    ]
    if not readers and not (op == "BiasAdd" and any(map(is_bias, every))):
        losses.add("no such operator uses the parameter in this model, so only the parameter's layout is read", key)
    for reader in readers:
        cuts = [pb.Strategy.Cuts(pieces=pieces) for pieces in _onnx_cuts(operator.cuts, reader, op)]
        strategy = pb.Strategy(operands=cuts) if cuts else None  # an operator with a Layout is saved with none
        yield pb.NodeAnnotation(pattern=glob.escape(reader.node.name), strategy=strategy, place=operator.place)


def _onnx_cuts(given: list[list[int]], reader: Reader, op: str) -> list[list[int]]:
    """MindSpore's tuples, for a node that reads the parameter transposed or that holds the bias too."""
    node, cuts = reader.node, list(given)
    values = [subject.value for subject in subjects(node, rule_of(node))]
    if op in ("BiasAdd", "LayerNorm") and node.op in ("Add", "Mul") and len(cuts) > 1 and cuts[0]:
        rows, *inner = cuts[0]  # Dense works on a matrix of all rows
        x = [rows, *[1] * (node.output().rank - len(cuts[0])), *inner]
        cuts = [cuts[1] if value is reader.value else x for value in values]
    for index, value in enumerate(values[: len(cuts)]):
        if value is reader.value and len(cuts[index]) == len(reader.order):
            cuts[index] = [cuts[index][dim] for dim in reader.order]
    if node.op in ("Gemm", "Conv") and len(values) == 3 and [len(one) for one in cuts] == [v.rank for v in values[:2]]:
        if node.op == "Conv":
            result = [cuts[1][0]]
        else:
            result = [cuts[0][bool(node.parameter("transA"))], cuts[1][not node.parameter("transB")]]
        cuts.append(
            [1 if size == 1 else count for count, size in zip(result[::-1], values[2].dims[::-1], strict=False)][::-1]
        )
    return cuts


def _tensor_annotation(value: Value, parameter: StoredParameter) -> pb.TensorAnnotation:
    from_right, layout = row_major(parameter.matrix)[::-1], pb.Layout()
    axes = [
        [pb.Axis(stride=stride, size=size) for stride, size in map(from_right.__getitem__, entries) if size > 1]
        for entries in parameter.tensor_map
    ]
    if parameter.shape is None or tuple(parameter.shape) == value.sizes:
        layout.dims.extend(pb.Dimension(factors=[pb.Factor(axes=own)] if own else []) for own in axes)
    elif (folded := _folded(parameter.shape, value)) and len(axes) == len(parameter.shape):
        for places in folded:
            factors = [pb.Factor(size=parameter.shape[at], axes=axes[at]) for at in places]
            layout.dims.add(factors=factors if any(axes[at] for at in places) else [])
    else:
        raise SpeccError(
            f"the file gives the shape {shape_text(parameter.shape)}, but the model has {value!r}",
            "is it the strategy file of another model?",
            place=parameter.place,
        )
    return pb.TensorAnnotation(pattern=glob.escape(value.name), layout=layout, place=parameter.place)


def _folded(shape: list[int], value: Value) -> list[range] | None:
    """The entries of `shape` that make up each dimension. MindSpore unfolds one that several axes cut."""
    folded, start = [], 0
    for length in value.dims:
        ends = (end for end in range(start + 1, len(shape) + 1) if math.prod(shape[start:end]) == length)
        if (end := next(ends, None)) is None:
            return None
        folded.append(range(start, start := end))
    return folded if start == len(shape) else None
