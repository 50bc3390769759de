"""`specc calibrate`: a hardware profile from timing small graphs and AllReduces on the job at hand.

All ranks run each probe at once, since they compete for caches and memory just so when they run a bundle.
"""

import os
import platform
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from specc.cost.hardware import Hardware, Link, rounds_of
from specc.ir.builder import Builder
from specc.ir.collectives import Collective
from specc.ir.write_node import model_of
from specc.progress import progress
from specc.runtime.backend import Backend, Posted
from specc.runtime.schedule import Segment, Transfer
from specc.source.constant import numpy_type

_ROUNDS, _CALLS_A_ROUND = 10, 3
_OPSET = 20
_ROWS, _WIDTH, _DEPTH = 512, 768, 6  # about a small transformer's hidden state
_KERNELS = 200
_ELEMENTS = _ROWS * _WIDTH
MATRIX_BYTES = 4 * _ELEMENTS  # which is also the larger AllReduce


class _Probe(NamedTuple):
    """A chain of operators on a matrix."""

    ops: Sequence[str]
    shape: tuple[int, int] = (_ROWS, _WIDTH)
    dtype: int = TensorProto.FLOAT


_PROBES = {
    "segment": _Probe(["Neg"], (1, 1)),
    "kernels": _Probe(["Neg", "Abs"] * (_KERNELS // 2), (1, 1)),
    "copies": _Probe(["Neg", "Abs"] * (_DEPTH // 2)),
    "functions": _Probe(["Erf", "LayerNormalization", "Softmax"] * (_DEPTH // 3)),
    "products": _Probe(["MatMul"] * _DEPTH),
    "narrow products": _Probe(["MatMul"] * _DEPTH, dtype=TensorProto.FLOAT16),
}


def calibrate(backend: Backend[Any]) -> Hardware:
    """Every process of the job calls it, and gets the same profile."""
    job = backend.job
    hosts = job.gather(platform.node())
    with job.raise_on_all():
        calls = {name: _chain(backend, probe) for name, probe in _PROBES.items()}
    groups = _groups(hosts, job.rank)
    for link, group in groups.items():
        calls |= {f"{link} {size}": _all_reduce(backend, group, size) for size in (4, MATRIX_BYTES)}
    with job.abort_on_error():
        seconds = least_seconds(backend, calls)

    links = {
        link: link_of(seconds[f"{link} 4"], seconds[f"{link} {MATRIX_BYTES}"], len(group))
        for link, group in groups.items()
    }
    figures, per_host = _compute_figures(seconds), hosts.count(hosts[0])
    assumed = next(iter(links.values()), Link(0, figures["memory_bandwidth"] / 2))
    lacking = [
        f"; no link {link} was there to measure" for link in ("inside hosts", "between hosts") if link not in links
    ]
    return Hardware(
        name=hosts[0] or "calibrated",
        source=f"specc calibrate on {len(hosts)} rank{'s' * (len(hosts) > 1)} of onnxruntime{''.join(lacking)}",
        memory=min(job.gather(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // per_host)),
        devices_per_host=per_host,
        inside_host=links.get("inside hosts", assumed),
        between_hosts=links.get("between hosts", assumed),
        **figures,
    )


def _groups(hosts: Sequence[str], rank: int) -> dict[str, tuple[int, ...]]:
    """The ranks on this one's host, and those in the same place of other hosts. All ranks get the same keys."""
    places = [hosts[:other].count(host) for other, host in enumerate(hosts)]
    shared: dict[str, Sequence[object]] = {"inside hosts": hosts, "between hosts": places}
    return {
        link: tuple(other for other, key in enumerate(keys) if key == keys[rank])
        for link, keys in shared.items()
        if keys.count(keys[0]) > 1
    }


def _chain(backend: Backend[Any], probe: _Probe) -> Callable[[], object]:
    emit, value, random = Builder({"": _OPSET}), "x", np.random.default_rng(0)
    for op in probe.ops:
        shapes = {"MatMul": [[_WIDTH, _WIDTH]], "LayerNormalization": [[_WIDTH]]}.get(op, [])
        value = emit.op(op, value, *(emit.constant(random.normal(0, _WIDTH**-0.5, s), probe.dtype) for s in shapes))
    emit.proto.name = "probe"
    emit.proto.input.append(helper.make_tensor_value_info("x", probe.dtype, probe.shape))
    emit.proto.output.append(helper.make_tensor_value_info(value, probe.dtype, probe.shape))
    model = model_of(emit.proto, emit.opsets)
    run = backend.runner.load(Segment("a probe", ("x",), (value,), model, Path()))
    return partial(run, [backend.runner.to_device(random.normal(size=probe.shape).astype(numpy_type(probe.dtype)))])


def _all_reduce(backend: Backend[Any], group: tuple[int, ...], size: int) -> Callable[[], object]:
    transfer = Transfer(Collective.ALL_REDUCE, "a probe", ("x",), ("y",), group, "sum")
    operand = backend.runner.to_device(np.ones(size // 4, np.float32))
    return partial(backend.communicator.exchange, {backend.job.rank: Posted(transfer, operand)})


def least_seconds(backend: Backend[Any], calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The slowest rank's least time. The probes take turns, so that a passing load spoils none of them for good."""
    least = dict.fromkeys(calls, np.inf)
    with progress("measuring", _ROUNDS) as advance:
        for _ in range(_ROUNDS):
            for name, call in calls.items():
                backend.job.gather(None)  # the ranks start together
                for _ in range(_CALLS_A_ROUND):
                    start = perf_counter()
                    call()
                    least[name] = min(least[name], perf_counter() - start)
            advance(1)
    everyone = backend.job.gather(least)
    return {name: max(own[name] for own in everyone) for name in calls}


def _compute_figures(seconds: dict[str, float]) -> dict[str, float]:
    """Each probe gives one figure, once the time that the earlier figures explain is taken off."""
    kernel = max(seconds["kernels"] - seconds["segment"], 0) / (_KERNELS - 1)
    segment = max(seconds["segment"] - kernel, 0)

    def rate(probe: str, amount: float, explained: float = 0) -> float:
        rest = seconds[probe] - segment - _DEPTH * (kernel + explained)
        return _DEPTH * amount / max(rest, seconds[probe] / 10)

    bandwidth, flops = rate("copies", 2 * MATRIX_BYTES), 2 * _ELEMENTS * _WIDTH
    operands = (2 * MATRIX_BYTES + 4 * _WIDTH**2) / bandwidth
    return {
        "kernel_seconds": kernel,
        "segment_seconds": segment,
        "memory_bandwidth": bandwidth,
        "functions_per_second": rate("functions", _ELEMENTS, 2 * MATRIX_BYTES / bandwidth),
        "matrix_flops": rate("products", flops, operands),
        "matrix_flops_16bit": rate("narrow products", flops, operands / 2),
    }


def link_of(small: float, large: float, members: int) -> Link:
    """Returns the link that explains the times of a small and a large AllReduce."""
    received = 2 * MATRIX_BYTES * (members - 1) / members
    return Link(
        small / rounds_of(Collective.ALL_REDUCE, max(members, 2)), max(received, 1) / max(large - small, large / 10)
    )
