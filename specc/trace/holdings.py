"""Finding the parameters that a function or an object holds: to name them, and to notice when one is replaced."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from specc.trace.parameter import Parameter
from specc.trace.places import is_library


class AttributeLink(NamedTuple):
    """One step from a holder to what it held when it was traced."""

    read: Callable[[], object]
    held: object

    @property
    def is_broken(self) -> bool:
        return _tried(self.read) is not self.held


class ParameterPath(NamedTuple):
    path: str  # as `layers.0.weight`
    links: tuple[AttributeLink, ...]


def holdings(roots: Iterable[object]) -> dict[Parameter, ParameterPath]:
    """The shortest way to each parameter, through attributes, containers and the variables that functions use."""
    found: dict[Parameter, ParameterPath] = {}
    queue, seen = [(root, ParameterPath("", ())) for root in roots], set()
    for holder, way in queue:
        if isinstance(holder, Parameter):
            found.setdefault(holder, way)
        elif id(holder) not in seen:
            seen.add(id(holder))
            for name, read in _members(holder):
                if _may_hold(held := _tried(read)):
                    is_named = name and not inspect.isroutine(held)
                    path = f"{way.path}.{name}".removeprefix(".") if is_named else way.path
                    queue.append((held, ParameterPath(path, (*way.links, AttributeLink(read, held)))))
    return found


def _tried(read: Callable[[], object]) -> object:
    try:
        return read()
    except (LookupError, AttributeError, ValueError):  # deleted, or not assigned yet
        return None


def _may_hold(value: object) -> bool:
    is_holder = isinstance(value, tuple | list | dict) or hasattr(value, "__dict__")
    return is_holder and not inspect.isclass(value) and not inspect.ismodule(value)


def _members(holder: Any) -> Iterator[tuple[str, Callable[[], object]]]:
    """The name, if it is part of a path, and a way to read each thing that `holder` holds."""

    def items(container: Any, keys: Iterable[Any]) -> Iterator[tuple[str, Callable[[], object]]]:
        return ((str(key), functools.partial(container.__getitem__, key)) for key in keys)

    wrapped = ("func", "args", "keywords") if isinstance(holder, functools.partial) else ("__wrapped__",)
    for name in ("__self__", "__func__") if inspect.ismethod(holder) else wrapped:
        if inspect.ismethod(holder) or inspect.getattr_static(holder, name, None) is not None:
            yield "", functools.partial(getattr, holder, name)
    if isinstance(holder, tuple | list | dict):
        yield from items(holder, list(holder) if isinstance(holder, dict) else range(len(holder)))
    elif inspect.isfunction(holder):
        if not is_library(holder.__globals__.get("__name__", "")):
            yield from items(holder.__globals__, holder.__code__.co_names)
            for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
                yield name, functools.partial(getattr, cell, "cell_contents")
    elif not is_library(type(holder).__module__):
        attributes = getattr(holder, "__dict__", {})
        yield from items(attributes, list(attributes))
