"""Inputs and outputs as `.npz` files.

A sequence is stored as `name[0]`, `name[1]` and so on; an empty one as `name[]`, and an empty optional as `name[none]`.
"""

import itertools
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib.format import read_array, write_array

from specc.bundle.read import DTYPES
from specc.errors import SpeccError
from specc.files import PathLike, whole_file
from specc.schemas.bundle_pb2 import Tensor
from specc.source.constant import Array

_USER_DEFINED = 2
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_BAD_HEADER = (ValueError, IndexError, TypeError, MemoryError, TokenError, OverflowError)


def is_custom(dtype: np.dtype[Any]) -> bool:
    """Whether it is bfloat16 or another type that NumPy itself lacks."""
    return dtype.isbuiltin == _USER_DEFINED


def read_arrays(path: PathLike, tensors: Iterable[Tensor]) -> dict[str, Any]:
    """`tensors` tells which entries are sequences, and which hold a type that NumPy stores as plain bytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            values: dict[str, Any] = {
                name.removesuffix(".npy"): read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise SpeccError(f"cannot read the inputs: {error.strerror or error}", place=str(path)) from None
    except (*_BAD_ARCHIVE, *_BAD_HEADER) as error:
        fix = "write it with numpy.savez(path, name=array, ...)"
        raise SpeccError("this is not an .npz file of plain arrays", str(error)[:200], fix, place=str(path)) from None
    for tensor in tensors:
        if not tensor.dtype:
            _assemble(tensor.name, values)
        elif (array := values.get(tensor.name)) is not None and array.dtype == f"V{DTYPES[tensor.dtype].itemsize}":
            values[tensor.name] = array.view(DTYPES[tensor.dtype]) if is_custom(DTYPES[tensor.dtype]) else array
    return values


def write_arrays(path: PathLike, values: Mapping[str, Any]) -> None:
    with whole_file(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in (entry for item in values.items() for entry in _entries(*item)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                write_array(file, array, allow_pickle=False)


def _assemble(name: str, values: dict[str, Any]) -> None:
    keys = list(itertools.takewhile(values.__contains__, (f"{name}[{index}]" for index in itertools.count())))
    if keys or values.pop(f"{name}[]", None) is not None:
        values[name] = [values.pop(key) for key in keys]
    elif values.pop(f"{name}[none]", None) is not None:
        values[name] = None


def _entries(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if value is None or (isinstance(value, list) and not value):
        yield f"{name}[{'none' if value is None else ''}]", np.zeros(0)
    elif isinstance(value, list | dict):
        for key, element in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _entries(f"{name}[{key}]", element)
    elif (array := np.asarray(value)).dtype == object:
        yield name, array.astype(str)
    else:
        yield name, array.view(f"V{array.itemsize}") if is_custom(array.dtype) else array
