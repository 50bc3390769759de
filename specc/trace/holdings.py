"""Naming each parameter after the attribute or variable that holds it."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from specc.trace.parameter import Parameter
from specc.trace.places import is_library


def parameter_paths(roots: Iterable[object]) -> dict[Parameter, str]:
    """Returns the shortest path to each parameter, as `layers.0.weight`, through attributes, items and variables."""
    found: dict[Parameter, str] = {}
    queue, seen = [(root, "") for root in roots], set()
    for holder, path in queue:
        if isinstance(holder, Parameter):
            found.setdefault(holder, path)
        elif id(holder) not in seen:
            seen.add(id(holder))
            for name, held in _members(holder):
                if _may_hold(held):
                    is_named = name and not inspect.isroutine(held)
                    queue.append((held, f"{path}.{name}".removeprefix(".") if is_named else path))
    return found


def _may_hold(value: object) -> bool:
    is_holder = isinstance(value, tuple | list | dict) or hasattr(value, "__dict__")
    return is_holder and not inspect.isclass(value) and not inspect.ismodule(value)


def _members(holder: Any) -> Iterator[tuple[str, object]]:
    """Returns each thing that `holder` holds, with its name if that is part of a path."""
    wrapped = ("func", "args", "keywords") if isinstance(holder, functools.partial) else ("__wrapped__",)
    for name in ("__self__", "__func__") if inspect.ismethod(holder) else wrapped:
        if inspect.ismethod(holder) or inspect.getattr_static(holder, name, None) is not None:
            yield "", getattr(holder, name, None)
    if isinstance(holder, tuple | list | dict):
        yield from ((str(key), it) for key, it in (holder.items() if isinstance(holder, dict) else enumerate(holder)))
    elif inspect.isfunction(holder):
        if not is_library(holder.__globals__.get("__name__", "")):
            yield from ((name, holder.__globals__.get(name)) for name in holder.__code__.co_names)
            for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is not assigned yet
                    yield name, cell.cell_contents
    elif not is_library(type(holder).__module__):
        yield from getattr(holder, "__dict__", {}).items()
