"""Random graphs under random annotations. Each gives the source's result, or is refused for one of a few reasons."""

import re
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import event, given, reject
from hypothesis import strategies as st

import specc
from specc.verification.equal import default_tolerance, gap
from tests.ascend.helpers import assert_legal
from tests.ascend.padding import assert_as_source, run_poisoned
from tests.random_graphs import (
    MESHES,
    annotated_graphs,
    feeds_at,
    is_defined,
    is_determined,
    source_outputs,
    with_ranges,
    with_stages,
    with_symbols,
)
from tests.sweeps import examples

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

# What only running tells cannot be annotated as the drawn layouts do, and some chips lack a collective.
UNKNOWN_LENGTH = "cannot be cut evenly|two symbolic factors|x the rest"
WHOLE_BATCH = "cannot run in microbatches|too few for|cannot pad it"
UNPADDED = (
    "kernel whose shape|features whose number|the ranks split that dimension|shape that is known only at run time"
)
NO_COLLECTIVE = "but the target has"


@contextmanager
def may_refuse(reasons):
    """A refused example does not count among those that are drawn."""
    try:
        yield
    except specc.SpeccError as error:
        if not all(re.search(reasons, str(fault)) for fault in error.faults):
            raise
        event(f"refused: {re.search(reasons, str(error))[0]}")
        reject()


@contextmanager
def compiled(drawn, reasons=UNKNOWN_LENGTH, **options):
    with tempfile.TemporaryDirectory() as folder:
        with may_refuse(reasons):
            bundle = specc.compile(drawn.model, Path(folder, "bundle"), **{"spec": drawn.spec} | options)
        yield bundle


def compared(bundle, drawn, feeds, **options):
    """Fails on a difference. A random graph may well give constants, or only rounding, and so stay unproved."""
    try:
        return specc.verify(bundle, drawn.model, feeds, **options)
    except specc.UnprovedError as error:
        event("unproved")
        return error.verification


def assert_whole_outputs(bundle, drawn, feeds, microbatches=1):
    """What `run` joins, padding removed, is what `verify` found on the ranks."""
    proof = compared(bundle, drawn, feeds, microbatches=microbatches)
    results = specc.Session(bundle, optimize=False, threads=1).run(None, feeds, microbatches=microbatches)
    for got, want in zip(results, source_outputs(drawn.model, feeds), strict=True):
        assert got.shape == want.shape
        assert proof.error > proof.tolerance or not gap(got, want, default_tolerance(drawn.model)).cause


def symbols_of(drawn):
    names = {dim.dim_param for info in drawn.model.graph.input for dim in info.type.tensor_type.shape.dim}
    return {name: int(name.removeprefix("n")) for name in sorted(names - {""})}


@examples(125)
@given(annotated_graphs())
def test_any_layouts(drawn):
    with compiled(drawn) as bundle:
        assert compared(bundle, drawn, drawn.feeds).outputs


@examples(40)
@given(annotated_graphs(extreme=True))
def test_extreme_values(drawn):
    if not is_determined(drawn.model, drawn.feeds):
        reject()
    with compiled(drawn) as bundle:
        results = specc.Session(bundle, optimize=False, threads=1).run(None, drawn.feeds)
    for got, want in zip(results, source_outputs(drawn.model, drawn.feeds), strict=True):
        assert not gap(got, want, default_tolerance(drawn.model)).cause


@examples(13)
@given(with_symbols(annotated_graphs(MESHES[:1], extreme=True)), st.integers(1, 2), st.data())
def test_empty_tensors_in_a_batch(drawn, microbatches, data):
    lengths = {name: data.draw(st.sampled_from([length, 0])) for name, length in symbols_of(drawn).items()}
    feeds = feeds_at(drawn, lengths)
    if not is_determined(drawn.model, feeds):
        reject()
    with compiled(drawn, spec=None, dp=2) as bundle, may_refuse(f"{WHOLE_BATCH}|a Reshape of the model reads"):
        results = specc.Session(bundle, optimize=False, threads=1).run(None, feeds, microbatches=microbatches)
    assert [got.shape for got in results] == [want.shape for want in source_outputs(drawn.model, feeds)]


@examples(35)
@given(with_stages(annotated_graphs()))
def test_any_stages(drawn):
    with compiled(drawn) as bundle:
        assert compared(bundle, drawn, drawn.feeds).outputs


