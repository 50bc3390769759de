"""What the stand-ins have for an OM model: ATC's 256-byte header, a description for ACL, and the ONNX graph."""

import hashlib
import math

import onnx

from tests.ascend.stand_ins.aipp import image_shape

HEADER = b"IMOD".ljust(256, b"\0")


def shape(info):
    return [dim.dim_value for dim in info.type.tensor_type.shape.dim]


def dtype(info):
    return onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)


def inner_bytes(model):
    """The most that the tensors between the nodes take at once, as far as ONNX can infer them."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    sizes = {
        it.name: dtype(it).itemsize * math.prod(shape(it)) for it in graph.value_info if it.type.tensor_type.elem_type
    }
    live, most = set(), 0
    for node in reversed(graph.node):
        live |= sizes.keys() & {*node.input, *node.output}
        most = max(most, sum(sizes[name] for name in live))
        live -= set(node.output)
    return most


def write_model(model, soc, path, external_weight=False, aipp=""):
    """Weights with files of their own become the graph's last inputs. AIPP's settings are its doc_string."""
    graph, files, model.doc_string = model.graph, [], aipp
    ports = [f"{dtype(it).name} {dtype(it).itemsize * math.prod(shape(it))}\n" for it in (*graph.input, *graph.output)]
    if aipp:
        ports[0] = f"uint8 {math.prod(image_shape(aipp, shape(graph.input[0])))}\n"
    for node in graph.node:  # these parsers give int32, whatever is declared
        for index, info in enumerate(graph.output, len(graph.input)):
            if node.op_type in ("ArgMin", "TopK") and info.name == node.output[-1]:
                ports[index] = f"int32 {4 * math.prod(shape(info))}\n"
    counts, inner = f"{soc} {len(graph.input)} {len(graph.output)}", inner_bytes(model)
    for tensor in [tensor for tensor in graph.initializer if external_weight and len(tensor.raw_data) > 1024]:
        name = f"weight_{hashlib.sha256(tensor.raw_data).hexdigest()}"
        (path.parent / "weight").mkdir(exist_ok=True)
        (path.parent / "weight" / name).write_bytes(tensor.raw_data)
        files.append(f"{name} {len(tensor.raw_data)}\n")
        graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.initializer.remove(tensor)
    model.model_version = len(files)
    embedded = sum(len(tensor.raw_data) for tensor in graph.initializer)
    description = "".join([f"{counts} {len(files)} {inner} {embedded}\n", *ports, *files])
    path.write_bytes(HEADER + description.encode() + b"\0" + model.SerializeToString())


def model_in(data):
    return onnx.ModelProto.FromString(data[data.index(b"\0", len(HEADER)) + 1 :])
