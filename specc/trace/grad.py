"""Gradients of the nodes of one call, which the compiler's own differentiation adds to the trace."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, Literal

import numpy as np

from specc.api.planning import make_plan
from specc.autodiff.forward import Appender
from specc.autodiff.reverse import STOP_KEY, Backward, backward
from specc.errors import SeveralError, SpeccError
from specc.ir.graph import FLOATS, Node, Value, producers
from specc.plan.plan import Plan
from specc.source.model import Source
from specc.trace import per_rank_gradients  # noqa: F401 - importing the rules registers them
from specc.trace.graph import Trace, current, line_of
from specc.trace.jit import Jitted, jit_like
from specc.trace.parameter import Parameter
from specc.trace.places import place
from specc.trace.tensor import Tensor, apply, is_number, lift
from specc.trace.trees import leaves, mapped
from specc.train.follow import Follower
from specc.train.lineage import Lineage

Argnums = int | Sequence[int] | Literal["all"] | None


def value_and_grad(
    fn: Callable[..., Any], argnums: Argnums = 0, parameters: Any = None, has_aux: bool = False
) -> Jitted:
    """A compiled function that gives the result of `fn`, and the gradient of that result's sum.

    Args:
        argnums: The argument to differentiate by, several (which gives a tuple), "all", or `None`. Each gradient has
            the structure of its argument.
        parameters: Parameters to differentiate by, in any nesting. With `argnums` too, the gradient is the pair
            (of the arguments, of the parameters).
        has_aux: Whether `fn` returns a tuple, of which only the first is differentiated.
    """
    weights = [] if parameters is None else [leaf for _, leaf in leaves(parameters)]
    if wrong := [leaf for leaf in weights if not isinstance(leaf, Parameter)]:
        raise TypeError(f"`parameters` holds specc.Parameter objects; got {type(wrong[0]).__name__}")
    if argnums is None and parameters is None:
        raise ValueError("there is nothing to differentiate by: give `argnums` or `parameters`")

    @functools.wraps(fn, updated=())
    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        trace, positions = current(), _positions(argnums, len(args))
        variables = {position: mapped(_variable, args[position]) for position in positions}
        for weight in weights:
            weight.is_changing = True  # training will assign to it
        chosen = [variables[position] for position in positions]
        subjects = [] if argnums is None else [chosen[0] if isinstance(argnums, int) else tuple(chosen)]
        subjects += [] if parameters is None else [mapped(lift, parameters)]
        values = [_float(leaf, "what is differentiated by") for _, leaf in leaves(subjects)]

        before = set(trace.graph.nodes)
        result = fn(*(variables.get(position, arg) for position, arg in enumerate(args)), **kwargs)
        if has_aux != isinstance(result, tuple | list | dict):
            wanted = "a tuple, as has_aux says" if has_aux else "one tensor, or a tuple if has_aux is set"
            raise TypeError(f"a differentiated function must return {wanted}; got {type(result).__name__}")
        output = _float(lift(result[0] if has_aux else result), "the differentiated result")
        found = iter(_gradients(trace, before, output, values))
        gradients = mapped(lambda _: Tensor(next(found)), subjects)
        return result, gradients[0] if len(gradients) == 1 else tuple(gradients)

    return jit_like(fn, with_gradient)


def grad(fn: Callable[..., Any], argnums: Argnums = 0, parameters: Any = None, has_aux: bool = False) -> Jitted:
    """As `value_and_grad`, but it gives just the gradient; or with `has_aux`, that and the function's other results."""
    both = value_and_grad(fn, argnums, parameters, has_aux)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, *result[1:]) if has_aux else gradients

    return jit_like(fn, gradient)


def stop_gradient(x: Any) -> Any:
    """`x`, in any nesting, as a constant to `grad` and to a trainer."""

    def stopped(leaf: Any) -> Tensor:
        tensor = apply("Identity", lift(leaf))
        (node,) = producers([tensor.value])
        assert node.source is not None
        node.source.metadata_props.add(key=STOP_KEY, value="1")
        tensor.is_weak = is_number(leaf)
        return tensor

    return mapped(stopped, x)


def _positions(argnums: Argnums, count: int) -> list[int]:
    given = range(count) if argnums == "all" else [argnums] if isinstance(argnums, int) else argnums or []
    for position in given:
        if not isinstance(position, int):
            raise TypeError(f'argnums is a position, a tuple of them, "all" or None; got {argnums!r}')
        if not -count <= position < count:
            raise IndexError(f"argnums has {position}, but the call has {count} positional arguments")
    return [int(position) % count for position in given]


def _variable(leaf: Any) -> Tensor:
    """A value of its own, so that other uses of the same tensor do not count. A Python int varies as a float."""
    variable = apply("Identity", lift(leaf, np.dtype(np.float64) if is_number(leaf) else None))
    variable.is_weak, variable.value.known, variable.value.constant = is_number(leaf), None, None
    return variable.standing_for(leaf)


def _float(tensor: Tensor, what: str) -> Value:
    if (value := tensor.value).dtype not in FLOATS:
        raise TypeError(f"{what} must be floating-point; got {tensor!r}")
    return value


def _gradients(trace: Trace, before: Container[Node], output: Value, variables: Sequence[Value]) -> list[Value]:
    emit, forward = Appender(trace.graph), _forward_plan(trace)
    try:
        derived = backward(emit, output, list(dict.fromkeys(variables)), before)
    except SpeccError as error:
        for fault in error.faults:
            culprits = (it.origin.source for it in trace.graph if fault.message.startswith(f'node "{it.name}" '))
            fault.place = next(map(line_of, filter(None, culprits)), place())
        raise SeveralError(error.faults) if len(error.faults) > 1 else error from None
    found = derived.gradients
    names = [found[it.name].name if it.name in found else emit.filled(0, it.dtype, it.dims) for it in variables]
    for node in emit.added:
        trace.infer(node)
    trace.added += emit.added
    if forward:
        _follow(trace, derived, forward)
    return [trace.add("Identity", [name], hint=f"{it.name}.grad")[0] for it, name in zip(variables, names, strict=True)]


def _forward_plan(trace: Trace) -> Plan | None:
    """It checks all annotations so far, even of results that only their gradients are wanted of."""
    if trace.region or not (trace.spec.nodes or trace.spec.tensors):
        return None
    ends = [value for node in trace.graph.nodes for value in node.results if not value.uses()]
    return make_plan(Source(trace.model(ends), is_traced=True))


def _follow(trace: Trace, derived: Backward, forward: Plan) -> None:
    """Splits each new node as the forward node that it is the gradient of."""
    follower = Follower(Lineage(derived), trace.graph, forward)
    follower.follow()
    for node in trace.graph.nodes:
        if node.domain == "" and node.results[0].name in derived.made_for and (inputs := follower.inputs(node)):
            trace.annotate(node.name, inputs=inputs)
