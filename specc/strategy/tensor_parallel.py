"""Megatron's plan, found from the data flow: layers in `column` and `row` pairs, and tables split by vocabulary."""

from collections import Counter
from collections.abc import Iterable, Mapping

from specc.errors import some, warn
from specc.ir.graph import Graph, Node, Value, downstream
from specc.ir.weights import picks_experts, weights_of
from specc.layout.mesh import Axis, count_of
from specc.layout.size import evaluate
from specc.plan.constraints.linear import Block, Blocks
from specc.plan.constraints.regions import has_weight
from specc.rules import Rules, slots
from specc.rules.rule import Kind
from specc.spec.match.annotations import Annotations

# Below this share of the weights, a layer that is not one of a stack, such as a pooler, is not worth a collective.
_SMALL = 0.02
_DWARFED = 4  # times the weights for each sum, which a block must have to take a layer from one that comes first
_ADAPTER = 0.1  # of its layer's weights, at most
_EVEN_ENOUGH = 1.02  # the longest piece over an even share

_Layers = dict[Node, tuple[int, int]]  # each with its loops over input and output features


class TensorParallel:
    """What `--tp` annotates: a key for each node in `roles`, and the vocabulary's dimension of each of `tables`."""

    def __init__(
        self, graph: Graph, rules: Rules, axis: Axis, user: Annotations, blocks: Blocks, whole_experts: bool
    ) -> None:
        self.graph, self.rules, self.axis, self.user = graph, rules, axis, user
        self.layers = {
            node: features for node in graph.nodes if (features := rules[node].features) and has_weight(node)
        }
        self.total = _weight_bytes(node for node in graph.nodes if not all(it.from_weights for it in node.results))
        self.left = {node for node in self.layers if not user.constrains(node)}
        self.roles: dict[Node, str] = {}
        self.inside: set[Node] = set()  # all the nodes of the blocks that are split
        self._split_experts(whole_experts)
        self._split_blocks(blocks)
        self._split_heads()
        self.roles = {node: self.roles[node] for node in self.layers if node in self.roles}
        self.tables = self._tables()

    def _take(self, roles: Mapping[Node, str]) -> None:
        self.roles |= roles
        self.left -= roles.keys()

    def _split_experts(self, whole_experts: bool) -> None:
        """One node holds both layers of such a block."""
        for node, (_, made) in self.layers.items():
            rule = self.rules[node]
            if rule.experts is not None and node in self.left:
                can_deal, can_slice = (rule.loops[loop].kind is Kind.REDUCED for loop in (rule.experts, made))
                can_slice = can_slice and made != rule.experts and evaluate(rule.loops[made].size) >= self.axis.size
                if can_deal or can_slice:
                    self._take({node: "experts" if can_deal and (whole_experts or not can_slice) else "column"})

    def _split_blocks(self, blocks: Blocks) -> None:
        found = (blocks.around(node, made, (self.axis,)) for node, (_, made) in self.layers.items())
        members = {block: _roles(block, self.layers) for block in dict.fromkeys(found) if block}
        sizes = {block: _weight_bytes(roles) for block, roles in members.items()}
        gains = {block: size / max(_major(block.main.ends), 1) for block, size in sizes.items()}
        rivals = {node: gains[block] for block in sorted(members, key=gains.__getitem__) for node in members[block]}

        def order(block: Block) -> tuple[bool, ...]:
            """An adapter's layers yield to the block that they adapt. Otherwise the fewest collectives go first."""
            is_dwarfed = any(rivals[node] > _DWARFED * gains[block] for node in members[block])
            return is_dwarfed, block.main.has_norm, _major(block.main.ends) > 1

        repeats = Counter(sizes.values())
        uneven: dict[str, list[Node]] = {}
        for block in sorted(members, key=order):
            is_minor = bool(block.main.ends) and repeats[sizes[block]] == 1 and sizes[block] < _SMALL * self.total
            if self.left.issuperset(members[block]) and not is_minor:
                self._take(members[block])
                self.inside.update(block.main.places)
                uneven.setdefault(_unevenness(block, self.axis), []).append(next(iter(members[block])))
        for note in filter(None, uneven):
            warn(f"at {some(uneven[note])}, {note}")

    def _split_heads(self) -> None:
        """A head is worth splitting even where what follows, such as a softmax, must then communicate."""
        for node in _last(self.graph, self.layers):
            can_split = self.rules[node].loops[self.layers[node][1]].kind is Kind.FREE
            if node in self.left and can_split and _weight_bytes([node]) >= _SMALL * self.total:
                self._take({node: "column"})

    def _tables(self) -> list[tuple[Value, int]]:
        """The largest that the inputs index and its like, and others until those that are left hardly count."""
        found = self._indexed()
        largest = max((it.nbytes for it in found), default=0)
        found = {it: dim for it, dim in found.items() if 2 * it.nbytes > largest or not self._only_enters_blocks(it)}
        left, chosen = sum(it.nbytes for it in found), []
        for value in sorted(found, key=lambda value: -value.nbytes):
            if 2 * value.nbytes > largest or left * (self.axis.size - 1) > 2 * _SMALL * self.total:
                chosen.append(value)
                left -= value.nbytes
                if isinstance(rows := value.dims[found[value]], int) and _is_lopsided(rows, self.axis.size):
                    cause = f'the {rows} rows of "{value.name}" are split unevenly over {self.axis.size} ranks'
                    warn(f"{cause}; {_dividing(rows, self.axis)}")
        return [(value, dim) for value, dim in found.items() if value in chosen]

    def _only_enters_blocks(self, table: Value) -> bool:
        """Tells whether its rows go straight into split blocks, as rotary angles do, and so join no other sum."""
        reached, seen = [table], set[Node]()
        for value in reached:
            readers = {node for node, _ in value.uses()} - seen
            if value.is_graph_output() or not readers.isdisjoint(self.layers):
                return False
            seen |= readers
            reached += [result for node in readers - self.inside for result in node.results]
        return True

    def _indexed(self) -> dict[Value, int]:
        from_inputs, found = downstream(self.graph, (it for it in self.graph.inputs if not it.is_weight)), {}
        for node in self.graph.nodes:
            if from_inputs.isdisjoint(node.reads):
                continue
            if (loop := (rule := self.rules[node]).lookup) is None or node in self.inside or picks_experts(node):
                continue
            tables = [
                (it, own) for _, it, own in slots(node, rule) if it.is_weight and it.rank > 1 and (loop,) in own.dims
            ]
            for value, tensor in tables[:1] if not self.user.constrains(node) else ():
                found[value] = tensor.dims.index((loop,))
        return found


