import numpy as np
import onnx

from specc.schemas import spec_pb2 as pb
from specc.spec.text.document import parse
from specc.spec.text.read import read_document


def spec_from(text):
    return read_document(parse(text, "spec.yaml"), "spec.yaml")


def placeless(spec):
    copy = pb.Spec.FromString(spec.SerializeToString())
    for annotation in (*copy.tensors, *copy.nodes):
        annotation.ClearField("place")
    return copy


def model_from(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18, "local" : 1]>\n{text}')


def layered_model(layers=12):
    """Named as TorchScript names things. `layer.*.dense` also matches `layer.0.inner.dense`."""
    nodes, weights, last = [], [], "x"
    for layer in range(layers):
        for index, module in enumerate(("inner/dense", "dense")):
            scope, weight = f"/layer.{layer}/{module}", f"onnx::MatMul_{2 * layer + index}"
            bias = f"layer.{layer}.{module.replace('/', '.')}.bias"
            nodes += [
                onnx.helper.make_node("MatMul", [last, weight], [f"{scope}/product"], f"{scope}/MatMul"),
                onnx.helper.make_node("Add", [f"{scope}/product", bias], [last := f"{scope}/sum"], f"{scope}/Add"),
            ]
            weights += [random_weight(weight, 8, 8), random_weight(bias, 8)]
    model = model_from("g (float[batch,8] x) => (float[batch,8] y) { y = Neg(last) }")
    model.graph.node[0].input[0] = last
    nodes.append(model.graph.node.pop())
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(weights)
    return model


def random_weight(name, *shape):
    values = np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)
    return onnx.numpy_helper.from_array(values / 3, name)
