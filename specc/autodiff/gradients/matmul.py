"""Gradients of matrix products."""

import re
import string

from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError
from specc.ir.infer.shapes import broadcast
from specc.layout.size import Shape, product


def swapped(matrices: Term, rank: int) -> Term:
    return matrices.transpose([*range(rank - 2), rank - 1, rank - 2])


@gradient_of("MatMul", operands=None)
def matmul(at: GradientContext) -> Term:
    left, right, result = at.node.input(0).dims, at.node.input(1).dims, at.node.output().dims
    # A vector is a matrix of one row on the left, and of one column on the right.
    shapes = (left if len(left) > 1 else (1, *left), right if len(right) > 1 else (*right, 1))
    batch = result[: max(map(len, shapes)) - 2]
    full = (*batch, shapes[0][-2], shapes[1][-1])
    a, b, g = at.input(0).reshape(shapes[0], left), at.input(1).reshape(shapes[1], right), at.g.reshape(full, result)
    own = shapes[at.index]
    if at.index == 0:
        gradient = at.unbroadcast(g.op("MatMul", swapped(b, len(shapes[1]))), (*batch, *own[-2:]), own)
    elif len(own) == 2:  # one product over all rows, and not one for each matrix of the batch
        gradient = _rows(a, shapes[0]).op("Gemm", _rows(g, full), transA=1)
    else:
        gradient = at.unbroadcast(swapped(a, len(shapes[0])).op("MatMul", g), (*batch, *own[-2:]), own)
    return gradient.reshape(at.shape, own)


def _rows(tensor: Term, shape: Shape) -> Term:
    return tensor.reshape([product(shape[:-1]), shape[-1]], shape)


@gradient_of("Gemm", operands=None)
def gemm(at: GradientContext) -> Term:
    if at.index == 2:
        return at.unbroadcast(at.g) * at.number("beta", 1.0)
    a, b, g = at.input(0), at.input(1), at.g
    flip_a, flip_b = at.node.parameter("transA", 0), at.node.parameter("transB", 0)
    if at.index == 0:
        left, right, flips = (b, g, (flip_b, 1)) if flip_a else (g, b, (0, 1 - flip_b))
    else:
        left, right, flips = (g, a, (1, flip_a)) if flip_b else (a, g, (1 - flip_a, 0))
    return left.op("Gemm", right, transA=flips[0], transB=flips[1], alpha=at.node.parameter("alpha"))


@gradient_of("Einsum", operands=None)
def einsum(at: GradientContext) -> Term:
    """The result's gradient takes the operand's place in the equation."""
    words, result = _subscripts(at)
    own = words.pop(at.index)
    if len(set(own)) < len(own):
        raise UnsupportedError("specc cannot differentiate an Einsum that takes a diagonal")
    others = [index for index in range(len(at.node.inputs)) if index != at.index]
    shapes = [at.node.output().dims, *(at.node.input(index).dims for index in others)]
    lengths: dict[str, list[Shape]] = {}
    for word, shape in zip([result, *words], shapes, strict=True):
        for letter, length in zip(word, shape, strict=True):
            lengths.setdefault(letter, []).append((length,))
    kept = "".join(letter for letter in own if letter in lengths)
    gradient = at.g.op("Einsum", *map(at.input, others), equation=f"{','.join([result, *words])}->{kept}")
    gradient = gradient.unsqueeze(dim for dim, letter in enumerate(own) if letter not in lengths)
    made = [broadcast(*lengths.get(letter, [(1,)]))[0] for letter in own]
    if any(has != 1 and wants != 1 and has != wants for has, wants in zip(made, at.shape, strict=True)):
        raise UnsupportedError("its operands name one length in two ways; give those dimensions one name")
    gradient = gradient.sum(dim for dim, length in enumerate(at.shape) if length == 1 != made[dim])
    is_whole = all(has != 1 or wants == 1 for has, wants in zip(made, at.shape, strict=True))
    return gradient if is_whole else gradient.op("Expand", shape=at.shape)


def _subscripts(at: GradientContext) -> tuple[list[str], str]:
    """A letter for each dimension of the operands and the result."""
    equation = at.node.attrs["equation"].replace(" ", "")
    left, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in re.findall(r"\w", left) if left.count(letter) == 1))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    *words, result = (
        word.replace("...", spare[: value.rank - len(word) + 3][::-1])
        for word, value in zip([*left.split(","), result], [*at.node.operands, at.node.output()], strict=True)
    )
    return words, result
