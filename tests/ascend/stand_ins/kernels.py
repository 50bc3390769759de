"""The arithmetic of the stand-in libraries, which call it in the Python process that loaded them."""

import ctypes
import math
import os
from functools import cache, partial
from pathlib import Path

import numpy as np

from specc.runtime.backends.ort import OrtModel, Settings
from tests.ascend.rules_of_atc import is_before_a2
from tests.ascend.stand_ins.aipp import image_shape, preprocessed
from tests.ascend.stand_ins.huawei import OPERATORS, evaluate
from tests.ascend.stand_ins.models import dtype, model_in, shape


def view(address, dtype, count):
    return np.frombuffer((ctypes.c_char * (np.dtype(dtype).itemsize * count)).from_address(address), dtype)


@cache
def load(path, _modified):
    model = model_in(Path(path).read_bytes())
    if any(node.op_type in OPERATORS for node in model.graph.node):
        return model, partial(evaluate, model)
    return model, OrtModel(model, None, Settings(optimize=False), "the stand-in's model")


def as_the_chip_gives(result):
    """The chips before the A2 give the largest number for an infinity, and 0 for NaN. Here only outputs do."""
    saturates = result.dtype == np.float16 and is_before_a2(os.environ.get("STAND_IN_SOC", ""))
    return np.nan_to_num(result) if saturates else result


def execute(path, *addresses):
    """The addresses are those of the inputs, the outputs, and the weights that have files of their own."""
    model, run = load(path, Path(path).stat().st_mtime_ns)
    graph, count = model.graph, len(model.graph.input) - model.model_version
    tensors = {
        info.name: view(address, dtype(info), math.prod(shape(info))).reshape(shape(info))
        for info, address in zip([*graph.input[:count], *graph.output, *graph.input[count:]], addresses, strict=True)
    }
    if model.doc_string:
        first, form = graph.input[0], image_shape(model.doc_string, shape(graph.input[0]))
        image = view(addresses[0], np.uint8, math.prod(form)).reshape(form)
        tensors[first.name] = preprocessed(model.doc_string, image).astype(dtype(first))
    for info, result in zip(graph.output, run([tensors[info.name] for info in graph.input]), strict=True):
        tensors[info.name][...] = as_the_chip_gives(result)


def reduce(operation, dtype, count, total, term):
    getattr(np, operation)(view(total, dtype, count), view(term, dtype, count), out=view(total, dtype, count))