def _roles(block: Block, layers: _Layers) -> dict[Node, str]:
    return {
        node: "row" if loop == layers[node][0] else "column"
        for region, _ in block.splits
        for node, (loop, _) in region.places.items()
        if loop in layers.get(node, ())
    }


def _major(layers: Iterable[Node]) -> int:
    """How many are no adapters, whose sum joins that of their layer."""
    sizes = [_weight_bytes([layer]) for layer in layers]
    return sum(size > _ADAPTER * max(sizes) for size in sizes)


def _weight_bytes(nodes: Iterable[Node]) -> int:
    return sum(value.nbytes for value in weights_of(nodes))


def _last(graph: Graph, layers: _Layers) -> list[Node]:
    """The layers that no other layer follows."""
    followed: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if node in layers or node in followed:
            followed.update(value.producer() for value in node.operands)
    return [node for node in layers if node not in followed]


def _unevenness(block: Block, axis: Axis) -> str:
    size = block.main.size
    if len(block.splits) > 1:
        sharing = count_of(block.splits[1][1])
        return f"the {size} heads or groups are each held by {sharing} ranks; {_dividing(size, axis)}"
    if _is_lopsided(size, axis.size):
        return f"{size} heads, groups or features are split unevenly over {axis.size} ranks; {_dividing(size, axis)}"
    return ""


def _is_lopsided(size: int, ranks: int) -> bool:
    """A row more or less of a vocabulary is not worth a word."""
    return -(-size // ranks) * ranks > size * _EVEN_ENOUGH


def _dividing(size: int, axis: Axis) -> str:
    """Only degrees near the one that was asked for are of use."""
    degrees = [str(degree) for degree in range(2, 2 * axis.size + 1) if size % degree == 0]
    return f"{' or '.join(degrees)} ranks would divide them" if degrees else "no number of ranks near that divides them"
