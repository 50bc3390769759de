"""Lengths of dimensions: integers, or polynomials in symbols that are never negative."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.errors import SpeccError, UndecidableError

# What costs assume of a dimension that the user has not bound.
ASSUMED_LENGTH = 64

_LONGEST_FORMULA = 500  # characters
_MOST_TERMS = 10_000
_MOST_COMBINATIONS = 1 << 22  # of bounded symbols, which are tried one by one


Function = Literal["Min", "Max", "Div", "Broadcast", "Scale"]


class Symbol(NamedTuple):
    """An input's dimension, one that only running tells (`opaque`), or a function of two sizes."""

    name: str
    kind: Literal["input", "opaque"] | Function = "input"
    operands: tuple["Size", ...] = ()
    bounds: tuple[int, ...] = ()  # the least and the most that an input's dimension can be, if that is known


Monomial = tuple[Symbol, ...]
Coefficient = int | Fraction
Terms = tuple[tuple[Monomial, Coefficient], ...]


class Polynomial:
    """A size that is not a constant. Coefficients are fractions where a dimension is cut: `batch/2`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: "Size") -> "Size":
        return _from_terms([*self.terms, *terms(other)]) if isinstance(other, _SIZES) else NotImplemented

    def __mul__(self, other: "Size") -> "Size":
        return _multiply(self, other) if isinstance(other, _SIZES) else NotImplemented

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "+".join(_term_text(*term) for term in self.terms).replace("+-", "-")


Size = int | Polynomial
_SIZES = (int, Polynomial, Integral)  # a length times 0.5 is no length
Shape = tuple[Size, ...]


def symbol(name: str, kind: Literal["input", "opaque"] = "input") -> Polynomial:
    return as_size(Symbol(name, kind))


def size_between(name: str, low: int, high: int) -> Size:
    """Returns an input's dimension that is known to lie from `low` to `high`. Comparisons use those bounds."""
    return low if low == high else as_size(Symbol(name, bounds=(low, high)))


def as_size(atom: Symbol) -> Polynomial:
    return Polynomial((((atom,), 1),))


def terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Polynomial) else (((), int(size)),)


def symbols(size: Size) -> Iterator[Symbol]:
    """The input and opaque symbols that `size` depends on."""
    for monomial, _ in terms(size):
        for atom in monomial:
            if not atom.operands:
                yield atom
            for operand in atom.operands:
                yield from symbols(operand)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def is_static(shape: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in shape)


def is_unwieldy(size: Size | None) -> bool:
    """Whether it is better taken as unknown. A formula can double with each operator, as in a chain of Slices."""
    return isinstance(size, Polynomial) and len(repr(size)) > _LONGEST_FORMULA


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The exact quotient, if there is one. A symbolic one may have fractional coefficients."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    return _long_division(dividend, divisor)


def divide(dividend: Size, divisor: Size) -> Size:
    """The quotient of a division that is known to be exact."""
    result = quotient(dividend, divisor)
    if result is None:
        raise ArithmeticError(f"{divisor} does not divide {dividend}")
    return result


def is_integral(size: Size) -> bool:
    """Whether `size` is an integer whatever its symbols are."""
    return isinstance(size, int) or all(coefficient.denominator == 1 for _, coefficient in terms(size))


def can_divide(divisor: Size, dividend: Size) -> bool:
    """Whether the division is exact, or becomes so by requiring multiples of the inputs' dimensions."""
    result = quotient(dividend, divisor)
    return result is not None and all(
        coefficient.denominator == 1 or any(atom.kind == "input" for atom in monomial)
        for monomial, coefficient in terms(result)
    )


def at_least(left: Size, right: Size) -> bool:
    """Whether `left >= right` is certain."""
    difference = left - right
    if all(coefficient >= 0 for _, coefficient in terms(difference)):
        return True
    if isinstance(difference, Polynomial) and (bounds := bounds_of(difference)):
        return bounds[0] >= 0
    match terms(right):
        case [([Symbol(kind="Min", operands=operands)], 1)]:
            return any(at_least(left, operand) for operand in operands)
    return False


@lru_cache(maxsize=4096)
def bounds_of(size: Size) -> tuple[int, int] | None:
    """Returns the least and the most that the size can be, or `None` unless all its symbols have bounds."""
    if not all(atom.bounds for atom in symbols(size)):
        return None
    values = possible_values(size, only_ends=_is_rising(size) or _is_rising(-size))
    return None if values is None else (math.floor(values.min()), math.ceil(values.max()))


