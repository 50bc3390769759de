"""Files that onnxruntime's own optimiser and quantiser wrote keep their batch split."""

import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from tests.sharding import model, shard, values

NETWORK = """g (float[N,16,8,8] x) => (float[N,4] y) {
    a = Conv<pads=[1,1,1,1]>(x, k, bias)  r = Relu(a)  b = Conv<pads=[1,1,1,1]>(r, k2)  s = Add(b, r)  t = Sigmoid(s)
    m = Mul(t, s)  c = Concat<axis=1>(m, r)  p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c)
    q = MaxPool<kernel_shape=[2,2]>(p)  g = GlobalAveragePool(q)  f = Flatten(g)  h = Gemm(f, w, b2)  u = Relu(h)
    v = MatMul(u, w2)  d = Div(v, two)  y = Softmax(d) }"""
WEIGHTS = {"k": (16, 16, 3, 3), "k2": (16, 16, 3, 3), "bias": (16,), "w": (32, 8), "b2": (8,), "w2": (8, 4)}
FEEDS = {"x": values((4, 16, 8, 8)) / 9}


def optimise(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    onnxruntime.InferenceSession(path.read_bytes(), options)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([FEEDS])

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize(("is_quantised", "level"), [(False, "EXTENDED"), (False, "ALL"), (True, None), (True, "ALL")])
def test_data_parallelism_moves_nothing(tmp_path, is_quantised, level):
    path = tmp_path / "model.onnx"
    onnx.save(model(NETWORK, two=values(()), **WEIGHTS), path)
    if is_quantised:
        unsigned = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, path, Calibration(), quantization.QuantFormat.QOperator, **unsigned)
    if level:
        optimise(path, level)
    assert any(node.domain for node in onnx.load(path).graph.node)
    assert shard(path, FEEDS, dp=2).collectives == {}
