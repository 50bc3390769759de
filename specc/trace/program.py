"""One trace of a function, and that trace compiled and loaded."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import xxhash

from specc.api.backends import open_backend, open_programs
from specc.api.planning import make_plan
from specc.bundle.write import write_bundle
from specc.errors import SpeccError
from specc.layout.size import Polynomial, evaluate
from specc.runtime.engine import Engine
from specc.schemas.spec_pb2 import Spec
from specc.source.constant import Array
from specc.source.model import Source
from specc.trace.arguments import Dims, named_arguments, symbolic_types, traced_argument
from specc.trace.graph import Trace, line_of, tracing
from specc.trace.holdings import parameter_paths
from specc.trace.host import call_host, calling
from specc.trace.operand import Operand
from specc.trace.parameter import as_numbers, is_numeric
from specc.trace.places import error_here, name_of
from specc.trace.tensor import Tensor, is_number, is_traced, lift
from specc.trace.trees import leaves, mapped
from specc.trace.watch import StateWatcher, WatchedState

_OUTPUT = object()  # stands in a result for the next output of the graph
_NUMBER = object()  # likewise, for one that is a Python number


class Traced:
    """One trace of a function: it has run once, on tensors that record what is done with them.

    With a `watcher` the trace is for a call, and the graph's last outputs are the arguments that were written to.
    Without one it is for storing.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        spec: Spec,
        dims: Dims,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        watcher: StateWatcher | None = None,
    ) -> None:
        self.name = name_of(function)
        self.trace = trace = Trace(spec, parameter_paths([function, *args, dict(kwargs)]), for_storing=not watcher)
        named = named_arguments(function, args, kwargs)
        symbolic = dict(zip(dims, symbolic_types(function, dims, args, kwargs).values(), strict=True))
        with tracing(trace):
            values = [
                Tensor(trace.add_input(name, symbolic[name]), is_argument=True)
                if name in dims
                else traced_argument(trace, name, given, isinstance(given, np.ndarray))
                for name, given in named
            ]
            self.inputs = {value.name: value.dims for value in trace.graph.inputs}
            copies = {name: it for (name, given), it in zip(named, values, strict=True) if it is not given}
            before = list(leaves(copies))
            with watcher.watching() if watcher else nullcontext():
                result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
            outputs = [(path, lift(leaf).value) for path, leaf in leaves(result, "output") if _is_output(leaf)]
            written = self._written(before, list(leaves(copies))) if watcher else {}
            self.written = list(written)
            self.model = trace.finish(self.name, [*outputs, *(("written", it.value) for it in written.values())])
        self.result = mapped(_placeholder, result)

    def _written(self, before: list[tuple[str, Any]], after: list[tuple[str, Any]]) -> dict[str, Tensor]:
        """Returns the inputs that were written to, given the leaves of the arguments before and after the function."""
        old, new = ({path: id(leaf) for path, leaf in found} for found in (before, after))
        if changed := old.items() ^ new.items():
            raise error_here(
                f'{self.name} changes "{min(changed)[0]}" in a list or dict that holds mutable values',
                "write into an array with -= or [...] =, or change a copy of the list or dict and return that",
            )
        tensors = [leaf for _, leaf in before if isinstance(leaf, Tensor)]
        return {name: tensor for name, tensor in zip(self.inputs, tensors, strict=True) if tensor.is_written}

    @property
    def source(self) -> Source:
        if not self.model.graph.output:
            raise error_here(f"{self.name} returns no array, so there is no model")
        return Source(self.model, is_traced=True)

    def refuse(self, op: str, message: str, fix: str) -> None:
        for node in self.model.graph.node:
            if node.op_type == op:
                raise SpeccError(f"{self.name} {message}", fix, place=line_of(node))


def _is_output(leaf: Any) -> bool:
    if isinstance(leaf, Operand | Polynomial) or (isinstance(leaf, np.ndarray) and is_numeric(leaf.dtype)):
        return True
    members = list(leaf) if isinstance(leaf, set | frozenset | ValuesView) else getattr(leaf, "__dict__", ())
    if isinstance(leaf, Iterator) or is_traced(members):
        raise error_here(f"a {type(leaf).__name__} cannot carry traced results", "return tuples, lists or dicts")
    return False