def possible_values(size: Size, only_ends: bool = False) -> NDArray[Any] | None:
    """Evaluates the size for every combination of its bounded symbols. Returns `None` if there are too many."""
    ranges = {atom.name: range(atom.bounds[0], atom.bounds[1] + 1) for atom in symbols(size)}
    if not only_ends and math.prod(map(len, ranges.values())) > _MOST_COMBINATIONS:
        return None
    axes = (np.array([it[0], it[-1]]) if only_ends else np.arange(it.start, it.stop) for it in ranges.values())
    return np.asarray(evaluate_arrays(size, dict(zip(ranges, np.ix_(*axes), strict=True))))


def _is_rising(size: Size) -> bool:
    """Tells whether the size never falls when one of its symbols grows."""

    def rises(atom: Symbol) -> bool:
        is_irregular = atom.kind == "Broadcast" or (atom.kind == "Div" and not isinstance(atom.operands[1], int))
        return not is_irregular and all(map(_is_rising, atom.operands))

    return all(not atoms or (coefficient > 0 and all(map(rises, atoms))) for atoms, coefficient in terms(size))


def minimum(left: Size, right: Size) -> Size:
    if at_least(left, right) or at_least(right, left):
        return right if at_least(left, right) else left
    if not (at_least(left, 0) and at_least(right, 0)):
        raise UndecidableError
    return _apply("Min", *sorted((left, right), key=str))


def maximum(left: Size, right: Size) -> Size:
    if at_least(left, right) or at_least(right, left):
        return left if at_least(left, right) else right
    if not (at_least(left, 0) or at_least(right, 0)):
        raise UndecidableError
    if right == 0 and (found := _shifted_atom(left)) and found[1] < 0:  # keeps a chain of convolutions short
        (_, kind, (first, second), _), shift = found
        if kind == "Div" and isinstance(second, int):
            return floor_divide(maximum(first + shift * second, 0), second)
        if kind == "Max" and 0 in (first, second):
            return maximum(first + second + shift, 0)
    return _apply("Max", *sorted((left, right), key=str))


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if (exact := quotient(dividend, divisor)) is not None and is_integral(exact):
        return exact
    if divisor == 0 or not (at_least(dividend, 0) and at_least(divisor, 0)):
        raise UndecidableError
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if isinstance(divisor, int) and (found := _shifted_atom(dividend)):
        (_, kind, (first, second), _), shift = found
        if kind == "Div" and isinstance(second, int):
            return floor_divide(first + shift * second, second * divisor)
    return _apply("Div", dividend, divisor)


def ceil_divide(dividend: Size, divisor: int) -> Size:
    """Of a dividend that counts as 0 where it is negative."""
    return floor_divide(maximum(dividend + (divisor - 1), 0), divisor)


def broadcast_of(left: Size, right: Size) -> Size:
    """The length that two symbolic ones broadcast to. Either may turn out to be 1."""
    if certain := [size for size in (left, right) if (bounds_of(size) or (0,))[0] > 1]:
        return certain[0]
    first, *others = sorted({*broadcast_parts(left), *broadcast_parts(right)}, key=str)
    for other in others:
        first = _apply("Broadcast", first, other)
    return first


def broadcast_parts(size: Size) -> Iterator[Size]:
    """The lengths that were broadcast to give this one, or else itself."""
    match terms(size):
        case [([Symbol(kind="Broadcast", operands=operands)], 1)]:
            yield from (part for operand in operands for part in broadcast_parts(operand))
        case _:
            yield size


def scaled(size: Size, scale: float) -> Size:
    """The product in float32, rounded down. A power of two is taken to be exact, as it is for lengths up to 2**24."""
    if isinstance(size, int):
        return int(_float32(_float32(size) * scale))
    if math.frexp(scale)[0] == 0.5:
        numerator, denominator = scale.as_integer_ratio()
        return floor_divide(size * numerator, denominator)
    (bits,) = struct.unpack("i", struct.pack("f", scale))
    return as_size(Symbol(f"scale({size},{scale:.9g})", "Scale", (size, bits)))


def scale_of(bits: Size) -> float:
    """The float32 that the second operand of a `Scale` holds."""
    return float(struct.unpack("f", struct.pack("i", bits))[0])


