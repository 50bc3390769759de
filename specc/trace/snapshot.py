"""A snapshot of the Python state that a trace may have read, to tell later whether the trace still holds.

The snapshot starts at some roots and follows containers whole. Of an object it follows only the attributes that
`want` has named, so a counter or a data set that the traced code never mentions costs nothing and changes nothing.
"""

import gc
import io
import logging
import operator
import pickle
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, ValuesView
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from specc.source.constant import Array
from specc.trace.operand import Operand
from specc.trace.places import is_library

# Objects of these types never change, or their changes cannot reach a result.
_INERT = (
    *(types.NoneType, types.EllipsisType, int, float, complex, str, bytes, range, types.CodeType, types.GenericAlias),
    *(np.generic, np.dtype, np.ufunc, type(np.sum), Operand, logging.Logger),
    *(type(threading.Lock()), type(threading.RLock())),
)
_MAPPINGS = (dict, types.MappingProxyType)
_COLLECTIONS = (tuple, list, set, frozenset, deque, ValuesView)
_CACHED_FUNCTION = type(cache(id))
_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time


class Reading(NamedTuple):
    """Values that one call reads again, and what they were when the function was traced."""

    path: str
    read: Callable[[], Sequence[object]]
    seen: Sequence[object]
    names: Sequence[str] = ()  # of the first values, where they are a namespace's

    def change(self) -> str:
        """Returns the path of a value that has changed, or "" if none has."""
        now = self.read()
        if len(now) != len(self.seen):
            return self.path
        if all(map(operator.is_, now, self.seen)):
            return ""
        for at, (new, old) in enumerate(zip(now, self.seen, strict=True)):
            if not _is_same(new, old):
                return _joined(self.path, self.names[at]) if at < len(self.names) else self.path or "a global"
        return ""


class _Namespace(NamedTuple):
    path: str
    read: Callable[[], Mapping[str, object]]
    before: Mapping[str, object]


