"""The arithmetic of the stand-in libraries, which call it in the Python process that loaded them."""

import ctypes
import math
from functools import cache
from pathlib import Path

import numpy as np

from specc.runtime.backends.ort import OrtModel, Settings
from tests.ascend.stand_ins.aipp import image_shape, preprocessed
from tests.ascend.stand_ins.models import dtype, model_in, shape


def view(address, dtype, count):
    return np.frombuffer((ctypes.c_char * (np.dtype(dtype).itemsize * count)).from_address(address), dtype)


@cache
def load(path, _modified):
    model = model_in(Path(path).read_bytes())
    return model, OrtModel(model, None, Settings(optimize=False), "the stand-in's model")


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
        tensors[info.name][...] = result


def reduce(operation, dtype, count, total, term):
    getattr(np, operation)(view(total, dtype, count), view(term, dtype, count), out=view(total, dtype, count))
