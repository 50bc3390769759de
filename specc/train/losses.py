"""Making a model end in its loss. This comes before planning, so the loss is split like any other part."""

from typing import Literal, get_args

import onnx
from onnx import TensorProto

from specc.autodiff.forward import Writer, load_for_gradients
from specc.autodiff.terms import Term
from specc.errors import SpeccError, UsageError, nearest
from specc.ir.graph import FLOATS, Graph, Node, Value
from specc.ir.write import write_model
from specc.ir.write_node import value_info
from specc.layout.size import as_size, product
from specc.passes.load import load_graph
from specc.rules import rule_of
from specc.source.model import Source

Loss = Literal["cross_entropy", "squared_error", "output"]

LABELS = "labels"
LOSS_SCOPE = "specc.loss"  # starts the names of the nodes that are added for the loss
_OLDEST_OPSET = 11  # that has GatherElements


def is_classification(node: Node) -> bool:
    return node.op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def unmoved(value: Value) -> Value:
    """Returns the earliest value that has the same elements, before any node that only moves or casts them."""
    while (node := value.producer()) and (node.op == "Cast" or rule_of(node).moves):
        if len(node.results) > 1 or product(node.input().dims) != product(value.dims):
            break
        value = node.input()
    return value


def with_loss(source: Source, loss: Loss, output: str | None) -> Source:
    """Returns the model with the mean loss as its only output, and the input `labels` if the loss needs it."""
    if loss not in get_args(Loss):
        raise UsageError(f"there is no loss {loss!r}", f"the losses are {', '.join(get_args(Loss))}")
    graph = load_graph(source)
    if graph.opsets[""] < _OLDEST_OPSET:
        graph = load_graph(Source(write_model(load_for_gradients(source, ())), source.path))
    result, model = _chosen(graph, loss, output), onnx.ModelProto()
    model.CopyFrom(graph.source.proto)
    emit = Writer(graph.opsets, [*graph.taken, *(node.name for node in graph.nodes), LABELS])
    emit.scope, y = LOSS_SCOPE, Term(emit, result.name, result.dtype)
    if loss == "output":
        mean = y.mean(range(result.rank), keep=False)
    elif loss == "squared_error":
        error = y - _labels(model, graph, y, result, result.dtype, result.rank)
        mean = (error * error).mean(range(result.rank), keep=False)
    else:
        labels = _labels(model, graph, y, result, TensorProto.INT64, result.rank - 1)
        mean = _cross_entropy(_log_probabilities(model, y, result), labels, result.rank - 1)
    name = mean.name if mean.name == "loss" else emit.define(emit.fresh("loss"), "Identity", mean.name)
    model.graph.node.extend(emit.proto.node)
    model.graph.initializer.extend(emit.proto.initializer)
    model.graph.value_info.extend(model.graph.output)
    del model.graph.output[:]
    model.graph.output.append(value_info(Value(name, result.dtype, ())))
    return Source(model, source.path, is_trained=True)


def _chosen(graph: Graph, loss: Loss, name: str | None) -> Value:
    outputs, place = {value.name: value for value in graph.outputs}, graph.source.place
    if name is not None and name not in outputs:
        raise SpeccError(f'the model has no output "{name}"', nearest(name, outputs), place=place)
    value = graph.outputs[0] if name is None else outputs[name]
    if value.dtype not in FLOATS or value.sizes is None or (loss == "cross_entropy" and not value.rank):
        wanted = "scores, with the classes last" if loss == "cross_entropy" else "floats of known rank"
        raise SpeccError(f"the loss needs {wanted}, but the output {value!r} is {value.type_name}", place=place)
    if loss != "output" and LABELS in graph.values:
        fix = 'if the model works out its own loss, use the loss "output"'
        raise SpeccError(f'the model already has a value named "{LABELS}"', fix, place=graph.source.place)
    return value


def _labels(model: onnx.ModelProto, graph: Graph, y: Term, result: Value, dtype: int, rank: int) -> Term:
    """Adds the input `labels`, with the first `rank` dimensions of the result."""
    shape, labels = result.dims[:rank], Term(y.emit, LABELS, dtype)
    model.graph.input.append(value_info(Value(LABELS, dtype, shape)))
    named = {as_size(atom) for atom in graph.origins if atom.kind == "input"}
    if all(isinstance(length, int) or length in named for length in shape):
        return labels
    # An input cannot declare a length such as `batch*sequence`. This checks it, and tells the planner.
    return labels.op("Reshape", y.op("Shape").op("Gather", labels.named(y.emit.sizes(range(rank)))))


def _log_probabilities(model: onnx.ModelProto, y: Term, result: Value) -> Term:
    """Returns the logarithm of each class's probability, for an output of scores or of probabilities.

    A final Softmax or Sigmoid is changed in `model`, since the logarithm of a probability that underflows is lost.
    """
    last, axis = unmoved(result).producer(), result.rank - 1
    is_binary = result.dims[axis] == 1  # the one column is for the label 1
    if last and last.op == "Sigmoid" and not is_binary:
        raise SpeccError(
            f"cross_entropy needs one class for each label, but the last, {last!r}, scores each column by itself",
            'a binary classifier has a last dimension of 1; otherwise use the loss "squared_error" or "output"',
        )
    if last and last.op in ("LogSoftmax", "Softmax") and is_binary:
        raise SpeccError(f"cross_entropy needs the classes last, but {last!r} gives {result!r}")
    if last and last.op == "LogSoftmax":
        return y
    if last and last.op in ("Sigmoid", "Softmax"):
        written = next((node for node in model.graph.node if last.output().name in node.output), None)
        if written is None or written.op_type != last.op:  # it is inside a function, which other nodes may call
            probabilities = (1 - y).op("Concat", y, axis=axis) if is_binary else y
            return probabilities.op("Log")
        written.op_type = "Identity" if is_binary else "LogSoftmax"
        if not is_binary:
            return y
    scores = (y * 0).op("Concat", y, axis=axis) if is_binary else y
    return scores.op("LogSoftmax", axis=axis)


def _cross_entropy(logs: Term, labels: Term, axis: int) -> Term:
    """A negative label, such as the -100 of padding, does not count. With none that counts, the loss is 0."""
    counts = (labels.cast(TensorProto.FLOAT) > -0.5).unsqueeze([axis])
    picked = logs.op("GatherElements", labels.unsqueeze([axis]).where(counts), axis=axis)
    total, count = (term.where(counts).sum(range(axis + 1), keep=False) for term in (picked, logs.constant(1)))
    return -total / count.op("Max", 1)
