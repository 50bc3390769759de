"""AIPP, with which a model takes 8-bit images: reading its settings, and doing the same in plain operators."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import text_format
from onnx import TensorProto

from specc.bundle.ports import part_of
from specc.errors import SpeccError, nearest
from specc.files import PathLike
from specc.ir.builder import Builder
from specc.schemas.aipp_pb2 import Aipp, AippFile
from specc.schemas.bundle_pb2 import Bundle
from specc.source.model import read_bytes

_FLOAT = TensorProto.FLOAT


def read_aipp(path: PathLike, manifest: Bundle) -> Aipp:
    """The settings, with the name of the input that they are for."""
    try:
        found = text_format.Parse(read_bytes(Path(path), "AIPP's settings").decode("utf-8-sig"), AippFile()).aipp_op
    except (text_format.ParseError, UnicodeDecodeError) as error:
        known = "specc takes static AIPP for RGB888_U8, YUV420SP_U8 and YUV400_U8, with the fields of aipp.proto"
        raise SpeccError(
            "these are not settings of AIPP that specc knows", str(error)[:200], known, place=str(path)
        ) from None
    if len(found) != 1 or not (found[0].HasField("aipp_mode") and found[0].HasField("input_format")):
        raise SpeccError("there must be one aipp_op, with an aipp_mode and an input_format", place=str(path))
    aipp, inputs = found[0], {tensor.name: tensor for tensor in manifest.inputs}
    name = aipp.related_input_name or "".join(list(inputs)[aipp.related_input_rank :][:1])
    if name not in inputs:
        raise SpeccError(
            f"the model has no input {name or aipp.related_input_rank!r}", nearest(name, inputs), place=str(path)
        )
    if len(inputs[name].shape) != 4 or inputs[name].shape[1].size not in (1, 3) or "float" not in inputs[name].dtype:
        raise SpeccError(f'AIPP gives floats of [batch, 1 or 3, height, width], and "{name}" is not that')
    if any(any(part_of(port)[1:]) for rank in manifest.ranks for port in rank.inputs if port.name == name):
        raise SpeccError(f'AIPP needs whole images, and this plan splits those of "{name}"')
    aipp.related_input_name = name
    return aipp


def aipp_text(aipp: Aipp) -> str:
    """For a segment, whose first input is the image."""
    file = AippFile(aipp_op=[aipp])
    for field in ("related_input_name", "related_input_rank"):
        file.aipp_op[0].ClearField(field)
    return text_format.MessageToString(file)


def image_shape(aipp: Aipp, taken: Sequence[int]) -> list[int]:
    """Of the images from which AIPP makes a tensor of the shape `taken`. YUV420SP has its colours in further rows."""
    (top, bottom), (left, right) = _padding(aipp)
    (batch, channels), needed = taken[:2], [taken[2] - top - bottom, taken[3] - left - right]
    height, width = aipp.src_image_size_h or needed[0], aipp.src_image_size_w or needed[1]
    rows, columns = _crop(aipp, height, width)
    is_inside = rows.stop <= height and columns.stop <= width and min(needed) > 0
    if [len(rows), len(columns)] != needed or not is_inside or (aipp.input_format == Aipp.YUV400_U8 and channels > 1):
        sizes = "check src_image_size, and with crop both crop_size_h and crop_size_w"
        raise SpeccError(f'these settings of AIPP do not give the {list(taken)} of "{aipp.related_input_name}"', sizes)
    if aipp.input_format != Aipp.YUV420SP_U8:
        return [batch, height, width, 3 if aipp.input_format == Aipp.RGB888_U8 else 1]
    if height % 2 or width % 2:
        raise SpeccError(f"a YUV420SP image has an even height and width, not {height} and {width}")
    return [batch, height * 3 // 2, width, 1]


def preprocessing(emit: Builder, aipp: Aipp, image: onnx.ValueInfoProto, result: onnx.ValueInfoProto) -> None:
    """Crops, swaps channels, converts colours, normalises and pads, in that order."""
    _, height, width, channels = (dim.dim_value for dim in image.type.tensor_type.shape.dim)
    x = emit.op("Cast", image.name, to=_FLOAT)

    def take(tensor: str, indices: Sequence[int], axis: int) -> str:
        return emit.op("Gather", tensor, emit.sizes(map(int, indices)), axis=axis)

    def numbers(prefix: str) -> str:
        return emit.constant([getattr(aipp, f"{prefix}{channel}") for channel in range(channels)], _FLOAT)

    if aipp.input_format == Aipp.YUV420SP_U8:
        height, channels = height * 2 // 3, 3
        colours = emit.op("Reshape", take(x, [height + row // 2 for row in range(height)], 1), shape=[0, 0, -1, 2])
        x = emit.op("Concat", take(x, range(height), 1), take(colours, [n // 2 for n in range(width)], 2), axis=3)
    for axis, kept in enumerate(_crop(aipp, height, width) if aipp.crop else (), 1):
        x = take(x, kept, axis)
    if aipp.rbuv_swap_switch and channels == 3:
        x = take(x, [2, 1, 0] if aipp.input_format == Aipp.RGB888_U8 else [0, 2, 1], 3)
    if aipp.csc_switch and channels == 3:
        matrix = np.array([[getattr(aipp, f"matrix_r{row}c{column}") for row in range(3)] for column in range(3)])
        x = emit.op("MatMul", emit.op("Sub", x, numbers("input_bias_")), emit.constant(matrix / 256, _FLOAT))
        x = emit.op("Add", emit.op("Floor", x), numbers("output_bias_"))
        x = emit.op("Min", emit.op("Relu", x), emit.constant(255, _FLOAT))
    x = emit.op(
        "Mul", emit.op("Sub", emit.op("Sub", x, numbers("mean_chn_")), numbers("min_chn_")), numbers("var_reci_chn_")
    )
    x = emit.transpose(take(x, range(result.type.tensor_type.shape.dim[1].dim_value), 3), (0, 3, 1, 2))
    (top, bottom), (left, right) = _padding(aipp)
    if aipp.padding:
        value = (
            {"constant_value": np.array(aipp.padding_value, np.float32)}
            if emit.opset >= 11
            else {"value": aipp.padding_value}
        )
        x = emit.ops(1, "Pad", x, domain="", pads=[0, 0, top, left, 0, 0, bottom, right], **value)[0]
    emit.node("Cast", [x], [result.name], parameters={"to": result.type.tensor_type.elem_type})


def _crop(aipp: Aipp, height: int, width: int) -> tuple[range, range]:
    if not aipp.crop:
        return range(height), range(width)
    top, left = aipp.load_start_pos_h, aipp.load_start_pos_w
    return range(top, top + aipp.crop_size_h), range(left, left + aipp.crop_size_w)


def _padding(aipp: Aipp) -> list[tuple[int, int]]:
    sides = [(aipp.top_padding_size, aipp.bottom_padding_size), (aipp.left_padding_size, aipp.right_padding_size)]
    return sides if aipp.padding else [(0, 0)] * 2