@examples(65)
@given(with_symbols(annotated_graphs() | with_stages(annotated_graphs(MESHES[:2]))), st.data())
def test_any_lengths_of_symbolic_dimensions(drawn, data):
    with compiled(drawn) as bundle:
        own = symbols_of(drawn)
        other = {
            name: data.draw(st.sampled_from([length, 2 * length, length + 1, 1, 0])) for name, length in own.items()
        }
        meeting = ({n: v + -v % bundle.plan.requires.get(n, 1) for n, v in lengths.items()} for lengths in (own, other))
        runnable = [feeds for lengths in meeting if is_defined(drawn.model, feeds := feeds_at(drawn, lengths))]
        if not runnable:
            reject()
        for feeds in runnable:
            assert_whole_outputs(bundle, drawn, feeds)


@examples(40)
@given(with_symbols(annotated_graphs(branches=False)), st.integers(1, 3), st.integers(1, 3), st.integers(3, 9))
def test_any_batch_padded_or_in_microbatches(drawn, dp, microbatches, rows):
    batch = drawn.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    feeds = feeds_at(drawn, symbols_of(drawn) | {batch: rows})
    if not is_defined(drawn.model, feeds):
        reject()
    with compiled(drawn, spec=None, dp=dp) as bundle:
        with may_refuse(WHOLE_BATCH):
            specc.Session(bundle, threads=1).run(None, feeds, microbatches=microbatches)
        assert_whole_outputs(bundle, drawn, feeds, microbatches)


@examples(40)
@given(annotated_graphs([mesh for mesh in MESHES if np.prod([*mesh.values()]) in (2, 4, 8)]), st.data())
def test_chips_with_few_collectives(drawn, data):
    soc = data.draw(st.sampled_from(["Ascend310P3", "Ascend910A"]))
    with compiled(drawn, f"{UNKNOWN_LENGTH}|{NO_COLLECTIVE}", soc=soc) as bundle:
        assert compared(bundle, drawn, drawn.feeds).outputs


@examples(30)
@given(annotated_graphs(branches=False) | with_stages(annotated_graphs(MESHES[:1], branches=False)))
def test_ascend_packages(drawn):
    with compiled(drawn, soc="Ascend910B3") as bundle:
        package = bundle.path.with_name("package")
        with may_refuse("ATC"):
            specc.export(bundle, package, soc="Ascend910B3", build=False)
        assert_legal(package)
        assert compared(package, drawn, drawn.feeds).outputs


@examples(20)
@given(annotated_graphs(MESHES[:1]))
def test_scaling_for_float16_changes_no_float32_result(drawn):
    with compiled(drawn, f"{UNKNOWN_LENGTH}|{NO_COLLECTIVE}", soc="Ascend310P3") as bundle:
        package = bundle.path.with_name("package")
        with may_refuse("ATC|HCCL"):
            specc.export(bundle, package, soc="Ascend310P3", build=False)
        assert_legal(package)
        proof, results = (
            compared(bundle, drawn, drawn.feeds),
            specc.Session(package, optimize=False).run(None, drawn.feeds),
        )
        assert proof.unproved or not gap(results, source_outputs(drawn.model, drawn.feeds), proof.tolerance).cause


@examples(75)
@given(with_ranges() | with_ranges(MESHES[:1], stages=True), st.booleans(), st.data())
def test_ranges_with_nan_in_the_padding(ranged, is_split, data):
    drawn, ranges = ranged
    soc = "Ascend910B3" if is_split else data.draw(st.sampled_from(["Ascend910B3", "Ascend310B4"]))
    plan = {} if is_split else {"spec": None, "devices": 1}
    with compiled(drawn, soc=soc, **plan) as bundle:
        package, dim = bundle.path.with_name("package"), {name: f"{low}~{high}" for name, (low, high) in ranges.items()}
        with may_refuse(f"ATC|HCCL|{UNPADDED}"):
            specc.export(bundle, package, soc=soc, dim=dim, max_variants=data.draw(st.integers(1, 2)), build=False)
        assert_legal(package)
        # onnxruntime resizes only some dimensions, and a package need not notice a fault in a tensor with no elements.
        has_kernels = all(node.op_type != "Resize" for node in drawn.model.graph.node)
        has_kernels &= all(map(np.size, [*drawn.feeds.values(), *source_outputs(drawn.model, drawn.feeds)]))
        sizes = st.fixed_dictionaries({name: st.integers(*ends) for name, ends in ranges.items()})
        for lengths in (
            symbols_of(drawn),
            {name: low for name, (low, _) in ranges.items()},
            data.draw(sizes),
            data.draw(sizes),
        ):
            feeds = feeds_at(drawn, lengths)
            if source_outputs(drawn.model, feeds) is None:
                with suppress(specc.SpeccError):
                    assert not (has_kernels and all(map(np.size, run_poisoned(package, feeds))))
            elif is_defined(drawn.model, feeds):
                with may_refuse("needs a length of 1 or more, and would get 0"):  # some kernels take an empty tensor
                    assert_as_source(package, drawn.model, feeds)
