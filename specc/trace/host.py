"""Python functions that run between a graph's segments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from specc.errors import SpeccError
from specc.layout.size import Polynomial
from specc.source.constant import Array
from specc.trace.graph import ArrayType, HostFunction, active, tracing
from specc.trace.operand import Operand
from specc.trace.parameter import as_numbers
from specc.trace.places import error_here, name_of, place
from specc.trace.tensor import Tensor, is_number, lift
from specc.trace.trees import leaves, mapped

_OPERAND = object()  # stands in the arguments for the node's next operand


def host_call(function: Callable[..., Any], /, *args: Any, returns: Any = None, **kwargs: Any) -> Any:
    """Calls `function(*args, **kwargs)` in Python whenever the graph runs, with arrays for the traced values.

    Args:
        returns: Arrays or tensors with the structure, shapes and dtypes of the results. Without it, `function` is
            called once more while tracing, on identity matrices and vectors of ones, to find those.
    """
    if (trace := active()) is None:
        return function(*args, **kwargs)
    name, line = name_of(function), place()
    operands = [lift(leaf) for _, leaf in leaves((args, kwargs)) if isinstance(leaf, Operand | Polynomial)]
    are_numbers = [operand.is_weak for operand in operands]
    template = mapped(
        lambda leaf: _OPERAND if isinstance(leaf, Operand | Polynomial) else _snapshot(leaf), (args, kwargs)
    )

    def call(arrays: Sequence[Array]) -> Any:
        given = (array.item() if is_weak else array for array, is_weak in zip(arrays, are_numbers, strict=True))
        originals = mapped(lambda leaf: next(given) if leaf is _OPERAND else leaf, template)
        positional, keywords = copies = mapped(_snapshot, originals)
        pairs = [(old, new) for (_, old), (_, new) in zip(leaves(originals), leaves(copies), strict=True)]
        with tracing(None):
            result = function(*positional, **keywords)
        if any(old is not new and old.tobytes() != new.tobytes() for old, new in pairs):
            fix = "let it write to a .copy(), and return that"
            raise SpeccError(f"{name} writes to an argument, which the graph cannot see", fix, place=line)
        return result

    if returns is None:
        returns = _example_results(call, operands, name)
    forms = [_form(leaf) for _, leaf in leaves(returns)]
    if not forms:
        raise error_here(f"{name} must return an array")

    def checked(*arrays: Array) -> list[Array]:
        results = [as_numbers(leaf).copy() for _, leaf in leaves(call(arrays))]
        if (found := [_form(result) for result in results]) != forms:
            fix = "the shapes and dtypes of its results cannot depend on values; state them with `returns`"
            raise SpeccError(f"{name} returned {found}, but was traced as returning {forms}", fix, place=line)
        return results

    key = f"{name}#{len(trace.host_functions)}"
    trace.host_functions[key] = HostFunction(checked, trace.region is not None)
    values = iter(trace.add("HostCall", [operand.value.name for operand in operands], {"function": key}, forms))
    return mapped(lambda leaf: Tensor(next(values), is_number(leaf)), returns)


def _snapshot(leaf: Any) -> Any:
    """The function may write to its arrays, which ranks and later calls share."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _form(leaf: Any) -> ArrayType:
    array = leaf if isinstance(leaf, Operand) else as_numbers(leaf)
    return ArrayType(array.dtype, array.shape)


def _example_results(call: Callable[[Sequence[Array]], Any], operands: Sequence[Tensor], name: str) -> Any:
    samples = [np.full(x.shape, np.eye(x.shape[-2], x.shape[-1]) if x.ndim > 1 else 1, x.dtype) for x in operands]
    try:
        with np.errstate(all="ignore"):
            return call(samples)
    except SpeccError:
        raise
    except Exception as error:
        raise error_here(
            f"{name} failed on the made-up arrays that were to show the shapes of its results",
            f"{type(error).__name__}: {error}",
            "if it suits real ones, give examples of its results: returns=numpy.empty(shape, dtype)",
        ) from error


class _Run(NamedTuple):
    functions: Mapping[str, HostFunction]
    results: dict[str, Sequence[Array]]


_run: ContextVar[_Run] = ContextVar("run")


@contextmanager
def calling(functions: Mapping[str, HostFunction]) -> Iterator[None]:
    """Marks one run of a graph, in which `call_host` calls these functions."""
    token = _run.set(_Run(functions, {}))
    try:
        yield
    finally:
        _run.reset(token)


def call_host(key: str, *arrays: Array) -> Sequence[Array]:
    """Outside per-rank code every rank reaches the same call. They share one answer, even if it is random."""
    functions, results = _run.get()
    if functions[key].is_per_rank or key not in results:
        results[key] = functions[key].call(*arrays)
    return results[key]
