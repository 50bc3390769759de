"""Compiles a graph written in ONNX text, checks its numbers, and tells which collectives it took."""

import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import specc
from specc.passes.join.model import open_model

# The doubts of a test whose inputs are empty, or whose outputs are constant, on purpose. Its numbers were still equal.
BLANK = "have no rows|is constant, empty or NaN"


class Sharded(NamedTuple):
    plan: object
    collectives: dict  # of the rank that has most, counted in its file
    ranks: list  # the models, without their external data
    weight_share: float  # of the fullest rank


def values(shape, dtype=np.float32, seed=0):
    """Mixed signs and some ties: inputs that are all positive or all distinct hide mistakes."""
    numbers = np.random.default_rng(seed).normal(0, 1, shape)
    if np.dtype(dtype).kind in "iub":
        return np.asarray(np.abs(numbers * 9) if np.dtype(dtype).kind == "u" else numbers * 3).astype(dtype)
    return np.where(np.abs(numbers) < 0.2, 0.5, numbers).astype(dtype)


def model(text, opset=18, **weights):
    """`weights` are arrays, or shapes to fill with floats. Each node is named after its first result."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>\n'
    parsed = onnx.parser.parse_model(header + text)
    for seed, (name, given) in enumerate(weights.items(), 100):
        array = values(given, seed=seed) / 2 if isinstance(given, tuple) else np.asarray(given)
        parsed.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in parsed.graph.node:
        node.name = node.name or node.output[0]
    return parsed


def feeds_for(source, lengths=None, **given):
    """`given` where it has the input, and otherwise made-up values. Symbolic dimensions take `lengths`."""
    feeds = {}
    for seed, info in enumerate(source.graph.input):
        tensor = info.type.tensor_type
        if info.name in given:
            feeds[info.name] = np.asarray(given[info.name], helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        else:
            shape = [lengths[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
            feeds[info.name] = values(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type), seed)
    return feeds


def assert_equal(bundle, source, feeds, unproved=None, **options):
    """Fails unless `verify` proves every output on `feeds`, apart from doubts that match the pattern `unproved`.

    Returns whether there was no doubt.
    """
    try:
        specc.verify(bundle, source, feeds, **options)
    except specc.UnprovedError as error:
        assert unproved and all(re.search(unproved, doubt) for doubt in error.verification.unproved), error
        return False
    return True


def shard(source, feeds=None, unproved=None, **options):
    """Fails unless every rank's graph is valid and every replica of every output equals the source's."""
    with tempfile.TemporaryDirectory() as folder:
        bundle = specc.compile(source, Path(folder, "bundle"), **options)
        paths = [bundle.path / f"rank{rank}.onnx" for rank in range(len(list(bundle.path.glob("rank*.onnx"))))]
        for path in paths:
            onnx.checker.check_model(path)
        for each in feeds if isinstance(feeds, list) else [feeds_for(source) if feeds is None else feeds]:
            assert_equal(bundle, source, each, unproved)
        ranks = [onnx.load(path, load_external_data=False) for path in paths]
    counts = [Counter(node.op_type for node in rank.graph.node if node.domain == "ai.specc") for rank in ranks]
    share = max(map(_stored_elements, ranks)) / max(_stored_elements(open_model(source).proto), 1)
    return Sharded(bundle.plan, dict(max(counts, key=Counter.total)), ranks, share)


def split(source, mesh, feeds=None, unproved=None, **tensors):
    """`shard` with layouts for tensors. A number for `mesh` is the size of one axis, `d`."""
    return shard(
        source, feeds, unproved, spec={"mesh": {"d": mesh} if isinstance(mesh, int) else mesh, "tensors": tensors}
    )


def _stored_elements(proto):
    return sum(int(np.prod(tensor.dims)) for tensor in proto.graph.initializer if len(tensor.dims) > 1)
