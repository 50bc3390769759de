"""One trace of a function, and that trace compiled and loaded."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from pathlib import Path
from typing import Any

import numpy as np

from specc.api.backends import open_backend, open_programs
from specc.api.planning import make_plan
from specc.bundle.write import write_bundle
from specc.errors import SpeccError
from specc.ir.constant import Array
from specc.ir.source.model import Source
from specc.runtime.engine import Engine
from specc.schemas.spec_pb2 import Spec
from specc.trace.arguments import Dims, traced_arguments
from specc.trace.graph import Trace, line_of, tracing
from specc.trace.holdings import holdings
from specc.trace.host import OncePerRun
from specc.trace.operand import Operand
from specc.trace.parameter import is_numeric
from specc.trace.places import error_here, name_of
from specc.trace.tensor import is_traced, lift
from specc.trace.trees import leaves, mapped

_OUTPUT = object()  # stands in a result for the next output of the graph


class Traced:
    """Runs `function` once, on tensors that record what is done with them."""

    def __init__(
        self,
        function: Callable[..., Any],
        spec: Spec,
        dims: Dims,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        for_storing: bool = False,
    ) -> None:
        self.name = name_of(function)
        self.holdings = holdings([function, *args, dict(kwargs)])
        self.trace = trace = Trace(spec, {it: way.path for it, way in self.holdings.items()}, for_storing)
        with tracing(trace):
            positional, keywords = traced_arguments(trace, function, dims, args, kwargs)
            self.inputs = [value.name for value in trace.graph.inputs]
            result = function(*positional, **keywords)
            outputs = [(path, lift(leaf).value) for path, leaf in leaves(result, "output") if _is_output(leaf)]
            self.model = trace.finish(self.name, outputs)
        self.result = mapped(lambda leaf: _OUTPUT if _is_output(leaf) else leaf, result)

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
    if isinstance(leaf, Operand) or (isinstance(leaf, np.ndarray) and is_numeric(leaf.dtype)):
        return True
    members = list(leaf) if isinstance(leaf, set | frozenset | ValuesView) else getattr(leaf, "__dict__", ())
    if isinstance(leaf, Iterator) or is_traced(members):
        raise error_here(f"a {type(leaf).__name__} cannot carry traced results", "return tuples, lists or dicts")
    return False


class CompiledTrace:
    """A trace on the local backend. It keeps none of the trace, which holds a copy of every weight."""

    def __init__(self, traced: Traced) -> None:
        parameters = traced.trace.parameters
        self._inputs, self._result = traced.inputs, traced.result
        self._weights = [parameter for parameter, value in parameters.items() if value.constant]
        self._fed = {value.name: parameter for parameter, value in parameters.items() if not value.constant}
        ways = [way for parameter, way in traced.holdings.items() if parameter in parameters]
        self._links = list({id(link): link for way in ways for link in way.links}.values())
        self._host = OncePerRun(traced.trace.host_functions)
        self._outputs = [info.name for info in traced.model.graph.output]
        self.engine: Engine[Any] | None = None
        if self._outputs:
            with tempfile.TemporaryDirectory(prefix="specc-", ignore_cleanup_errors=True) as folder:
                write_bundle(make_plan(traced.source), bundle := Path(folder, "bundle"))
                self.engine = Engine(open_programs(bundle), open_backend("local"), functions=self._host.functions)

    @property
    def is_stale(self) -> bool:
        return any(weight.is_changing for weight in self._weights) or any(link.is_broken for link in self._links)

    def run(self, arrays: Sequence[Array]) -> Any:
        feeds = dict(zip(self._inputs, arrays, strict=True))
        feeds.update((name, parameter.value) for name, parameter in self._fed.items())
        with self._host.run():
            outputs = iter(self.engine.run(self._outputs, feeds) if self.engine else ())
        return mapped(lambda leaf: next(outputs) if leaf is _OUTPUT else leaf, self._result)
