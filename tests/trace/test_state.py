"""A compiled function follows the Python state that it reads, as the plain function does."""

import cProfile
import dataclasses
import functools
import gc
import itertools
import logging
import os
import random
import sys
import time
import types
from collections import deque

import numpy as np
import pytest

import specc
from tests.trace.helpers import assert_same, sample

X = sample(3, dtype="float64")

SOURCES = {
    "a global": ("k = 1\ndef f(x): return x * k", "k = 2"),
    "the sign of a zero": ("k = 0.0\ndef f(x): return 1 / (x * x * k)", "k = -0.0"),
    "a shadowed builtin": ("def f(x): return x * abs(-2)", "abs = float"),
    "a callee's global": ("k = 1\ndef g(): return [k for _ in 'a'][0]\ndef f(x): return x * g()", "k = 2"),
    "a replaced callee": ("def g(x): return x\ndef f(x): return g(x)", "def g(x): return -x"),
    "a default": ("def f(x, k=[1]): return x * k[0]", "f.__defaults__[0][0] = 2"),
    "an array": ("w = np.ones((3, 3)).T[:, ::2]\ndef f(x): return x @ w", "w[1, 1] = 5"),
    "a mask": ("w = np.ma.array([1, 2], mask=[0, 0])\ndef f(x): return x * w.sum()", "w.mask[0] = True"),
    "a nested item": ("c = {'a': [(np.ones(1),)]}\ndef f(x): return x * c['a'][0][0]", "c['a'][0][0][0] = 2"),
    "a new key": ("c = {}\ndef f(x): return x * c.get('k', 1)", "c['k'] = 2"),
    "a set": ("c = {1}\ndef f(x): return x * len(c)", "c.add(2)"),
    "a deque": ("c = deque([1])\ndef f(x): return x * c[0]", "c.appendleft(2)"),
    "a bytearray": ("c = bytearray(1)\ndef f(x): return x * c[0]", "c[0] = 2"),
    "a namespace": ("c = types.SimpleNamespace(k=1)\ndef f(x): return x * c.k", "c.k = 2"),
    "a module": ("m = types.ModuleType('settings')\nm.k = 1\ndef f(x): return x * m.k", "m.k = 2"),
    "a function's attribute": ("def f(x): return x * f.k\nf.k = 1", "f.k = 2"),
    "a partial": ("f = functools.partial(lambda k, x: x * k[0], k := [1])", "k[0] = 2"),
    "a closure": (
        "def make(k):\n def put(v):\n  nonlocal k\n  k = v\n return lambda x: (lambda: x * k)(), put\nf, put = make(1)",
        "put(2)",
    ),
    "a base class": ("class A: k = 1\nclass B(A):\n def __call__(s, x): return x * s.k\nf = B()", "A.k = 2"),
    "a new attribute": ("class A:\n k = 1\n def __call__(s, x): return x * s.k\nf = A()", "f.k = 2"),
    "a replaced method": ("class A:\n def __call__(s, x): return x\nf = A()", "A.__call__ = lambda s, x: -x"),
    "a property": (
        "class A:\n __slots__ = ['_k']\n k = property(lambda s: s._k)\na = A()\na._k = 1\ndef f(x): return x * a.k",
        "a._k = 2",
    ),
    "a computed name": ("class A: w0 = 1\na = A()\ndef f(x): return x * getattr(a, f'w{0}')", "a.w0 = 2"),
    "a cached result": ("t = functools.lru_cache(np.ones)\nt(3)\ndef f(x): return x * t(3)", "t(3).fill(2)"),
    "a format": ("class A: k = 1\ndef f(x): return x * len('{0.k}'.format(A))", "A.k = 10"),
    "a sharded callee": ("k = [1]\nf = (lambda k: specc.shard(specc.jit(lambda x: x * k[0]), (None,)))(k)", "k[0] = 2"),
    "what a host call is given": ("k = 1\ndef f(x): return specc.host_call(np.multiply, x, k)", "k = 2"),
}


@pytest.mark.parametrize("case", SOURCES)
def test_a_change_between_calls_is_followed(case):
    source, change = SOURCES[case]
    scope = {"__name__": "script", "np": np, "deque": deque, "functools": functools, "specc": specc, "types": types}
    exec(source, scope)
    compiled = specc.jit(scope["f"])
    plain = scope["f"] if case != "a sharded callee" else lambda x: x * scope["k"][0]
    with np.errstate(all="ignore"):
        before = plain(X)
        assert_same([compiled(X), compiled(X)], [before, before])
        exec(change, scope)
        after = plain(X)
    assert not np.array_equal(before, after)
    assert_same([compiled(X), compiled(X)], [after, after])
    assert compiled.cache_info().hits == 2


