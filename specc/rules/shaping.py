"""Operators that rearrange or repeat elements. A reshape that only merges or divides factors moves no data."""

import math
from collections.abc import Callable, Sequence

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.layout.size import Size, is_integral, is_static, quotient
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, Window


@rule_for("Transpose")
def transpose(node: Node) -> Rule:
    names = leading(node.input().rank)
    moved = [names[dim] for dim in node.parameter("perm") or reversed(range(len(names)))]
    return loops(node, f"... -> {' '.join(moved)}", matrix=names, moves=True)


@rule_for("Flatten Reshape Squeeze Unsqueeze")
def reshape(node: Node) -> Rule:
    source, target = node.input().dims, node.output().dims
    node.parameter("shape")  # a target that only running tells cannot be made local
    if 0 in source + target:
        raise UnsupportedError
    before, after, sizes = _common_factors(source, target)

    def localise(local: Local) -> str:
        return local.emit.reshape(local.input(), local.result_shape(), local.operand_shape())

    # Squeeze with no axes would also drop a dimension that splitting has cut down to 1.
    needs_target = node.op == "Reshape" or (node.op == "Squeeze" and node.parameter("axes") is None)
    return loops(
        node,
        f"{before}, - -> {after}",
        sizes=sizes,
        matrix=[word.split("*")[0] for word in before.split()],
        moves=True,
        localise=localise if needs_target else None,
    )


def _common_factors(source: Sequence[Size], target: Sequence[Size]) -> tuple[str, str, dict[str, Size]]:
    """Writes both shapes as products of the factors that they share, taken from the front and then from the back."""
    rests = (list(source), list(target))
    fronts: tuple[list[list[str]], ...] = tuple([[] for _ in rest] for rest in rests)
    backs: tuple[list[list[str]], ...] = tuple([[] for _ in rest] for rest in rests)
    sizes: dict[str, Size] = {}

    def name(size: Size) -> str:
        sizes[f"f{len(sizes)}"] = size
        return f"f{len(sizes) - 1}"

    def take(end: Callable[[list[int]], int], words: tuple[list[list[str]], ...]) -> None:
        while all(pending := [[dim for dim, size in enumerate(rest) if size != 1] for rest in rests]):
            ends = [end(open_dims) for open_dims in pending]
            lengths = [rest[dim] for rest, dim in zip(rests, ends, strict=True)]
            if (factor := _shared_factor(*lengths)) == 1:
                return
            word = name(factor)
            for side, dim in enumerate(ends):
                words[side][dim].append(word)
                rests[side][dim] = quotient(lengths[side], factor) or 1
            if factor not in lengths:
                return  # past a factor that ends neither dimension, the two no longer line up

    take(min, fronts)
    take(max, backs)
    texts = [
        " ".join(
            "*".join([*front, *([name(size)] if size != 1 or not front + back else []), *reversed(back)])
            for front, size, back in zip(fronts[side], rests[side], backs[side], strict=True)
        )
        for side in (0, 1)
    ]
    return texts[0], texts[1], sizes


def _shared_factor(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return math.gcd(first, second)
    for part, whole in ((first, second), (second, first)):
        if (rest := quotient(whole, part)) is not None and is_integral(rest):
            return part
    return 1


@rule_for("Expand ConstantOfShape")
def expand(node: Node) -> Rule:
    parameter = "shape" if node.op == "Expand" else "input"
    target, names = node.parameter(parameter), leading(node.output().rank)

    def localise(local: Local) -> Sequence[str]:
        aligned = zip(names, local.result_shape(), [1] * (len(names) - len(target)) + target, strict=True)
        return local.again(**{parameter: [mine if local.is_split(name) else asked for name, mine, asked in aligned]})

    operands = "..., -" if node.op == "Expand" else "-"
    return loops(node, f"{operands} -> ...", broadcast=True, free=names, moves=node.op == "Expand", localise=localise)


@rule_for("Tile")
def tile(node: Node) -> Rule:
    repeats = {f"r{dim}": count for dim, count in enumerate(node.parameter("repeats"))}
    tiled = " ".join(f"r{dim}*d{dim}" for dim in range(len(repeats)))
    return loops(node, f"..., - -> {tiled}", sizes=repeats, matrix=leading(len(repeats)), moves=True)


@rule_for("Pad")
def pad(node: Node) -> Rule:
    """Padding with a constant shifts the blocks, like a window of one element. Other modes need the dimension whole."""
    shape, pads = node.input().dims, node.parameter("pads")
    names = [f"d{axis % len(shape)}" for axis in node.parameter("axes") or range(len(shape))]
    ends = {name: pads[index :: len(names)] for index, name in enumerate(names)}
    padded = {name: pair for name, pair in ends.items() if pair != [0, 0]}
    is_plain = (
        node.parameter("mode", "constant") == "constant" and is_static([*shape, *pads]) and min(pads, default=0) >= 0
    )
    windows = {name: Window(1, 1, before) for name, (before, _) in padded.items() if is_plain}

    def localise(local: Local) -> Sequence[str]:
        own = [local.padding(name) if name in windows and local.is_split(name) else ends[name] for name in names]
        return local.again(pads=[pair[end] for end in (0, 1) for pair in own])

    return loops(
        node,
        "..., -, -, - -> ...",
        whole=padded.keys() - windows.keys(),
        windows=windows,
        least={name: max(padded[name]) + 1 for name in windows},  # so that no piece is all padding
        localise=localise,
    )


@rule_for("Trilu")
def trilu(node: Node) -> Rule:
    """In a block of the matrix, the diagonal is shifted by the block's offsets."""

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split("row", "column"):
            return local.again()
        emit = local.emit
        row, column = (local.offset(name) if local.is_split(name) else emit.scalar(0) for name in ("row", "column"))
        diagonal = local.input(1) if local.node.has_input(1) else emit.scalar(0)
        return local.again(k=emit.op("Add", diagonal, emit.op("Sub", row, column)))

    return loops(node, "... row column, - -> ... row column", in_blocks=["row", "column"], localise=localise)


@rule_for("Det")
def determinant(node: Node) -> Rule:
    return loops(node, "... _ _ -> ...")
