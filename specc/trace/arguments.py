"""Which arguments come at run time, and the key that a call is cached by."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.lib.array_utils import normalize_axis_index

from specc.errors import nearest
from specc.layout.size import Size, symbol
from specc.source.constant import Array
from specc.trace.graph import ArrayType, Trace, active
from specc.trace.operand import Operand
from specc.trace.parameter import Parameter, as_numbers, is_numeric
from specc.trace.places import error_here
from specc.trace.snapshot import is_stateless
from specc.trace.tensor import Tensor
from specc.trace.trees import leaves, mapped

Dims = Mapping[str, Mapping[int, str]]  # for an argument, the names of its symbolic lengths by axis
Key = tuple[tuple[int | str, object], ...]  # each argument's position or keyword, and what it enters by

_NUMBERS = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}


@dataclass(frozen=True)
class Mutable:
    tree: Any


class Elements(NamedTuple):
    """A constant array, in a key."""

    form: ArrayType
    digest: str


def mutable(x: Any) -> Any:
    """Makes an argument come at run time, so that only a new structure, shape or dtype compiles again.

    It takes arrays, numbers, and tuples, lists and dicts of those, nested in any way.
    """
    if active():
        return x  # a call inside a trace is inlined, and has no key
    tree = mapped(lambda leaf: leaf.tree if isinstance(leaf, Mutable) else leaf, x)
    for path, leaf in leaves(tree):
        is_array = isinstance(leaf, np.ndarray | np.generic)
        if not (is_numeric(leaf.dtype) if is_array else type(leaf) in _NUMBERS):
            got = f"an array of {leaf.dtype}" if is_array else type(leaf).__name__
            raise TypeError(
                "mutable takes arrays of numbers, bools, ints, floats, and tuples, lists and dicts of those; "
                f"got {got}{f' at {path}' if path else ''}"
            )
    return Mutable(tree)


def key_of(args: Sequence[Any], kwargs: Mapping[str, Any], arrays: list[Array]) -> Key:
    """Adds to `arrays` what comes at run time, in the order of the graph's inputs."""
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return tuple((name, _key(value, isinstance(value, np.ndarray), arrays)) for name, value in given)


def _key(value: Any, is_input: bool, arrays: list[Array]) -> object:
    if isinstance(value, Mutable):
        return _key(value.tree, True, arrays)
    if isinstance(value, tuple | list):
        return type(value), *(_key(item, is_input, arrays) for item in value)
    if isinstance(value, dict):
        return type(value), *((_constant_key(key), _key(item, is_input, arrays)) for key, item in value.items())
    if not is_input:
        return _constant_key(value)
    array = _as_input(value)
    arrays.append(value if isinstance(value, np.ndarray) else array)  # the function may write to it
    if isinstance(value, np.generic):
        return type(value)
    return type(value) if type(value) in _NUMBERS else ArrayType(array.dtype, array.shape)


def _constant_key(value: Any) -> object:
    """To Python 1, 1.0 and True are equal, and so are the two zeros, while NaN is not even equal to itself."""
    if isinstance(value, np.ndarray):
        array = as_numbers(value) if value.dtype.hasobject else value
        return Elements(ArrayType(array.dtype, array.shape), xxhash.xxh3_128_hexdigest(array.tobytes()))
    if isinstance(value, int | float | complex | np.generic):
        return type(value), repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, slice):
        return slice, *map(_constant_key, (value.start, value.stop, value.step))
    if isinstance(value, Operand):
        return Parameter, _Identity(value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            "an argument is an array, a hashable constant, or a tuple, list or dict of those; "
            f"got {type(value).__name__}"
        ) from None
    kind: Any = type(value)
    if is_stateless(kind.__module__) or kind.__eq__ is object.__eq__:
        return kind, value
    return kind, value, _attributes_key(value)


def _attributes_key(value: object) -> object:
    """Objects that call themselves equal may still differ in their attributes, as `Scale(1)` and `Scale(1.0)` do."""
    try:
        return _key(value.__getstate__(), False, [])
    except (TypeError, RecursionError):
        return _Identity(value)


@dataclass(frozen=True)
class _Identity:
    """Compares what has an elementwise `==`."""

    of: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.of is self.of

    def __hash__(self) -> int:
        return id(self.of)


def _as_input(value: Any) -> Array:
    return as_numbers(value, _NUMBERS.get(type(value)))


def symbolic_types(
    function: Callable[..., Any], dims: Dims, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[int | str, ArrayType]:
    """Of the arguments that `dims` names, by position or keyword."""
    places: dict[str, Any] = {name: at for at, name in enumerate(argument_names(function, len(args)))} if dims else {}
    types, lengths = {}, dict[str, int]()
    for name, axes in dims.items():
        array = args[at] if isinstance(at := places.get(name, name), int) else kwargs.get(name)
        if not isinstance(array, np.ndarray):
            raise error_here(
                f'`dims` names "{name}", but the call has no such array', nearest(name, [*places, *kwargs])
            )
        shape: list[Size] = list(array.shape)
        for axis, length in axes.items():
            if lengths.setdefault(length, given := array.shape[normalize_axis_index(axis, array.ndim, name)]) != given:
                raise error_here(f'{length} is {given} in "{name}", but {lengths[length]} before')
            shape[axis] = symbol(length)
        types[at] = ArrayType(_as_input(array).dtype, tuple(shape))
    return types


def traced_argument(trace: Trace, name: str, tree: Any, is_input: bool) -> Any:
    """Returns the argument, with an input of the graph for each array that `key_of` collects.

    A constant argument stays the caller's own object, so the caller sees what the function does to it.
    """
    if not is_input and not any(isinstance(leaf, Mutable) for _, leaf in leaves(tree)):
        return tree
    paths = (path for path, _ in leaves(tree, name))

    def convert(leaf: Any) -> Any:
        path = next(paths)
        if isinstance(leaf, Mutable):
            return traced_argument(trace, path, leaf.tree, True)
        if not is_input:
            return leaf
        array = _as_input(leaf)
        value = trace.add_input(path, ArrayType(array.dtype, array.shape))
        return Tensor(value, is_weak=type(leaf) in _NUMBERS, is_argument=isinstance(leaf, np.ndarray))

    return mapped(convert, tree)


def named_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    return [*zip(argument_names(function, len(args)), args, strict=True), *kwargs.items()]


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        formals = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        formals = []
    names = [formal.name for formal in formals if formal.kind <= formal.POSITIONAL_OR_KEYWORD]
    rest = next((formal.name for formal in formals if formal.kind == formal.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}.{index}" for index in range(count))][:count]


def by_position(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], count: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with up to `count` arguments positional even where they were given by name."""
    moved = list(itertools.takewhile(kwargs.__contains__, argument_names(function, count)[len(args) :]))
    return (*args, *(kwargs[name] for name in moved)), {name: kwargs[name] for name in kwargs if name not in moved}
