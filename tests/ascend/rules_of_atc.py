"""What ATC's documentation and parsers ask of a model, written down apart from the code that legalises."""

import re
from pathlib import Path

import onnx
import yaml
from onnx import helper

_PARSED = {
    (op, int(opset))
    for opsets, ops in yaml.safe_load(Path(__file__).with_name("parsers.yaml").read_text()).items()
    for opset in opsets.split()
    for op in ops.split()
}


def violations(path):
    model = onnx.load(path, load_external_data=False)
    graph, (opset, *more) = model.graph, model.opset_import
    if all(onnx.defs.has(node.op_type) for node in graph.node):
        onnx.checker.check_model(path, full_check=True)
    if more or opset.domain or not 11 <= opset.version <= 18 or model.functions:
        yield "E16005: one opset import from 11 to 18, and no functions"
    if not graph.input or not graph.output:
        yield "E16001: no input or no output"
    names = [item.name for item in (*graph.node, *graph.input)]
    if len(set(names)) < len(names) or not all(names):
        yield "E19009: names are not unique"
    yield from _tensor_violations(graph, onnx.shape_inference.infer_shapes(model).graph)
    for node in graph.node:
        if node.domain or (node.op_type, opset.version) not in _PARSED:
            yield f"E19010: no parser for {node.op_type}"
        elif not _is_read_correctly(node):
            yield f"E19999: {helper.printable_node(node)} is refused or misread"


def kernel_violations(model, soc, precision):
    """Of Huawei's fused operators, for which ATC needs an AI Core kernel. The shapes are known of inputs only."""
    types = {info.name: info.type.tensor_type for info in model.graph.input}
    for node in (node for node in model.graph.node if node.op_type.startswith("NPU") and node.input[0] in types):
        first = types[node.input[0]]
        is_half = first.elem_type != onnx.TensorProto.FLOAT or precision == "fp16"
        has_kernel = {
            "NPUPromptFlashAttention": is_half,
            "NPURotaryMul": first.shape.dim[-1].dim_value % 64 == 0,
            "NPUWeightQuantBatchMatmulV2": is_half and "910" in soc,
        }
        if not has_kernel.get(node.op_type, True):
            yield f"EZ3002: no kernel for {node.name}"


def _tensor_violations(graph, inferred):
    for info in (*graph.input, *graph.output):
        if not all(dim.dim_value > 0 for dim in info.type.tensor_type.shape.dim):
            yield f"E10001: {info.name} is empty or not static"
    for info in inferred.value_info:
        if any(dim.HasField("dim_value") and not dim.dim_value for dim in info.type.tensor_type.shape.dim):
            yield f"E10001: {info.name} is empty"
    for tensor in graph.initializer:
        if [entry.key for entry in tensor.external_data] not in ([], ["location"]):
            yield f"E10001: {tensor.name} has an offset or a checksum"


def _is_read_correctly(node):
    op, given = node.op_type, {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    operands = len(list(filter(None, node.input)))
    if re.match("Reduce", op):
        return (given.get("axes") or operands == 2) and not given.get("noop_with_empty_axes")
    activations = {name.lower() for name in given.get("activations", [])}
    is_usual = not (given.get("layout") or "clip" in given or activations - {b"sigmoid", b"tanh"})
    checks = {
        "ArgMax": not given.get("select_last_index"),
        "ArgMin": not given.get("select_last_index"),
        "Clip": operands > 1,
        "Conv": "kernel_shape" in given and given.get("auto_pad", b"NOTSET") == b"NOTSET",
        "ConvTranspose": "kernel_shape" in given,
        "GRU": given.get("linear_before_reset") and is_usual,
        "LSTM": not given.get("input_forget") and is_usual,
        "GatherND": not given.get("batch_dims"),
        "Gemm": operands == 3 or given.get("alpha", 1) == 1,
        "LayerNormalization": operands == 3,
        "MaxPool": len(node.output) == 1 and not given.get("storage_order"),
        "Resize": len(node.input) >= 3
        and not (given.get("antialias") or "axes" in given)
        and (given.get("mode") != b"nearest" or given.get("nearest_mode") == b"floor"),
        "Split": "split" in given or operands == 2,
        "Transpose": "perm" in given,
    }
    return checks.get(op, True)