def _placeholder(leaf: Any) -> Any:
    if not _is_output(leaf):
        return leaf
    return _NUMBER if isinstance(leaf, Polynomial) or is_number(leaf) else _OUTPUT


class CompiledTrace:
    """A trace on the local backend. It keeps none of the trace, which holds a copy of every weight.

    It takes over the engine of an `earlier` trace that gave the same model.
    """

    def __init__(self, traced: Traced, state: WatchedState, earlier: "CompiledTrace | None") -> None:
        trace, parameters = traced.trace, traced.trace.parameters
        self._name, self._inputs, self._result = traced.name, traced.inputs, traced.result
        self._written, self._state = traced.written, state
        self._weights = [parameter for parameter, value in parameters.items() if value.constant]
        self._fed = {value.name: parameter for parameter, value in parameters.items() if not value.constant}
        self._host_functions = trace.host_functions
        self._value_checks, self._length_checks = trace.value_checks, trace.length_checks
        self._outputs = [info.name for info in traced.model.graph.output]
        self._digest = _digest(traced.model)
        self._engine: Engine[Any] | None = None
        self.is_reused = earlier is not None and earlier._digest == self._digest
        if earlier and self.is_reused:
            self._engine = earlier._engine
        elif self._outputs:
            functions = {key: partial(call_host, key) for key in trace.host_functions}
            with tempfile.TemporaryDirectory(prefix="specc-", ignore_cleanup_errors=True) as folder:
                write_bundle(make_plan(traced.source), bundle := Path(folder, "bundle"))
                self._engine = Engine(open_programs(bundle), open_backend("local"), functions=functions)

    def change(self) -> str:
        """Returns why the function has to be traced again, or "" if it need not."""
        return "a parameter has changed" if any(it.is_changing for it in self._weights) else self._state.change()

    def run(self, arrays: Sequence[Array]) -> Any:
        given = dict(zip(self._inputs, arrays, strict=True))
        self._check_lengths(given)
        self._check_writes(given)
        feeds = {name: array if array.dtype.isnative else as_numbers(array) for name, array in given.items()}
        feeds.update((name, parameter.value) for name, parameter in self._fed.items())
        outputs = iter(self._outputs_for(feeds))

        def filled(leaf: Any) -> Any:
            return next(outputs) if leaf is _OUTPUT else next(outputs).item() if leaf is _NUMBER else leaf

        result = mapped(filled, self._result)
        for name, new in zip(self._written, outputs, strict=True):
            given[name][...] = new
        return result

    def _outputs_for(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        try:
            with calling(self._host_functions):
                return self._engine.run(self._outputs, feeds) if self._engine else ()
        except SpeccError as error:
            for node, (kind, message) in self._value_checks.items():
                if f"Name:'{node}'" in str(error):
                    raise kind(message) from None
            raise

    def _check_lengths(self, given: Mapping[str, Array]) -> None:
        for size, (kind, message) in self._length_checks.items():
            pairs = (
                pair for name, shape in self._inputs.items() for pair in zip(shape, given[name].shape, strict=True)
            )
            if not evaluate(size, {str(symbol): length for symbol, length in pairs}):
                raise kind(message)

    def _check_writes(self, given: Mapping[str, Array]) -> None:
        """The graph takes each input for an array of its own, so it would miss a write through another."""
        for name in self._written:
            if not given[name].flags.writeable:
                raise ValueError(f'{self._name} writes to "{name}", which is read-only')
            others = [*(array for other, array in given.items() if other != name), *self._state.arrays]
            if any(np.shares_memory(given[name], other) for other in others):
                raise error_here(
                    f'{self._name} writes to "{name}", which shares memory with another array that it reads',
                    "pass a .copy() of one of them",
                )


def _digest(model: onnx.ModelProto) -> bytes:
    """Hashes the model in parts, since protobuf cannot write more than 2 GiB at once."""
    graph, digest = model.graph, xxhash.xxh3_128()
    for part in (*graph.input, *graph.initializer, *graph.node, *graph.output, *model.metadata_props):
        digest.update(part.SerializeToString())
    return digest.digest()
