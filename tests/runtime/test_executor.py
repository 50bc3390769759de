import ml_dtypes
import numpy as np
import pytest

import specc
from specc.api.backends import open_backend, open_programs
from specc.passes.load import load_graph
from specc.passes.rewrite import Editor
from specc.runtime.backends.ort import OrtModel, Settings
from specc.runtime.engine import Engine
from specc.runtime.schedule import Segment
from specc.runtime.segments import cut
from tests.runtime.bundles import SUM, collectives_bundle, collectives_expected, model, numbers, split, write_bundle


def run(bundle, **feeds):
    return specc.Session(bundle).run(None, feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.bool_])
@pytest.mark.parametrize("columns", [6, 0])
def test_every_collective(tmp_path, dtype, columns):
    x = numbers(18, columns, dtype=dtype)
    expected = collectives_expected(x)
    results = specc.Session(collectives_bundle(tmp_path, dtype)).run(list(expected), {"x": x})
    for (name, want), got in zip(expected.items(), results, strict=True):
        np.testing.assert_array_equal(got, want, name, strict=True)


def test_segments_hold_only_what_they_need(tmp_path):
    graph = f"""g (float[2] x) => (float[2] y) <float[2] a = {{1, 2}}, float[2] b = {{3, 4}}, float[2] s> {{
        t = Mul(x, a)  u = Neg(t)  s = {SUM}(u)  v = Add(s, b)  y = Add(v, x) }}"""
    schedule = cut(load_graph(model(graph), passes=[]), tmp_path, 0, 2)
    assert [(step.inputs, step.outputs) for step in schedule.steps] == [
        (("x",), ("u",)),
        (("u",), ("s",)),
        (("s", "x"), ("y",)),
    ]
    segments = [step.model for step in schedule.steps if isinstance(step, Segment)]
    assert [[tensor.name for tensor in segment.graph.initializer] for segment in segments] == [["a"], ["b"]]
    assert [sorted(names) for names in schedule.expiring] == [[], ["u"], ["s", "x"]]


def test_initializers_and_inputs_as_operands_and_outputs(tmp_path):
    graph = f"""g (float[2] x, float[0] unused) => (float[2] s, float[2] k, float[2] x)
        <float[2] c = {{1, 2}}, float[2] k = {{5, 6}}> {{ s = {SUM}(c) }}"""
    session = specc.Session(write_bundle(tmp_path, [graph] * 2))
    for _ in range(2):
        results = session.run(None, {"x": np.float32([7, 8]), "unused": np.float32([])})
        assert [result.tolist() for result in results] == [[2, 4], [5, 6], [7, 8]]
        results[1][...] = 0  # must not reach the weight


def test_segments_take_and_give_bfloat16_beside_strided_pieces(tmp_path):
    graph = """g (bfloat16[2, 2] a, float[2, 2] b) => (bfloat16[2, 2] y) {
        wide = Cast<to=1>(a)  total = Add(wide, b)  y = Cast<to=16>(total) }"""
    bundle = write_bundle(tmp_path, [graph] * 2, lambda rank: [split(name, 2, 1, 2, rank) for name in "aby"])
    a, b = numbers(2, 4, dtype=ml_dtypes.bfloat16), numbers(2, 4, seed=1)
    np.testing.assert_array_equal(run(bundle, a=a, b=b)[0], (a + b).astype(a.dtype), strict=True)


def test_undeclared_values_and_captured_names_cross_a_collective(tmp_path):
    graph = f"""g (float[N] x, bool c) => (float[N] y, seq(float[N]) both) <float[N] s> {{
        size = Shape(x)  negated = Neg(x)  list = SequenceConstruct(x)
        s = {SUM}(x)
        both = SequenceInsert(list, s)
        y = If(c) <then_branch = yes () => (float[N] a) {{ a = Reshape(negated, size) }},
                   else_branch = no () => (float[N] b) {{ b = Identity(s) }}> }}"""
    session = specc.Session(write_bundle(tmp_path, [graph] * 2))
    for condition, want in ((True, [-1, 2]), (False, [2, -4])):
        y, both = session.run(None, {"x": np.float32([1, -2]), "c": condition})
        assert (y.tolist(), np.stack(both).tolist()) == (want, [[1, -2], [2, -4]])


def test_sequences_and_optionals_as_inputs(tmp_path):
    graph = """g (seq(float[N]) list, optional(float[N]) maybe) => (int64 count, bool given) {
        count = SequenceLength(list)  given = OptionalHasElement(maybe) }"""
    assert run(write_bundle(tmp_path, [graph]), list=[numbers(2)] * 3, maybe=None) == [3, False]


def test_interleaved_and_uneven_ports(tmp_path):
    def ports(rank):
        factors = [{"size": 3, "count": 1}, {"count": 2, "index": rank}]
        return [{"name": name, "dims": [{}, {"factors": factors}]} for name in "xy"]

    graphs = [f"g (float[2, {n}] x) => (float[2, {n}] y) <float k = {{{n}}}> {{ y = Mul(x, k) }}" for n in (9, 6)]
    x = numbers(2, 15)
    np.testing.assert_array_equal(run(write_bundle(tmp_path, graphs, ports), x=x)[0], x * ([9, 9, 9, 6, 6] * 3))


def test_a_deadlock_is_an_error(tmp_path):
    graphs = [f"g (float[2] x) => (float[2] y) {{ y = ai.specc.Recv<peer={peer}>() }}" for peer in (1, 0)]
    with pytest.raises(specc.SpeccError, match=r'(?s)deadlock.*rank 1 waits in node "Recv_0" \(Recv\)'):
        run(write_bundle(tmp_path, graphs), x=numbers(2))


def test_host_calls(tmp_path):
    graph = """g (float[2] x) => (float[2] y) <float[2] low, float[2] high> {
        n = Neg(x)  low, high = ai.specc.HostCall<function="order">(x, n)  y = Sub(low, high) }"""
    bundle = write_bundle(tmp_path, [graph] * 2, lambda rank: [split(name, 1, 0, 2, rank) for name in "xy"])
    functions = {"order": lambda a, b: (np.minimum(a, b), np.maximum(a, b))}
    engine = Engine(open_programs(bundle), open_backend("local"), functions=functions)
    assert engine.run(None, {"x": np.float32([1, -2, 3, 0])})[0].tolist() == [-2, -4, -6, 0]
    with pytest.raises(specc.SpeccError, match='Python function "order", which a bundle does not store'):
        specc.Session(bundle)


def test_a_node_that_a_pass_adds_may_be_named_like_one_of_the_model(tmp_path):
    source = model("g (float[2] x) => (float[2] y) { y = Mul(x, x) }")
    source.graph.node[0].name = "/Mul"  # as PyTorch names a node outside all modules
    graph = load_graph(source, passes=[])
    graph.replace_output(graph.outputs[0], graph.values[Editor(graph).op("Mul", "y", "x")])
    (segment,) = cut(graph, tmp_path, 0, 1).steps
    assert OrtModel(segment.model, tmp_path, Settings(), "it")([np.float32([2, 3])])[0].tolist() == [8, 27]
