"""The public Python API and flags as text. `python -m tests.release.public` writes it to public.txt."""

import argparse
import dataclasses
import inspect
import re
import typing
from functools import cached_property
from pathlib import Path

import specc
from specc.api.compile import Compiled
from specc.api.explain import Explanation
from specc.api.export import Exported
from specc.api.session import Argument
from specc.api.verify import Verification
from specc.cli import build_parser
from specc.cli.about import commands_of
from specc.generate.transcript import Generation, Token
from specc.report.plan import CollectiveRow, NodePlan, PlanReport, Prediction
from specc.trace.ops import Operator

PINNED = Path(__file__).with_name("public.txt")

_PROTOCOLS = {"__call__", "__enter__", "__fspath__"}
# The tracer's modules share these, so they have no underscore. They are not promised.
_INTERNAL = {
    specc.Parameter: {"dispatch", "is_changing", "traced_in"},
    Operator: {"schema", "strategy", "out_strategy"},
}


def surface():
    compiled = specc.jit(abs)
    returned = {
        "check(...)": PlanReport,
        "check(...).nodes[name]": NodePlan,
        "check(...).collectives[index]": CollectiveRow,
        "check(...).predicted": Prediction,
        "compile(...)": Compiled,
        "verify(...)": Verification,
        "explain(...)": Explanation,
        "export(...)": Exported,
        "Session.get_inputs()[index]": Argument,
        "Generator.generate(...)": Generation,
        "next(Generator.stream(...))": Token,
        "jit(...)": type(compiled),
        "jit(...).cache_info()": type(compiled.cache_info()),
        "ops.NAME": Operator,
    }
    parser = build_parser()
    lines = ["# Python"]
    for name in sorted(specc.__all__):
        lines += _described(name, getattr(specc, name))
    lines += ["", "# What it returns"]
    for title, kind in returned.items():
        lines += [title, *_members(kind)]
    lines += ["", "# Commands", "specc", *_flags(parser)]
    for name, command in sorted(commands_of(parser)):
        lines += [f"specc {name}", *_flags(command)]
    return "\n".join(lines) + "\n"


def _described(name, value):
    if inspect.isfunction(value):
        return [name + _signature(value)]
    if not inspect.isclass(value):
        return [name, *_members(type(value))]
    bases = [base.__name__ for base in value.__bases__ if issubclass(base, BaseException)]
    call = _signature(value.__init__) if inspect.isfunction(value.__init__) else ""
    return [f"class {name}{call}" + "".join(f" extends {base}" for base in bases), *_members(value)]


def _members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("specc.")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    for base in own:
        if inspect.isfunction(start := vars(base).get("__init__")) and not dataclasses.is_dataclass(base):
            names |= set(re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?::[^=\n]+)? = )", inspect.getsource(start)))
    names -= _INTERNAL.get(kind, set())
    for name in sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS):
        member = getattr(kind, name, None)
        is_method = callable(member) and not isinstance(member, cached_property)
        yield f"  .{name}{_signature(member) if is_method else ''}"


def _signature(function):
    """Without annotations, whose text varies with Python's version, and with `**options` spelt out."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            names = sorted(options.__annotations__)
            parameters += [inspect.Parameter(name, each.KEYWORD_ONLY, default=...) for name in names]
        elif each.name != "self":
            parameters.append(each.replace(annotation=each.empty))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _flags(parser):
    actions = [each for each in parser._actions if not isinstance(each, argparse._SubParsersAction)]
    for action in sorted(actions, key=lambda each: each.option_strings[-1:]):
        words = [
            *action.option_strings,
            "|".join(action.choices) if action.choices else action.metavar,
            action.required and "(required)",
            isinstance(action, argparse._AppendAction) and "(repeatable)",
            action.default not in (None, False, argparse.SUPPRESS) and f"(default {action.default})",
        ]
        if action.dest != "help":
            yield "  " + " ".join(filter(None, words))


if __name__ == "__main__":
    PINNED.write_text(surface())
