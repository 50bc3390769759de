import pytest

from specc.errors import Faults
from specc.passes.load import load_graph
from specc.spec.match.annotations import match
from specc.spec.match.layouts import mesh_of
from specc.spec.shorten import shorten
from specc.spec.text.read import read_spec
from specc.spec.text.write import to_shorthand, to_yaml
from tests.spec.helpers import layered_model, spec_from

COLUMN, ROW = {"column": "tp"}, {"row": "tp"}


@pytest.fixture(scope="module")
def graph():
    return load_graph(layered_model())


def is_linear(node):
    return node.op == "MatMul"


def meaning(spec, graph):
    faults = Faults()
    found = match(spec, graph, mesh_of(spec), is_linear, faults)
    faults.raise_any()
    keys = {(node, key): str(getattr(one, key)) for node, given in found.keys.items() for key, one in given.items()}
    return keys, {value: pin.layout for value, pin in found.pins.items()}


def shortened(graph, **sections):
    spec = read_spec({"mesh": {"pp": 2, "tp": 2}} | sections)
    short = spec_from(to_yaml(shorten(spec, graph, is_linear)))
    assert meaning(short, graph) == meaning(spec, graph)
    return to_shorthand(short)[next(iter(sections))]


def test_linear_layers_become_module_globs(graph):
    nodes = {
        f"/layer.{n}/{path}/MatMul": key for n in range(12) for path, key in (("inner/dense", COLUMN), ("dense", ROW))
    }
    assert shortened(graph, nodes=nodes) == {"layer.*.inner.dense": COLUMN, "layer.*[0-9].dense": ROW}


def test_a_glob_never_takes_in_a_layer_that_was_left_out(graph):
    nodes = {f"/layer.{n}/dense/MatMul": ROW for n in range(11) if n != 4}
    assert list(shortened(graph, nodes=nodes)) == ["layer.[012356789].dense", "layer.10.dense"]


def test_a_path_does_not_stand_for_a_node_that_it_would_miss(graph):
    nodes = {f"/layer.{n}/dense/Add": {"outputs": [[None, "tp"]]} for n in range(12)}
    assert list(shortened(graph, nodes=nodes)) == ["/layer.*[0-9]/dense/Add"]


def test_stages_become_ranges_of_layers(graph):
    nodes = {node.name: {"stage": int(index >= 24)} for index, node in enumerate(graph.nodes)}
    assert list(shortened(graph, nodes=nodes)) == ["layer.[0-5].*", "layer.[6-9].*", "layer.1[01].*", "Neg_48"]


def test_anonymous_weights_stay_exact(graph):
    tensors = {f"layer.{n}.inner.dense.bias": ["tp"] for n in range(12)} | {
        f"onnx::MatMul_{n}": [None, "tp"] for n in (0, 2)
    }
    assert list(shortened(graph, tensors=tensors)) == ["layer.*.inner.dense.bias", "onnx::MatMul_0", "onnx::MatMul_2"]


def test_priorities_stay_only_where_they_decide_something(graph):
    stronger = {"layer.0.inner.dense": ROW | {"priority": 1}}
    assert shortened(graph, nodes={"layer.1.dense": COLUMN} | stronger)["layer.0.inner.dense"] == ROW
    assert shortened(graph, nodes={"layer.*": COLUMN} | stronger) == {"layer.*": COLUMN} | stronger