def test_a_module_that_is_imported_inside_and_the_environment(monkeypatch):
    def function(x):
        from settings import scale

        return x * scale * float(os.getenv("SHIFT", "1"))

    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    compiled, settings.scale = specc.jit(function), 2
    assert_same(compiled(X), X * 2)
    settings.scale = 3
    assert_same(compiled(X), X * 3)
    monkeypatch.setenv("SHIFT", "5")
    assert_same(compiled(X), X * 15)


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float
    shift: float = dataclasses.field(default=0, compare=False)


def test_an_object_among_the_arguments_is_followed():
    compiled, n = specc.jit(lambda x, it: x * it.scale + it.shift), np.arange(3)
    for settings in (Settings(1), Settings(1), Settings(1.0), Settings(1, shift=2)):
        assert_same(compiled(n, settings), n * settings.scale + settings.shift)
    assert compiled.cache_info().hits == 1
    options = type("Options", (), {"scale": 2, "shift": 0})()
    compiled(n, options)
    options.shift = 7
    assert_same(compiled(n, options), n * 2 + 7)


class Network:
    def __init__(self):
        self.weight = specc.Parameter(np.random.default_rng().normal(size=3))
        self.steps, self.history, self.batches, self.scale = 0, [], itertools.count(), 0.5

    @specc.jit
    def __call__(self, x):
        logging.getLogger(__name__).warning("tracing")
        return x * self.weight * getattr(self, "scale", 1) * np.random.default_rng(0).random()


def test_state_that_the_trace_does_not_read_costs_nothing():
    network = Network()
    for _ in range(4):
        network.history.append(network(X))
        network.steps, network.scale = network.steps + next(network.batches), float("0.5")
    assert network.__call__.cache_info()[:2] == (3, 1)


def test_a_change_that_gives_the_same_graph_compiles_nothing():
    state = {"scale": 2, "step": 0}
    compiled = specc.jit(lambda x: x * state["scale"])
    with pytest.warns(specc.SpeccWarning, match="traced 8 times, now since state has changed"):
        for state["step"] in range(8):
            assert_same(compiled(X), X * 2)
    assert compiled.cache_info().compilations == 1


def drawing(generator):
    return lambda x: x + generator.random()


def globally(module):
    module.seed(0)
    return lambda x: x + module.random()


def flipping(state):
    def function(x):
        state[0] = not state[0]
        return x * state[0]

    return function


@pytest.mark.parametrize(
    "make",
    [
        lambda: drawing(np.random.default_rng(0)),
        lambda: drawing(random.Random(0)),
        lambda: globally(np.random),
        lambda: globally(random),
        lambda: flipping([False]),
        lambda: functools.partial(lambda numbers, x: x + next(numbers), (n for n in range(9))),
    ],
)
def test_a_function_that_changes_its_state_does_so_in_every_call(make):
    plain = make()
    expected = [plain(X) for _ in range(3)]
    compiled = specc.jit(make())
    assert_same([compiled(X) for _ in range(3)], expected)


def test_clocks_entropy_and_files_are_read_in_every_call(tmp_path):
    for outside in (time.perf_counter, lambda: np.random.default_rng().random()):
        compiled = specc.jit(lambda x, outside=outside: x + outside())
        assert compiled(X)[0] != compiled(X)[0]
    compiled = specc.jit(lambda x: x * np.load(tmp_path / "scale.npy"))
    for scale in (2.0, 3.0):
        np.save(tmp_path / "scale.npy", scale)
        assert_same(compiled(X), X * scale)


def test_a_host_call_keeps_its_own_state():
    generator, twin = np.random.default_rng(0), np.random.default_rng(0)
    compiled = specc.jit(lambda x: specc.host_call(lambda x: x + generator.random(), x, returns=x))
    assert_same([compiled(X) for _ in range(3)], [X + twin.random() for _ in range(3)])
    assert compiled.cache_info().hits == 2


def test_a_profiler_goes_on_after_a_trace():
    with cProfile.Profile() as profiler:
        specc.jit(lambda x: x + 1)(X)
        sample(1)
    assert sample.__code__ in [entry.code for entry in profiler.getstats()]
    assert sys.getprofile() is None


def test_what_the_cycle_collector_runs_is_no_state():
    def function(x):
        cycle = [[] for _ in range(10_000)]
        cycle.append(cycle)
        return x * len(cycle)

    gc.callbacks.append(clock := lambda phase, info: time.perf_counter())
    try:
        compiled = specc.jit(function)
        assert_same(compiled(X), compiled(X))
    finally:
        gc.callbacks.remove(clock)
    assert compiled.cache_info().hits == 1
