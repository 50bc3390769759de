"""Graphs in ONNX text, and running them whole."""

import onnx
import onnxruntime

from specc.autodiff.forward import Appender, load_for_gradients
from specc.autodiff.reverse import backward
from specc.ir.write import write_model
from specc.passes.join.model import open_model


def parse(text, opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>\n{text}'
    )


def runner(model):
    """A function from feeds to the outputs by name."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def differentiate(model, wrt, output=None):
    """The model with one more output for each of `wrt`: the gradient of the sum of `output`, by default the first."""
    graph = load_for_gradients(open_model(model), wrt)
    emit, values = Appender(graph), graph.values
    found = backward(emit, values[output] if output else graph.outputs[0], [values[name] for name in wrt]).gradients
    for value in map(values.get, wrt):
        emit.scope = f"grad/{value.name}"
        gradient = found[value.name].name if value.name in found else emit.filled(0, value.dtype, value.dims)
        emit.add_output(f"{value.name}.grad", gradient, value)
    result = write_model(emit.graph)
    stored = [tensor for tensor in model.graph.initializer if tensor.name in wrt]
    result.graph.initializer.extend(stored)
    del result.graph.input[len(graph.inputs) - len(stored) :]
    return result
