"""Watching which Python code runs during a trace, to learn what state the trace depends on."""

import dis
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from specc.gc_pause import gc_paused
from specc.source.constant import Array
from specc.trace.graph import active
from specc.trace.places import package_of
from specc.trace.snapshot import Reading, Snapshot, is_stateless

# Code that has one of these names or instructions may read attributes that it does not name.
_REFLECTION = frozenset(
    ["__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "dir", "vars", "MATCH_CLASS"]
)
_GETATTR_OF_A_CONSTANT = re.compile(r"LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_CONST )?(PRECALL|CALL)")
# Built-in functions whose answers come from beyond the snapshot: clocks, files, entropy and other threads.
_OUTSIDE_MODULES = frozenset(["_io", "_queue", "_socket", "_thread", "io", "nt", "posix", "time"])
_OUTSIDE_NAMES = frozenset(
    "date.today datetime.now datetime.today datetime.utcnow eval exec fromfile globals input".split()  # noqa: SIM905
)
_HARMLESS_NAMES = frozenset(["allocate_lock", "fspath", "get_ident", "getpid"])
_BYSTANDERS = frozenset(["_frozen_importlib", "importlib", "logging", "warnings"])  # what they do reaches no result


class WatchedState(NamedTuple):
    """What a trace read of Python's state."""

    readings: list[Reading]
    arrays: list[Array]
    volatile: str  # why the function has to be traced for every call, if it has

    def change(self) -> str:
        """Returns why the trace does not hold for a call that is made now, or "" if it does."""
        if self.volatile:
            return self.volatile
        for reading in self.readings:
            if path := reading.change():
                return f"{path} has changed"
        return ""


class StateWatcher:
    """Records the state that traced code can read.

    Python's profiling hook reports each function before it runs, and its bytecode names what it can read.
    """

    def __init__(self, roots: Iterable[tuple[str, object]]) -> None:
        self._snapshot, self._outside = Snapshot(), ""
        self._seen: dict[int, CodeType] = {}
        for path, root in roots:
            self._snapshot.add(path, root)

    @contextmanager
    def watching(self) -> Iterator[None]:
        profiler: Any = sys.getprofile()
        with gc_paused():  # a collection runs finalisers and callbacks, which are no part of the trace
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                if hasattr(profiler, "enable"):  # cProfile's hook cannot be set from Python
                    profiler.enable()
                else:
                    sys.setprofile(profiler)

    def state(self, changed_argument: str) -> WatchedState:
        """A function that changes its state, as a draw from a random generator does, must run for every call."""
        snapshot, readings = self._snapshot, self._snapshot.readings()
        changed = changed_argument or next(filter(None, map(Reading.change, readings)), "")
        if self._outside:
            return WatchedState([], snapshot.arrays, f"it calls {self._outside}")
        if snapshot.unknowable:
            return WatchedState([], snapshot.arrays, f"it reads {snapshot.unknowable}, whose changes cannot be seen")
        return WatchedState(readings, snapshot.arrays, changed and f"it changes {changed}")

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if id(frame.f_code) not in self._seen:
                self._enter(frame)
        elif event == "c_call" and _is_outside(function) and active() and _serves_user(frame):
            self._outside = self._outside or function.__qualname__

    def _enter(self, frame: FrameType) -> None:
        """A host call runs with no active trace. It runs again in every call, so its state does not count."""
        code = frame.f_code
        if is_stateless(package_of(frame)):
            self._seen[id(code)] = code
        elif active() and _BYSTANDERS.isdisjoint(_packages(frame)):
            self._seen[id(code)] = code
            mentions = _mentions(code)
            self._snapshot.add_globals(frame.f_globals, mentions.globals)
            if mentions.imports:
                self._snapshot.add_globals(sys.modules, _modules(mentions.imports, frame.f_globals.get("__package__")))
            self._snapshot.want([id(code), *mentions.attributes])
            if mentions.is_reflective:
                self._snapshot.want_all()


class _Mentions(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # with closure variables, strings that `getattr` might be given, and fields of formats
    imports: frozenset[str]
    is_reflective: bool


@lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> _Mentions:
    instructions = list(dis.get_instructions(code))

    def operands(*endings: str) -> frozenset[str]:
        return frozenset(it.argval for it in instructions if it.opname.endswith(endings) and type(it.argval) is str)

    fields = (field for text in operands("LOAD_CONST") for field in re.findall(r"{\w*\.([\w.]+)", text))
    after_getattr = (instructions[at + 1 : at + 9] for at, it in enumerate(instructions) if it.argval == "getattr")
    computes_names = not all(_GETATTR_OF_A_CONSTANT.match(" ".join(it.opname for it in own)) for own in after_getattr)
    return _Mentions(
        operands("_GLOBAL", "LOAD_NAME"),
        operands("_ATTR", "_METHOD", "DEREF", "IMPORT_FROM", "LOAD_CONST").union(*(it.split(".") for it in fields)),
        operands("IMPORT_NAME"),
        computes_names or not _REFLECTION.isdisjoint([*code.co_names, *(it.opname for it in instructions)]),
    )


def _modules(imports: Iterable[str], package: str | None) -> Iterator[str]:
    """Returns the names in `sys.modules` that the imports may stand for, whether they are relative or not."""
    parents = ["", *itertools.accumulate(f"{part}." for part in (package or "").split("."))]
    for name in imports:
        yield name.partition(".")[0]
        yield from (f"{parent}{name}".rstrip(".") for parent in parents)


def _is_outside(function: Any) -> bool:
    if function.__module__ in _OUTSIDE_MODULES:
        return function.__name__ not in _HARMLESS_NAMES
    return function.__qualname__ in _OUTSIDE_NAMES


def _packages(frame: FrameType | None) -> Iterator[str]:
    """Returns the package of this frame and of each caller, up to specc's nearest frame."""
    while frame:
        yield (package := package_of(frame))
        frame = None if package == "specc" else frame.f_back


def _serves_user(frame: FrameType) -> bool:
    """Whether the frame works for the user's code, and not for specc, an import or a log."""
    packages = list(_packages(frame))
    return _BYSTANDERS.isdisjoint(packages) and not all(map(is_stateless, packages))
