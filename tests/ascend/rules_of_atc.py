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


def is_before_a2(soc):
    return bool(re.fullmatch(r"Ascend(310.*|910(Pro|Premium)?[AB])", soc))


def kernel_violations(model, soc, precision, kept=()):
    """Finds the nodes that have neither an AI Core nor an AI CPU kernel, among those whose types ONNX can infer."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type for info in (*inferred.input, *inferred.value_info, *inferred.output)}
    only_half = {"GRU", *(["MaxPool", "LSTM"] if is_before_a2(soc) else [])}
    only_half |= {"Conv", "ConvTranspose"} if is_before_a2(soc) and "310B" not in soc else set()
    for node in (node for node in model.graph.node if node.input and node.input[0] in types):
        first, narrows = types[node.input[0]], precision not in ("origin", "mixed_bfloat16") and node.name not in kept
        is_half = first.elem_type != onnx.TensorProto.FLOAT or narrows
        if node.op_type == "NPURotaryMul":
            has_kernel = first.shape.dim[-1].dim_value % 64 == 0
        elif node.op_type == "NPUPromptFlashAttention":  # a 310P takes no pse_shift
            has_kernel = is_half and (not is_before_a2(soc) or len(node.input) == 3)
        elif node.op_type == "NPUWeightQuantBatchMatmulV2":
            has_kernel = is_half and not is_before_a2(soc)
        elif node.op_type == "MaxPool" and first.elem_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8):
            has_kernel = False
        else:
            has_kernel = is_half or node.op_type not in only_half
        if not has_kernel:
            yield f"EZ3002: no kernel for {node.name}"


def aipp_violations(input_format, precision):
    if input_format not in ("NCHW", "NHWC"):
        yield "E10016: Aipp takes NCHW or NHWC"
    if precision in ("origin", "mixed_bfloat16"):
        yield "EZ3002: Aipp has no kernel that gives float32"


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
        "AveragePool": given.get("auto_pad") != b"SAME_LOWER",
        "Dropout": operands < 3,
        "MaxPool": len(node.output) == 1
        and not (given.get("storage_order") or given.get("auto_pad") == b"SAME_LOWER")
        and (set(given.get("dilations", [1])) == {1} or len(given["dilations"]) == 3),
        "NPUPromptFlashAttention": operands == len(node.input) and operands in (3, 5, 7, 9, 12),
        "Resize": len(node.input) >= 3
        and not (given.get("antialias") or "axes" in given)
        and (given.get("mode") != b"cubic" or (given["cubic_coeff_a"], given["exclude_outside"]) == (-0.75, 0))
        and (given.get("mode") != b"nearest" or given.get("nearest_mode") == b"floor"),
        "RoiAlign": given.get("mode") != b"max",
        "Split": "split" in given or operands == 2,
        "Transpose": "perm" in given,
    }
    return checks.get(op, True)