class Snapshot:
    """The state that one trace may have read.

    Each value is recorded when it is first reached, which is before the traced code can have changed it.
    """

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.unknowable = ""  # the path of something whose changes cannot be seen
        self._readings: list[Reading] = []
        self._reached: dict[int, object] = {}
        self._queue: deque[tuple[str, Any]] = deque()
        self._wanted: set[object] = set()  # attributes and closure variables by name, and code objects by id
        self._waiting: dict[object, list[Callable[[], None]]] = defaultdict(list)
        self._objects: list[tuple[_Namespace, bool]] = []  # each with whether it is a library's
        self._globals: dict[int, tuple[_Namespace, set[str]]] = {}
        self._wants_all = False

    def add(self, path: str, value: object) -> None:
        """Records `value` and all that it leads to."""
        self._reach(path, value)
        self._follow()

    def add_globals(self, variables: Mapping[str, object], names: Iterable[str]) -> None:
        """Records these names of a module, whether or not it has them yet."""
        if id(variables) not in self._globals:
            self._globals[id(variables)] = _Namespace("", lambda: variables, dict(variables)), set()
        namespace, known = self._globals[id(variables)]
        for name in names:
            known.add(name)
            self._reach(name, namespace.before.get(name))
        self._follow()

    def want(self, keys: Iterable[object]) -> None:
        """Follows these attributes and closure variables, and the closures of the code objects with these ids."""
        for key in keys:
            self._wanted.add(key)
            for action in self._waiting.pop(key, ()):
                action()
        self._follow()

    def want_all(self) -> None:
        """Follows every attribute, for code that computes the names of those that it reads."""
        if not self._wants_all:
            self._wants_all = True
            for namespace, is_library_s in list(self._objects):
                for name in () if is_library_s else filter(_is_plain, namespace.before):
                    self._reach(_joined(namespace.path, name), namespace.before[name])
            self._follow()

    def readings(self) -> list[Reading]:
        """Returns all that a later call has to read again."""
        found = [_namespace_reading(namespace, names) for namespace, names in self._globals.values()]
        for namespace, is_library_s in self._objects:
            is_whole = self._wants_all and not is_library_s
            found.append(_namespace_reading(namespace, None if is_whole else self._wanted))
        return [*found, *self._readings]

    def _reach(self, path: str, value: object) -> None:
        if not issubclass(type(value), _INERT) and id(value) not in self._reached:
            self._reached[id(value)] = value
            self._queue.append((path, value))

    def _follow(self) -> None:
        while self._queue and not self.unknowable:
            self._visit(*self._queue.popleft())

    def _when(self, key: object, action: Callable[[], None]) -> None:
        if key in self._wanted:
            action()
        else:
            self._waiting[key].append(action)

    def _record(self, path: str, read: Callable[[], Sequence[object]]) -> None:
        self._readings.append(reading := Reading(path or "the function", read, read()))
        for value in reading.seen:
            self._reach(path, value)

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(path, value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._reach(path, getattr(value, "__func__", None))
            self._reach(path, None if isinstance(value.__self__, types.ModuleType) else value.__self__)
        elif issubclass(kind, types.ModuleType):
            if value.__name__ != "specc":  # it gains each public name on first use
                self._visit_attributes(path, value, is_stateless(value.__name__))
        elif issubclass(kind, type):
            self._visit_class(path, value)
        elif kind.__module__.partition(".")[0] == "specc":
            self._reach(path, getattr(value, "__dict__", {}).get("__wrapped__"))
        elif value is not sys.stdout and value is not sys.stderr:
            self._visit_contents(path, value)
            self._visit_instance(path, value)

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        """A function's closure and defaults count once its code runs. A library's may wrap the user's function."""
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if is_stateless(function.__globals__.get("__name__")):
            for _, cell in cells:
                self._reach(path, _contents(cell))
            return

        def ran() -> None:
            self._record(path, lambda: (function.__code__, function.__defaults__, function.__kwdefaults__))
            for name, cell in cells:
                self._when(name, partial(self._record, name, partial(_contents, cell)))

        self._when(id(function.__code__), ran)
        self._visit_attributes(path, function)

    def _visit_class(self, path: str, kind: type) -> None:
        if not is_stateless(kind.__module__):
            self._visit_attributes(kind.__name__, kind)
            self.want(name for name in list(vars(kind)) if name.endswith("__") and callable(vars(kind)[name]))
            for base in kind.__bases__:
                self._reach(path, base)

    def _visit_attributes(self, path: str, holder: object, is_library_s: bool = False) -> None:
        namespace = _Namespace(path, partial(vars, holder), dict(vars(holder)))
        self._objects.append((namespace, is_library_s))
        for name, value in namespace.before.items():
            if self._wants_all and not is_library_s and _is_plain(name):
                self._reach(_joined(path, name), value)
            elif not issubclass(type(value), _INERT):
                self._when(name, partial(self._reach, _joined(path, name), value))

    def _visit_contents(self, path: str, value: Any) -> None:
        """Records what an object holds other than in attributes."""
        if type(value) is tuple:
            for item in value:
                self._reach(path, item)
        elif isinstance(value, _MAPPINGS):
            self._record(path, lambda: (*value.keys(), *value.values()))
        elif isinstance(value, _COLLECTIONS):
            self._record(path, partial(tuple, value))
        elif isinstance(value, weakref.ref):
            self._record(path, lambda: (value(),))
        elif isinstance(value, _CACHED_FUNCTION):
            self._record(path, lambda: sorted(gc.get_referents(value), key=id))  # its results are among them
        elif isinstance(value, operator.attrgetter):
            self.want_all()
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
            self._record(path, partial(_elements, value))
        elif _has_hidden_state(type(value)):
            try:
                self._record(path, lambda: (pickle.dumps(value),))
            except Exception:  # pickling runs the class's own code, which may raise anything
                self.unknowable = path or type(value).__name__

    def _visit_instance(self, path: str, value: Any) -> None:
        kind = type(value)
        self._reach(path, kind)
        members = [it for base in kind.__mro__ for name, it in vars(base).items() if _is_slot(name, it)]
        if members:
            self._record(path, lambda: [_slot(member, value) for member in members])
        if not kind.__dictoffset__:
            return
        if any(is_stateless(base.__module__) and _has_methods(base) for base in kind.__mro__):
            self._record(path, lambda: (*vars(value), *vars(value).values()))  # its code is not followed
        else:
            self._visit_attributes(path, value)


def is_stateless(module: object) -> bool:
    """Whether the module's own globals are left out: specc's, those of its libraries, and most of Python's."""
    package = str(module).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "os"  # `os.getenv` reads the global `environ`
    return is_standard or is_library(package) or package in ("google", "ml_dtypes", "onnx", "onnx_ir", "onnxruntime")


def _namespace_reading(namespace: _Namespace, wanted: set[Any] | None) -> Reading:
    """The last value counts the wanted names that are there, so that a new one is noticed."""
    path, read, before = namespace
    names = list(before.keys() if wanted is None else before.keys() & wanted)

    def values() -> Sequence[object]:
        now = read()
        return *map(now.get, names), len(now if wanted is None else now.keys() & wanted)

    return Reading(path, values, (*map(before.get, names), len(names)), names)


def _is_same(new: object, old: object) -> bool:
    if new is old:
        return True
    if type(new) is float and type(old) is float:
        return new.hex() == old.hex()  # which tells the two zeros apart
    return type(new) is type(old) and type(new) in (int, str, bytes) and new == old


def _elements(array: Array) -> Sequence[object]:
    plain = np.asarray(array)
    form = f"{plain.dtype.str}{plain.shape}{plain.strides}"
    return form, *(
        plain.flat if plain.dtype.hasobject else [xxhash.xxh3_128_digest(plain.ravel("K").view(np.uint8).data)]
    )


def _has_hidden_state(kind: type) -> bool:
    """Whether a class that is written in C keeps data, as a random generator and a file do."""
    is_code = any("__call__" in vars(base) or "__get__" in vars(base) for base in kind.__mro__)
    native = [base for base in kind.__mro__ if base not in (object, slice, types.SimpleNamespace) and _is_native(base)]
    return issubclass(kind, io.IOBase) or (bool(native) and not is_code)


def _is_native(kind: type) -> bool:
    return isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) or not kind.__flags__ & _HEAP_TYPE


def _has_methods(kind: type) -> bool:
    return any(isinstance(it, types.FunctionType) and _is_plain(name) for name, it in vars(kind).items())


def _is_slot(name: str, member: object) -> bool:
    """Slots include the fields of `functools.partial` and `property`."""
    return isinstance(member, types.MemberDescriptorType) and (_is_plain(name) or name == "__func__")


def _slot(member: Any, holder: object) -> object:
    with suppress(AttributeError):
        return member.__get__(holder)
    return None


def _contents(cell: types.CellType) -> Sequence[object]:
    with suppress(ValueError):  # it is not assigned yet
        return (cell.cell_contents,)
    return ()


def _is_plain(name: object) -> bool:
    """Whether the attribute is no part of Python's own bookkeeping."""
    return not str(name).endswith("__") and name != "_abc_impl"


def _joined(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)
