from pathlib import Path

from specc.api.gather import gather_specs
from specc.passes.join.model import open_model
from specc.spec.faults import SpecFaults
from specc.spec.merge import merge
from specc.spec.text.write import to_shorthand
from tests.spec.helpers import model_from, random_weight

SAMPLES = Path(__file__).parent / "mindspore"


def with_weights(text, **shapes):
    model = model_from(text)
    model.graph.initializer.extend(random_weight(name, *shape) for name, shape in shapes.items())
    return model


def mlp():
    text = """g (float[32,16] x) => (float[32,16] y) {
        [up] h = MatMul(x, w1)  [bias] b = Add(h, b1)  r = Relu(b)  [down] y = MatMul(r, w2)
    }"""
    return with_weights(text, w1=(16, 64), b1=(64,), w2=(64, 16))


def gathered(model, spec=None):
    """The annotations as the shorthand, with each unnamed axis as (stride, size)."""

    def plain(data):
        if isinstance(data, dict):
            return tuple(data.values()) if "stride" in data else {key: plain(value) for key, value in data.items()}
        return list(map(plain, data)) if isinstance(data, list) else data

    layers = gather_specs(open_model(model), spec, faults := SpecFaults())
    faults.raise_any()
    return plain(to_shorthand(merge(layers)))