def evaluate(size: Size, lengths: Mapping[str, int] | None = None) -> int:
    """The value of `size`. A symbol that `lengths` lacks counts as `ASSUMED_LENGTH`."""
    if isinstance(size, int):
        return size
    return math.ceil(sum(c * math.prod(_evaluate_atom(a, lengths or {}) for a in atoms) for atoms, c in size.terms))


def evaluate_arrays(size: Size, lengths: Mapping[str, Any]) -> Any:
    """Evaluates a size for arrays of lengths, which broadcast. The result is in float64."""

    def atom_of(atom: Symbol) -> Any:
        if not atom.operands:
            return lengths[atom.name]
        return _ARRAY_FUNCTIONS[atom.kind](*(evaluate_arrays(operand, lengths) for operand in atom.operands))

    return sum(float(coefficient) * math.prod(map(atom_of, atoms)) for atoms, coefficient in terms(size))


def shape_text(shape: Iterable[Size] | None) -> str:
    return "[?]" if shape is None else "[" + ",".join(map(str, shape)) + "]"


def _evaluate_atom(atom: Symbol, lengths: Mapping[str, int]) -> int:
    if not atom.operands:
        return lengths.get(atom.name, ASSUMED_LENGTH)
    return int(_FUNCTIONS[atom.kind](*(evaluate(operand, lengths) for operand in atom.operands)))


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "Min": min,
    "Max": max,
    "Div": lambda dividend, divisor: dividend // max(divisor, 1),
    "Broadcast": lambda left, right: right if left == 1 else left,
    "Scale": lambda length, bits: evaluate(scaled(length, scale_of(bits))),
}

_ARRAY_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Min": np.minimum,
    "Max": np.maximum,
    "Div": lambda dividend, divisor: dividend // np.maximum(divisor, 1),
    "Broadcast": lambda left, right: np.where(left == 1, right, left),
    "Scale": lambda length, bits: np.floor(np.float32(length) * np.float32(scale_of(int(bits)))).astype(float),
}


def _float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _apply(kind: Function, *operands: Size) -> Size:
    """Returns a number where the symbols' bounds leave the function only one value, unless that is 0."""
    size = as_size(Symbol(f"{kind.lower()}({operands[0]},{operands[1]})", kind, operands))
    return bounds[0] if (bounds := bounds_of(size)) and 0 < bounds[0] == bounds[1] else size


def _shifted_atom(size: Size) -> tuple[Symbol, int] | None:
    """The function and the number, if the size is their sum."""
    match terms(size):
        case [([atom], 1)] if atom.operands:
            return atom, 0
        case [([atom], 1), ((), int(shift))] if atom.operands:
            return atom, shift
    return None


def _from_terms(parts: Iterable[tuple[Monomial, Coefficient]]) -> Size:
    total: dict[Monomial, Coefficient] = {}
    for monomial, coefficient in parts:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = sorted(((m, c) for m, c in total.items() if c), key=lambda term: (-len(term[0]), term[0]))
    if not kept or (not kept[0][0] and kept[0][1].denominator == 1):
        return int(kept[0][1]) if kept else 0
    return Polynomial(tuple(kept))


@lru_cache(maxsize=4096)
def _multiply(left: Size, right: Size) -> Size:
    if len(terms(left)) * len(terms(right)) > _MOST_TERMS:
        raise SpeccError(f"a product of symbolic lengths has over {_MOST_TERMS:,} terms", "bind some with --dim")
    return _from_terms((tuple(sorted(m + n)), c * d) for m, c in terms(left) for n, d in terms(right))


@lru_cache(maxsize=4096)
def _long_division(dividend: Size, divisor: Size) -> Size | None:
    if divisor == 0:
        return None
    (leading, scale), result = terms(divisor)[0], []
    while dividend != 0:
        monomial, coefficient = terms(dividend)[0]
        remaining = list(monomial)
        for atom in leading:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        result.append((tuple(remaining), Fraction(coefficient) / scale))
        dividend = dividend - divisor * _from_terms(result[-1:])
    return None if any(not atoms and c.denominator > 1 for atoms, c in result) else _from_terms(result)


def _term_text(monomial: Monomial, coefficient: Coefficient) -> str:
    factors = [str(abs(coefficient.numerator))] if abs(coefficient.numerator) != 1 or not monomial else []
    text = ("-" if coefficient < 0 else "") + "*".join([*factors, *(atom.name for atom in monomial)])
    return text if coefficient.denominator == 1 else f"{text}/{coefficient.denominator}"
