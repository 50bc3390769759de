"""Rewriting a rank's graph into what ATC parses and HCCL runs. A node that cannot be stays as it is, for the host."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx

from specc.ascend.chips.operators import no_parser, parsed_opsets
from specc.ascend.chips.target import Target
from specc.ascend.legalise import spatial  # noqa: F401 - it registers rules
from specc.ascend.legalise.collectives import flatten
from specc.ascend.legalise.doubts import note_doubts
from specc.ascend.legalise.findings import Findings, cause_of
from specc.ascend.legalise.fused import fused_form
from specc.ascend.legalise.kernels import PrecisionError, check_kernels
from specc.ascend.legalise.precision import keep_precision
from specc.ascend.legalise.scaling import scale_into_float16
from specc.ascend.legalise.simplify import fold_again, simplify
from specc.ascend.legalise.standard import RULES, int64_indices
from specc.errors import UnsupportedError, flag_text
from specc.gc_pause import gc_paused
from specc.ir.collectives import POINT_TO_POINT
from specc.ir.graph import Graph, Node, Value, producers
from specc.ir.infer.huawei import is_huawei, is_integer_product
from specc.ir.infer.node import infer_node
from specc.ir.phases import MARKER
from specc.ir.schema import SPECC
from specc.ir.write_node import value_info
from specc.passes.opset import check_moved, convert
from specc.passes.pipeline import run_passes
from specc.passes.rewrite import Editor, has_static_shape, rewrite

_HEAVY = re.compile("Ascend|Attention|Conv|Einsum|GRU|Gemm|LSTM|MatMul|NMS|NPU|RoiAlign")

_Results = str | Sequence[str] | None


class Legal(NamedTuple):
    """A rank's graph that ATC can take.

    The graph's opsets are still the source's, as are those of the nodes `on_host`. The others are the target's.
    """

    graph: Graph
    on_host: set[Node]
    kept: set[Node]  # that ATC must not narrow


@gc_paused()
def legalise(graph: Graph, target: Target, findings: Findings, caches: Mapping[str, str]) -> Legal | None:
    """Takes a simplified graph. Returns `None` if an input has no static shape, or if a node is refused.

    `caches` names the inputs that hold only zeros and what an output gave in earlier calls, each with that output.
    """
    legal, refusals, has_static_inputs = (
        Legal(graph, set(), set()),
        findings.refusals,
        all(map(_is_settled, graph.inputs)),
    )

    def rewrite_for_atc(graph: Graph) -> None:
        causes = _rewrite(graph, target, findings if has_static_inputs else None)
        for node, cause in causes.items() if has_static_inputs and findings.refusals == refusals else ():
            findings.move(node, *cause)
            legal.on_host.add(node)

    def keep_in_float32(graph: Graph) -> None:
        legal.kept.update(keep_precision(graph, legal.on_host, target))

    def scale_for_float16(graph: Graph) -> None:
        if target.protects and target.narrows:
            carried = {value: graph.values[caches[value.name]] for value in graph.inputs if value.name in caches}
            legal.kept.update(scale_into_float16(graph, legal.on_host | legal.kept, target, carried))

    run_passes(graph, [rewrite_for_atc])
    if not has_static_inputs or findings.refusals > refusals:
        return None
    run_passes(graph, [keep_in_float32, scale_for_float16])
    note_doubts([node for node in graph.nodes if node not in legal.on_host], legal.kept, target, findings)
    return legal


def _rewrite(graph: Graph, target: Target, findings: Findings | None) -> dict[Node, tuple[str, ...]]:
    """Gives the nodes that are left, each with the reason, which is empty where it lies with an earlier node."""
    causes: dict[Node, tuple[str, ...]] = dict.fromkeys(_islands(graph, target), ())

    def rule(emit: Editor, node: Node) -> _Results:
        if node in causes:
            return None
        try:
            results = _collective(emit, node, target) if node.domain == SPECC else _for_atc(emit, node, target)
            _check_emitted(emit, node, target)
            return results
        except UnsupportedError as error:
            if findings and (node.domain == SPECC or is_huawei(node) or isinstance(error, PrecisionError)):
                findings.refuse(node, *cause_of(error))
            causes[node] = cause_of(error) if all(map(_is_settled, node.operands)) else ()
            return None

    rewrite(graph, rule, opsets := {"": target.opset, SPECC: 1})
    rewrite(graph, lambda emit, node: None if node in causes else int64_indices(emit, node), opsets)
    fold_again(graph)
    return {node: cause for node, cause in causes.items() if node in graph.position}


def _islands(graph: Graph, target: Target) -> set[Node]:
    """Light work between nodes of the host, which is not worth the way to the NPU and back."""
    hosted = {
        node for node in graph.nodes if node.domain != SPECC and not (_is_parsed(node, target) and _has_shapes(node))
    }
    after, before = set(hosted), set(hosted)
    after.update(node for node in graph.nodes if any(value.producer() in after for value in node.operands))
    for node in (node for node in reversed(graph.nodes) if node in before):
        before.update(producers(node.operands))
    islands = (after & before) - hosted
    heavy = [node for node in islands if node.domain or node.subgraphs or _HEAVY.search(node.op)]
    islands.difference_update(heavy)
    for node in heavy:  # with all that is joined to them
        readers = (reader for value in node.results for reader, _ in value.uses())
        heavy += (joined := islands.intersection([*readers, *(value.producer() for value in node.operands)]))
        islands -= joined
    return islands


def _is_parsed(node: Node, target: Target) -> bool:
    return (node.domain, node.op) in RULES or target.opset in parsed_opsets(node.op, node.domain)


def _has_shapes(node: Node) -> bool:
    return all(map(_is_settled, (*node.operands, *([it for it in node.results if it.is_read] or node.results))))


def _is_settled(value: Value) -> bool:
    return value.container is not None or (has_static_shape(value) and (value.known is None or bool(value.constant)))


def _check_types(values: Sequence[Value], target: Target) -> None:
    for value in values:
        if value.container is not None:
            raise UnsupportedError("uses a sequence, map or optional")
        if value.dtype and not target.has_type(value.type_name):
            name = "strings" if value.dtype == onnx.TensorProto.STRING else value.type_name
            raise UnsupportedError(f"uses {name}, which ATC does not compile for {target.soc}")


def _collective(emit: Editor, node: Node, target: Target) -> _Results:
    if node.op == MARKER:
        return None
    if node.op == "HostCall":
        raise UnsupportedError("calls a Python function, which a package cannot hold")
    offered = target.family.collectives(target.devices)  # none where there is no HCCL, which is told once
    if offered and node.op not in offered:
        advice = f"compile with {flag_text('--soc', target.soc)}, which plans with the collectives that it has"
        raise UnsupportedError(
            f"is a collective that {target.soc} does not offer to {target.devices} devices",
            "compile without pipeline stages" if node.op in POINT_TO_POINT else advice,
        )
    if not all(map(_is_settled, values := (*node.operands, *node.results))):
        raise UnsupportedError(
            "has a shape that is known only at run time, and HCCL's buffers are planned before",
            "compile for one device, or annotate that part of the model as replicated",
        )
    _check_types(values, target)
    return flatten(emit, node, target.family)


def _for_atc(emit: Editor, node: Node, target: Target) -> _Results:
    if not _is_parsed(node, target):
        raise no_parser(node.op, node.domain, target.opset)
    if not _has_shapes(node):
        raise UnsupportedError("has a result whose shape is known only at run time")
    is_rewritten = node.op in ("DequantizeLinear", "GatherBlockQuantized")  # their stored codes may have any type
    _check_types([it for it in (*node.operands, *node.results) if not (is_rewritten and it.constant)], target)
    if is_huawei(node) or (is_integer_product(node) and node.op != "Conv"):
        return emit.again(node)
    if node.op == "If":
        return _branching(emit, node, target)
    return fused_form(emit, node, target) or RULES.get((node.domain, node.op), convert)(emit, node)


def _check_emitted(emit: Editor, source: Node, target: Target) -> None:
    for node in emit.added:
        if node.domain != SPECC and emit.opset not in parsed_opsets(node.op):
            raise no_parser(node.op, node.domain, emit.opset)
    check_moved(emit, source)
    check_kernels(emit.added, source, target)


def _branching(emit: Editor, node: Node, target: Target) -> list[str]:
    """Legalises a copy of an If, since the host needs the branches as they were if ATC cannot take both."""
    scratch = Editor(node.graph)
    scratch.start(node)
    scratch.again(node)
    (twin,) = scratch.added
    try:
        infer_node(twin)
        for name in ("then_branch", "else_branch"):
            _legalise_branch(twin.attrs[name], target)
        return convert(emit, twin)
    finally:
        node.graph.remove(twin)


def _legalise_branch(branch: Graph, target: Target) -> None:
    """ATC finds a parameter only among the branch's own constants, and takes its results only from nodes."""
    simplify(branch, target.opset)
    for node, cause in _rewrite(branch, target, None).items():
        problem, *advice = cause or ("has an operand whose shape is known only at run time",)
        raise UnsupportedError(f"holds {node.origin!r}, which {problem}", *advice)
    branch.opsets = {"": target.opset}
    emit = Editor(branch)
    outside = {value: emit.constant(value.known) for value in branch.outer_values if value.known is not None}
    for node in branch.nodes:
        for index, operand in enumerate(node.inputs):
            if operand and operand in outside:
                node.replace_input_with(index, emit.value(outside[operand]))
    for index, value in enumerate(branch.outputs):
        branch.outputs[index] = emit.value(emit.op("Identity", value.name))
        branch.outputs[index].declared = value_info(value).type
    for value in branch.values.values():
        value.declared = value.declared if value.is_graph_output() else None
