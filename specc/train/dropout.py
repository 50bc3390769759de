"""Dropout as a function of the step's number and each element's place, so that no mesh, part or resume changes it."""

from collections.abc import Callable

from onnx import TensorProto

from specc.autodiff.terms import Term
from specc.errors import SpeccError, UndecidableError
from specc.ir.graph import Graph, Node
from specc.layout.size import Size, symbols
from specc.passes.rewrite import Editor, rewrite

_PRIME = 2**31 - 1  # the product of two residues fits int64
_STRIDE, _SHIFTS = 1_103_515_245, (362_436_069, 521_288_629)


def hash_dropouts(graph: Graph, rows: Size, number: Callable[[], str], first_row: Callable[[], str] | None) -> None:
    """The callables give the step's inputs. `rows` is the length of the batch, or of a part that has a first row."""

    def rule(emit: Editor, node: Node) -> list[str] | None:
        try:
            if node.op != "Dropout" or not node.parameter("training_mode", False):
                return None
        except UndecidableError:
            raise SpeccError(
                f"only running tells whether {node!r} is in training mode", "give that with --fix"
            ) from None
        x = Term(emit, node.input().name, node.input().dtype)
        ratio = Term(emit, node.input(1).name, node.input(1).dtype) if node.has_input(1) else x.constant(0.5)
        key = _mixed(_mixed(Term(emit, number(), TensorProto.INT64)) + node.attrs.get("seed", 0) % _PRIME)
        drawn = _uniform(key, node.input().dims, rows, first_row)
        least = (ratio.cast(TensorProto.FLOAT) * _PRIME).cast(TensorProto.INT64)
        is_kept = Term(emit, drawn.op("GreaterOrEqual", least).name, TensorProto.BOOL)
        return [(x * (is_kept.cast(x.dtype) / (1 - ratio).cast(x.dtype))).name, is_kept.name]

    rewrite(graph, rule)


def _uniform(key: Term, shape: tuple[Size, ...], rows: Size, first_row: Callable[[], str] | None) -> Term:
    """Residues: the product of a hash of each element's row and one of its column. Only that has the whole shape."""
    emit, hashes = key.emit, [key, _mixed(key + 1)]
    has_rows = (dim for dim, length in enumerate(shape) if set(symbols(rows)) & set(symbols(length)))
    batch = next(has_rows, 0 if isinstance(rows, int) else None)
    for dim, length in enumerate(shape):
        places = key.named(emit.op("Range", emit.scalar(0), emit.scalar(length), emit.scalar(1)))
        if first_row and dim == batch:
            places += key.named(first_row()) * key.named(emit.scalar(length)) / key.named(emit.scalar(rows))
        is_last = int(dim == len(shape) - 1)
        hashes[is_last] = _mixed(
            hashes[is_last] + (places * _STRIDE).op("Mod", _PRIME).unsqueeze(range(1, len(shape) - dim))
        )
    return (hashes[0] * hashes[1]).op("Mod", _PRIME)


def _mixed(x: Term) -> Term:
    x = x.op("Mod", _PRIME)
    for shift in _SHIFTS:
        x = (x * (x + shift) + _STRIDE).op("Mod", _PRIME)
    return x
