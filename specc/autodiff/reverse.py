"""Reverse-mode differentiation: one walk back through the graph, with a rule for each node."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

from specc.autodiff import gradients  # noqa: F401 - importing the rules registers them
from specc.autodiff.forward import Appender
from specc.autodiff.rule import RULES, GradientContext, GradientRule
from specc.autodiff.terms import Term
from specc.errors import Faults, SpeccError, UndecidableError, UnsupportedError
from specc.ir.graph import FLOATS, Node, Value
from specc.ir.schema import SPECC
from specc.passes.decompose import decompose
from specc.spec.globs import grouped

STOP_KEY = "specc.stop_gradient"  # in the metadata of a node that no gradient passes

_Part = tuple[Term, Node | None]  # of a value's gradient, and the reader that it comes from
_STEPWISE = frozenset(["Ceil", "EyeLike", "Floor", "Hardmax", "RandomNormalLike", "RandomUniformLike", "Round", "Sign"])


@dataclass
class Backward:
    """The gradients, and what each new tensor has to do with the forward graph."""

    gradients: dict[str, Term] = field(default_factory=dict)  # by input; absent where the output does not depend on it
    made_for: dict[str, Node] = field(default_factory=dict)  # the forward node whose rule wrote each tensor
    mirrors: dict[Node, dict[str, Value]] = field(default_factory=dict)  # a node's gradients, and what they are of
    pieces: dict[str, dict[int, Term]] = field(default_factory=dict)  # in place of `gradients`: by input, then by stage
    sums: set[str] = field(default_factory=set)  # the additions for values that have several readers


def backward(
    emit: Appender,
    output: Value,
    inputs: Sequence[Value],
    before: Container[Node] = (),
    seed: Term | None = None,
    stage_of: Callable[[Node], int] | None = None,
) -> Backward:
    """Appends the nodes that give the gradient of the sum of `output`. The nodes in `before` do not count.

    `seed` is the gradient of `output` itself. With `stage_of`, what each stage adds to an input's gradient stays apart.
    """
    graph = emit.graph
    for value in (output, *inputs):
        if value.dtype not in FLOATS or value.sizes is None:
            message = (
                f"gradients need floating-point tensors of known rank, but {value!r} is {value.type_name or 'none'}"
            )
            raise SpeccError(message, place=graph.source.place)
    varying = _varying((node for node in graph.nodes if node not in before), inputs)

    def lacks_rule(node: Node) -> bool:
        takes_floats = any(value.dtype in FLOATS or not value.dtype for value in node.operands)
        return takes_floats and _rule_of(node) is None and not varying.isdisjoint(node.origin.writes)

    decompose(graph, lacks_rule)
    nodes = [node for node in graph.nodes if node not in before]
    walk, faults = _Reversal(emit, _varying(nodes, inputs)), Faults()
    if output in walk.varying:
        emit.scope = _scope(output.name)
        walk.parts[output] = [(seed or Term(emit, output.name, output.dtype).filled(1, output.dims), output.producer())]
    for node in reversed(nodes):
        if any(value in walk.parts for value in node.results):
            with faults.collect():
                walk.visit(node)
    faults.raise_any()
    for value in (value for value in inputs if value in walk.parts):
        if stage_of is None:
            walk.found.gradients[value.name] = walk.total(value, walk.parts[value])
            continue
        stages = grouped(walk.parts[value], lambda part: part[1] and stage_of(part[1]))
        walk.found.pieces[value.name] = {
            stage_of(own[0][1]) if own[0][1] else 0: walk.total(value, own) for own in stages
        }
    return walk.found


def _scope(name: str) -> str:
    return f"grad/{name.lstrip('/')}"


def _rule_of(node: Node) -> GradientRule | None:
    return None if node.domain not in ("", SPECC) else RULES.get(node.op)


def _varying(nodes: Iterable[Node], inputs: Iterable[Value]) -> set[Value]:
    """What a small change of the inputs can change. Quantized values count, so that they are refused and not lost."""
    varying = set(inputs)
    for node in nodes:
        if node.op not in _STEPWISE and not _is_stop(node) and not varying.isdisjoint(node.operands):
            varying.update(v for v in node.results if v.dtype in FLOATS or not v.dtype or "Quantize" in node.op)
    return varying


def _is_stop(node: Node) -> bool:
    return node.source is not None and any(entry.key == STOP_KEY for entry in node.source.metadata_props)


class _Reversal:
    def __init__(self, emit: Appender, varying: set[Value]) -> None:
        self.emit, self.varying = emit, varying
        self.parts: dict[Value, list[_Part]] = {}  # of each value's gradient, one from each reader
        self.found = Backward()

    def total(self, value: Value, parts: Sequence[_Part]) -> Term:
        # In the readers' order, a layer's branches come before its residual, and their partial sums are reduced once.
        total, *others = (term for term, _ in reversed(parts))
        self.emit.scope = _scope(f"{value.name}/total")
        for part in others:
            total += part
            self.found.sums.add(total.name)
        return total

    def visit(self, node: Node) -> None:
        incoming = [self.total(it, self.parts[it]) if it and it in self.parts else None for it in node.writes]
        mirrors = self.found.mirrors[node] = {g.name: v for g, v in zip(incoming, node.writes, strict=True) if g and v}
        self.emit.scope, first = _scope(node.name), len(self.emit.added)
        for index, value in enumerate(node.reads):
            if (
                value in self.varying
                and value
                and (part := self.ask(GradientContext(self.emit, node, incoming, index)))
            ):
                self.parts.setdefault(value, []).append((part, node))
                mirrors.setdefault(part.name, value)
        self.found.made_for.update((value.name, node) for new in self.emit.added[first:] for value in new.results)

    def ask(self, context: GradientContext) -> Term | None:
        node, rule = context.node, _rule_of(context.node)
        try:
            if rule is None:
                raise UnsupportedError(f"specc cannot differentiate {node.op}; write it with other operators")
            if rule.operands is not None and context.index not in rule.operands:
                raise UnsupportedError(f'specc cannot differentiate it by its operand "{context.x.name}"')
            if any(value.sizes is None for value in (*node.operands, *node.results)):
                raise UnsupportedError("the rank of one of its tensors is not known")
            return rule.gradient(context)
        except UnsupportedError as error:
            causes = [f"it {error.reason}"] if isinstance(error, UndecidableError) else error.args
            raise SpeccError(f"{node!r} has no gradient", *causes, place=self.emit.graph.source.place) from None
