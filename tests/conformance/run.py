"""Splits every dimension of every data input of ONNX's own operator tests over 2 and 3 ranks, and compares.

python -m tests.conformance.run [NAME_PART ...]
"""

import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import specc
from specc.ir.graph import is_small
from specc.passes.load import load_graph
from specc.rules.equation import is_movable
from specc.rules.registry import RULES, rule_of
from tests.sharding import BLANK, assert_equal

RANKS = (2, 3)


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list


class Outcome(NamedTuple):
    operators: set  # of the test, if it has a single node
    runs: int
    failures: list
    unproved: int = 0  # splits that are equal, but whose outputs are constant or whose branches did not all run


@cache
def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    cases = []
    for test in tests:
        inputs, outputs = ([_plain(value) for value in side] for side in test.data_sets[0])
        feeds = dict(zip((info.name for info in test.model.graph.input), inputs, strict=True))
        cases.append(Case(test.name, test.model, feeds, outputs))
    return sorted(cases, key=lambda case: case.name)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def passes_on_onnxruntime(case):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        results = onnxruntime.InferenceSession(case.model.SerializeToString(), options).run(None, case.feeds)
        return all(map(_is_close, results, case.expected))
    except Exception:
        return False


def _is_close(result, expected):
    if isinstance(expected, list):
        return len(result) == len(expected) and all(map(_is_close, result, expected))
    if expected is None or expected.dtype.kind in "OUS":
        return np.array_equal(result, expected)
    return result.shape == expected.shape and np.allclose(result, expected, rtol=1e-3, atol=1e-5, equal_nan=True)


def with_constant_settings(case):
    """The tests pass axes and shapes as inputs. Real models have them as constants, which is what rules need."""
    small = {
        info.name
        for info in case.model.graph.input[1:]
        if isinstance(array := case.feeds[info.name], np.ndarray)
        and is_small(info.type.tensor_type.elem_type, array.shape)
    }
    graph = load_graph(_frozen(case, small).model)
    data = {
        value.name
        for node in graph.nodes
        for value, tensor in zip(node.reads, rule_of(node).operands, strict=True)
        if value and tensor
    }
    frozen = _frozen(case, small - data)
    return frozen if passes_on_onnxruntime(frozen) else case  # it cannot load Pad with constant int32 axes


def _frozen(case, names):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = max(model.ir_version, 4)
    del model.graph.input[:]
    model.graph.input.extend(info for info in case.model.graph.input if info.name not in names)
    model.graph.initializer.extend(numpy_helper.from_array(case.feeds[name], name) for name in sorted(names))
    return case._replace(model=model, feeds={name: feed for name, feed in case.feeds.items() if name not in names})


def specs(case):
    """One for each dimension of each input that can be split, or one that splits nothing."""
    layouts = [
        {info.name: ["d" if dim == split else None for dim in range(rank)]}
        for info in case.model.graph.input
        if is_movable(info.type.tensor_type.elem_type) and (rank := len(info.type.tensor_type.shape.dim))
        for split in range(rank)
    ]
    dims = {
        dim.dim_param: case.feeds[info.name].shape[index]
        for info in case.model.graph.input
        for index, dim in enumerate(info.type.tensor_type.shape.dim)
        if dim.dim_param
    }
    return [{"mesh": {"d": ranks}, "dims": dims, "tensors": tensors} for tensors in layouts or [{}] for ranks in RANKS]


def check(case, chosen=list):
    """`chosen` picks the specs to try."""
    if not passes_on_onnxruntime(case):
        return Outcome(set(), 0, [])
    failures, unproved = [], 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", specc.SpeccWarning)
        try:
            case = with_constant_settings(case)
        except Exception as error:
            return Outcome(set(), 1, [f"{case.name}: {type(error).__name__}: {error}"])
        for spec in (tried := chosen(specs(case))):
            try:
                bundle = specc.compile(case.model, Path(folder, "bundle"), spec=spec)
                onnx.checker.check_model(bundle.path / "rank0.onnx")
                unproved += not assert_equal(bundle, case.model, case.feeds, f"{BLANK}|no sample takes|never ran")
            except Exception as error:
                failures.append(f"{case.name} {spec}: {type(error).__name__}: {error}")
    nodes = case.model.graph.node
    return Outcome({(node.domain, node.op_type) for node in nodes if len(nodes) == 1}, len(tried), failures, unproved)


def main(parts):
    cases = [case for case in all_cases() if not parts or any(part in case.name for part in parts)]
    outcomes = []
    with ProcessPoolExecutor() as pool:
        for outcome in pool.map(check, cases, chunksize=8):
            outcomes.append(outcome)
            for failure in outcome.failures:
                print(failure, flush=True)
    operators = set().union(*(outcome.operators for outcome in outcomes))
    failed = sum(len(outcome.failures) for outcome in outcomes)
    print(f"{sum(bool(outcome.runs) for outcome in outcomes)} of {len(cases)} tests pass on onnxruntime")
    print(f"{sum(outcome.runs for outcome in outcomes)} splits of them, {failed} wrong or failed")
    print(f"{sum(outcome.unproved for outcome in outcomes)} are equal, but unproved")
    print(f"{len(operators & RULES.keys())} of their {len(operators)} operators have a rule; these have none:")
    print(" ".join(sorted(name for _, name in operators - RULES.keys())))
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
