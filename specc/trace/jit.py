"""`specc.jit`: tracing, compiling and caching a function."""

import functools
import inspect
import statistics
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import onnx

from specc.api.compile import Compiled, check, compile
from specc.errors import warn
from specc.files import PathLike
from specc.report.plan import PlanReport
from specc.schemas.spec_pb2 import Spec
from specc.source.constant import Array
from specc.spec.match.layouts import mesh_of
from specc.spec.text.read import read_spec
from specc.trace.arguments import Dims, Key, argument_names, key_of, named_arguments, symbolic_types
from specc.trace.graph import active
from specc.trace.places import error_here, name_of
from specc.trace.program import CompiledTrace, Traced
from specc.trace.trees import leaves
from specc.trace.watch import StateWatcher
from specc.train.losses import LABELS

_MOST_CACHED = 32
_TOO_MANY_TRACES = 8


class CacheInfo(NamedTuple):
    hits: int
    compilations: int
    keys: tuple[Key, ...]  # the one used longest ago first


class Jitted:
    """A function that runs compiled. Each method takes the function's own arguments."""

    def __init__(self, function: Callable[..., Any], spec: Spec | None, dims: Dims) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"expected a function or a callable object; got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.__name__ = name_of(function)
        self._function, self._spec, self._dims = function, spec, dims
        self._cache = _Cache()

    def __get__(self, instance: object, owner: type | None = None) -> "Jitted":
        """As a method it has a cache for each instance, which goes when the instance does."""
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        bound = Jitted(self._function.__get__(instance, owner), self._spec, self._dims)
        bound._cache = vars(instance).setdefault(f"_specc_cache_{id(self)}_{id(instance)}", bound._cache)
        bound._cache.owner = instance  # copies of it get this attribute too, so its id must stay taken
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if trace := active():
            if self._spec and (mesh := mesh_of(self._spec)) != trace.mesh:
                raise error_here(
                    f"{self.__name__} is for {mesh}, but its caller is for {trace.mesh}",
                    "give the outermost specc.jit the same devices",
                )
            return self._function(*args, **kwargs)
        arrays: list[Array] = []
        key, cache = self._key(args, kwargs, arrays), self._cache
        with cache.lock:
            loaded = cache.entries.get(key)
            change = loaded.change() if loaded else ""
            if loaded is None or change:
                loaded = self._compiled(key, args, kwargs, loaded)
                self._warn_of_tracing(key, len(args), change)
                cache.put(key, loaded)
            else:
                cache.entries.move_to_end(key)
                cache.hits += 1
        return loaded.run(arrays)

    def check(self, /, *args: Any, **kwargs: Any) -> PlanReport:
        """The plan, as `specc.check` reports it."""
        return check(self._traced(args, kwargs).source)

    def strategies(self, /, *args: Any, **kwargs: Any) -> dict[str, tuple[tuple[int, ...], ...]]:
        """The strategy of each operator and of each sharded function, by name and in order."""
        traced = self._traced(args, kwargs)
        nodes = check(traced.source).nodes
        hidden = {info.name for info in traced.model.graph.output}
        calls = {entry: call for call, entries in traced.trace.sharded_calls.items() for entry in entries}
        found: dict[str, tuple[tuple[int, ...], ...]] = {}
        for name, node in nodes.items():
            if name in calls:
                found[calls[name]] = found.get(calls[name], ()) + node.out_strategy
            elif name not in hidden:
                found[name] = node.strategy
        return found

    def to_onnx(self, /, *args: Any, **kwargs: Any) -> onnx.ModelProto:
        """The unsharded model with its annotations, which have been checked."""
        traced = self._unsharded(args, kwargs)
        check(traced.source)
        return traced.model

    def compile(self, output: PathLike, /, *args: Any, **kwargs: Any) -> Compiled:
        """Writes a bundle to the folder `output`."""
        return compile(self._storable(args, kwargs).source, output)

    def cache_key(self, /, *args: Any, **kwargs: Any) -> Key:
        """Calls with equal keys share one compilation."""
        return self._key(args, kwargs, [])

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._cache.hits, self._cache.compilations, tuple(self._cache.entries))

    def cache_clear(self) -> None:
        with self._cache.lock:
            self._cache.entries.clear()
            self._cache.hits = self._cache.traces = self._cache.compilations = 0

    def _key(self, args: Sequence[Any], kwargs: Mapping[str, Any], arrays: list[Array]) -> Key:
        symbolic = symbolic_types(self._function, self._dims, args, kwargs)
        return tuple((at, symbolic.get(at, part)) for at, part in key_of(args, kwargs, arrays))

    def _for_training(self, batch: Mapping[str, Array], any_rows: bool) -> tuple[onnx.ModelProto, Mapping[str, Any]]:
        """The labels are the loss's, unless the function asks for them. `any_rows` makes the batch symbolic."""
        formals = inspect.signature(self._function).parameters
        arguments, dims = {name: it for name, it in batch.items() if name != LABELS or name in formals}, {**self._dims}
        if any_rows:
            lengths = {name: len(it) for name, it in arguments.items() if it.ndim}
            rows = next((axes[0] for axes in dims.values() if 0 in axes), "rows")
            in_batch = [name for name, length in lengths.items() if length == statistics.mode(lengths.values())]
            dims |= {name: {0: rows, **dims.get(name, {})} for name in in_batch}
        traced = Jitted(self._function, self._spec, dims)._unsharded((), arguments)
        return traced.model, {value.name: parameter for parameter, value in traced.trace.parameters.items()}

    def _unsharded(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        traced = self._storable(args, kwargs)
        for op in ("ToLocal", "FromLocal"):
            traced.refuse(op, "has per-rank code, which has no unsharded form", "write a bundle with .compile(folder)")
        return traced

    def _traced(self, args: Sequence[Any], kwargs: Mapping[str, Any], watcher: StateWatcher | None = None) -> Traced:
        return Traced(self._function, self._spec or Spec(devices=1), self._dims, args, kwargs, watcher)

    def _compiled(
        self, key: Key, args: Sequence[Any], kwargs: Mapping[str, Any], earlier: CompiledTrace | None
    ) -> CompiledTrace:
        """The key covers the arrays and containers among the arguments, and the watcher all else."""
        named = named_arguments(self._function, args, kwargs)
        objects = [
            (path, it) for name, tree in named for path, it in leaves(tree, name) if not isinstance(it, np.ndarray)
        ]
        watcher = StateWatcher([("", self._function), *objects])
        traced = self._traced(args, kwargs, watcher)
        parts = zip(named, key, self._key(args, kwargs, []), strict=True)
        changed = next((name for (name, _), before, after in parts if before != after), "")
        return CompiledTrace(traced, watcher.state(changed), earlier)

    def _storable(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        traced = self._traced(args, kwargs)
        fix = "store the parts before and after it as functions of their own"
        traced.refuse("HostCall", "calls Python through host_call, which cannot be saved or exported", fix)
        return traced

    def _warn_of_tracing(self, key: Key, positional: int, change: str) -> None:
        if self._cache.traces + 1 != _TOO_MANY_TRACES:
            return
        if change:
            cause = f"since {change}; pass what varies as an argument, or run that part with specc.host_call"
        else:
            last, names = dict(next(reversed(self._cache.entries), ())), argument_names(self._function, positional)
            changed = [names[at] if isinstance(at, int) else at for at, part in key if last.get(at) != part]
            cause = (
                f"for a change in {', '.join(changed) or 'its arguments'}; keep shapes fixed, and wrap numbers and "
                "containers whose values change in specc.mutable"
            )
        warn(f"{self.__name__} has been {'traced' if change else 'compiled'} {_TOO_MANY_TRACES} times, now {cause}")


def jit_like(original: Callable[..., Any], function: Callable[..., Any]) -> Jitted:
    """`function` on the devices of `original`, if that names any."""
    compiled = [each for each in (original, type(original).__call__) if isinstance(each, Jitted)]
    return Jitted(function, compiled[0]._spec, compiled[0]._dims) if compiled else Jitted(function, None, {})


class _Cache:
    def __init__(self) -> None:
        self.entries: OrderedDict[Key, CompiledTrace] = OrderedDict()
        self.hits = self.traces = self.compilations = 0
        self.owner: object = None
        self.lock = threading.RLock()

    def put(self, key: Key, loaded: CompiledTrace) -> None:
        self.traces += 1
        self.compilations += not loaded.is_reused
        self.entries[key] = loaded
        self.entries.move_to_end(key)
        if len(self.entries) > _MOST_CACHED:
            self.entries.popitem(last=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of an object with a compiled method starts afresh."""
        return _Cache, ()


@overload
def jit(
    function: Callable[..., Any],
    /,
    *,
    devices: int | None = None,
    mesh: Mapping[str, int] | None = None,
    dims: Dims | None = None,
) -> Jitted: ...
@overload
def jit(
    *, devices: int | None = None, mesh: Mapping[str, int] | None = None, dims: Dims | None = None
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    devices: int | None = None,
    mesh: Mapping[str, int] | None = None,
    dims: Dims | None = None,
) -> Any:
    """Compiles a function or a callable object when it is called. It takes and gives whole NumPy arrays.

    Args:
        devices: The number of ranks, which is enough for strategies. By default 1, or the caller's when traced.
        mesh: Named axes, as `{"dp": 2, "tp": 4}`, for layouts and groups.
        dims: The lengths that may change from call to call, as `{"x": {0: "batch"}}`.
    """
    spec = None if devices is None and mesh is None else read_spec({"devices": devices, "mesh": mesh or {}})
    if spec:
        mesh_of(spec)
    for axes in (dims := dims or {}).values():
        if not isinstance(axes, Mapping) or not all(isinstance(it, str) and it.isidentifier() for it in axes.values()):
            raise TypeError(
                f'dims names the lengths of each argument by axis, as {{"x": {{0: "batch"}}}}; got {axes!r}'
            )
    return functools.partial(Jitted, spec=spec, dims=dims) if function is None else Jitted(function, spec, dims)
