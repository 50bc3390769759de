import json

import onnx
import pytest

from specc.errors import SpeccError
from specc.source.model import Source
from specc.spec.embedded import read_embedded, write_embedded
from specc.spec.text.write import to_shorthand
from tests.spec.helpers import model_from, placeless, spec_from
from tests.spec.test_read import EVERYTHING, MESSAGE


def by_hand(devices="8", strategies=("((1,1),(1,8))", "((8, 1),)")):
    model = model_from("g (float[8,8] x) => (float[8,8] z) { [product] y = MatMul(x, x)  z = Relu(y) }")
    onnx.helper.set_model_props(model, {"author": "me", "specc.devices": devices})
    for node, strategy in zip(model.graph.node, strategies, strict=True):
        node.metadata_props.add(key="specc.strategy", value=strategy)
    return model


def test_keys_written_by_hand():
    assert to_shorthand(read_embedded(Source(by_hand()))) == {
        "format": 1,
        "devices": 8,
        "nodes": {"product": {"strategy": [[1, 1], [1, 8]]}, "Relu_1": {"strategy": [[8, 1]]}},
    }


def test_a_written_spec_replaces_the_others_and_has_no_places():
    model = by_hand()
    write_embedded(model, spec_from("devices: 2"))
    write_embedded(model, spec_from(EVERYTHING))
    assert [entry.key for entry in model.metadata_props] == ["author", "specc.spec"]
    assert json.loads(model.metadata_props[1].value)["nodes"][1].keys() == {"pattern", "strategy", "out_strategy"}
    assert placeless(read_embedded(Source(model))) == MESSAGE


def test_every_bad_key_is_reported():
    model = by_hand("eight", ("((1,1)", "(8,1)"))
    model.metadata_props.add(key="specc.spec", value='{"format": 7}')
    with pytest.raises(SpeccError) as caught:
        read_embedded(Source(model))
    for fault, cause in zip(caught.value.faults, ["specc.devices", '"product"', '"Relu_1"', "format 7"], strict=True):
        assert cause in str(fault)


def test_a_strategy_inside_a_function_is_not_passed_over():
    model = model_from(
        "g (float[8] x) => (float[8] y) { y = local.f(x) }\n"
        '<domain: "local", opset_import: ["" : 18]> f (a) => (b) { b = Neg(a) }'
    )
    model.functions[0].node[0].metadata_props.add(key="specc.strategy", value="((2,),)")
    with pytest.raises(SpeccError, match="inside a function"):
        read_embedded(Source(model))
