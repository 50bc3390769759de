"""Asking onnxruntime about a few nodes while compiling."""

from collections.abc import Mapping
from typing import Any

import onnx

from specc.ir.graph import Node, Value
from specc.ir.schema import parse_type
from specc.ir.write_node import model_of, write_node, write_type
from specc.source.constant import Array, onnx_type

_LOADED: set[tuple[object, ...]] = set()  # the operators, opsets and types that `can_load` has seen load


def _loading(node: Node, fed: Mapping[Value, onnx.TypeProto]) -> tuple[bytes, Any]:
    """A model of the node with its other operands stored, and options for a quiet session that leaves it as it is."""
    import onnxruntime

    graph = onnx.GraphProto(name="node", node=[write_node(node)], output=[{"name": it.name} for it in node.results])
    for value in dict.fromkeys(node.operands):
        if value in fed or not value.constant:
            graph.input.add(name=value.name, type=fed.get(value))
        else:  # stored rather than fed: onnxruntime takes no 4-bit arrays
            graph.initializer.append(value.constant.embedded())
            graph.initializer[-1].name = value.name
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return model_of(graph, opsets_of(node)).SerializeToString(), options


def opsets_of(node: Node) -> dict[str, int]:
    """While a graph moves to another opset, its nodes are of both."""
    return node.graph.opsets | {node.domain: node.opset}


def run_node(node: Node, feeds: Mapping[Value, Array] | None = None) -> list[Array] | None:
    """Its results, for `feeds` and its other operands' constants. `None` where onnxruntime cannot run it."""
    import onnxruntime

    feeds = feeds or {}
    model, options = _loading(node, {value: write_type(onnx_type(it.dtype), None) for value, it in feeds.items()})
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return list(session.run(None, {value.name: array for value, array in feeds.items()}))
    except Exception:  # onnxruntime's errors share no narrower base
        return None


def can_load(node: Node) -> bool:
    """Tells whether onnxruntime has a kernel or a function body for the node, with operands of these types."""
    import onnxruntime

    form = node.domain, node.op, node.opset, *(value.dtype for value in (*node.operands, *node.results))
    if form not in _LOADED:
        model, options = _loading(node, {value: write_type(value.dtype, None) for value in node.operands})
        try:
            onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception:  # which an attribute may have caused, so it is not remembered
            return False
        _LOADED.add(form)
    return True


def output_types(node: Node, fed: Mapping[Value, onnx.TypeProto]) -> dict[str, onnx.TypeProto]:
    """As onnxruntime infers them, if it can. The session is not initialised, so the CPU needs no kernel for them."""
    from onnxruntime.capi import onnxruntime_pybind11_state

    model, options = _loading(node, fed)
    try:
        session = onnxruntime_pybind11_state.InferenceSession(options, model, False, False)
        return {output.name: parse_type(output.type, output.shape) for output in session.outputs_meta}
    except Exception:
        return {}
