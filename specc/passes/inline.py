"""Copying the body of a function, or of the branch that an If is sure to take, into the graph around it."""

from collections.abc import Mapping, Sequence

import onnx

from specc.errors import SpeccError
from specc.ir.graph import Call, Graph, Node, Value
from specc.ir.infer.control import taken_branch
from specc.ir.names import fresh
from specc.ir.read import GraphReader, identity
from specc.ir.schema import is_operator
from specc.ir.write_node import write_attributes
from specc.passes.rewrite import Editor, rewrite
from specc.source.structure import FunctionKey, callee, functions_of


def inline_functions(graph: Graph) -> None:
    """Replaces each call of a function by its body, in subgraphs too. It needs no shapes."""
    if functions := functions_of(graph.source.seeded):
        _inline_calls(graph, graph.nodes, functions)


def _inline_calls(graph: Graph, nodes: Sequence[Node], functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    for node in nodes:
        function = node.source and functions.get(callee(node.source))
        if not function or is_operator(node.op, node.opset, node.domain):
            for subgraph in node.subgraphs:
                _inline_calls(subgraph, subgraph.nodes, functions)
            continue
        is_used = f"{node.name}/{function.output[0]}" in graph.taken
        scope = f"{node.name}@{len(graph.values)}" if is_used else node.name
        body, call = instantiate(graph, function, node, scope), Call(node.name, node.op, node.path, graph, [])
        for actual, formal in zip(node.inputs, function.input, strict=False):
            call.arguments += [actual.name] if actual else []
            call.inputs += [graph.values[f"{scope}/{formal}"]] if actual else []
        for actual, formal in zip(node.writes, function.output, strict=False):
            if actual:
                complaint = f'nothing gives "{scope}/{formal}", which a function or a branch names as its result'
                node.release([actual])
                body.append(identity(graph, GraphReader(graph).find(f"{scope}/{formal}", complaint), actual))
                call.writes.append(actual)
        for inner in body:
            inner.calls = (*node.calls, call)
        graph.insert_before(node, body)
        graph.remove(node)
        _inline_calls(graph, body, functions)
        graph.calls.append(call)


def instantiate(graph: Graph, function: onnx.FunctionProto, call: Node, scope: str) -> list[Node]:
    """The function's nodes with the call's operands and attributes, and `scope` before every name."""
    given = {formal: actual for formal, actual in zip(function.input, call.inputs, strict=False) if actual}
    copies = [identity(graph, actual, graph.define(Value(f"{scope}/{formal}"))) for formal, actual in given.items()]
    absent = set(function.input) - given.keys()
    attributes = {default.name: default for default in function.attribute_proto} | write_attributes(call)
    reader = GraphReader(graph, lambda name: "" if name in absent else f"{scope}/{name}", attributes)
    return copies + reader.nodes(function.node)


def inline_branches(graph: Graph) -> bool:
    if is_changed := rewrite(graph, inline_branch, again=True, ops={"If"}):
        for body in graph.subgraphs():  # a body may not reuse a name from around it
            for name in body.values.keys() & graph.values.keys():
                body.rename(body.values[name], fresh(graph.taken, name))
    return is_changed


def inline_branch(emit: Editor, node: Node) -> list[str] | None:
    if (branch := taken_branch(node)) is None:
        return None
    if len(branch.outputs) != len(node.writes):
        raise SpeccError(f"{node!r} has {len(node.writes)} results, but its branch {len(branch.outputs)}")
    results, nodes = list(branch.outputs), branch.nodes
    branch.outputs.clear()
    branch.remove(nodes)
    for name, value in branch.values.items():
        value.name, value.declared = emit.fresh(f"{node.name}/{name}") if emit.graph.find(name) else name, None
        emit.graph.define(value)
    for inner in nodes:
        inner.signature = None  # its results' symbols are named after them
        for body in inner.subgraphs:
            body.parent = emit.graph
    emit.insert(nodes)
    return [value.name for value in results]
