"""Checking what a text has beside its tokens: the inputs of an encoder, or a prompt's embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specc.bundle.arrays import read_arrays
from specc.bundle.ports import tensor_named
from specc.bundle.read import DTYPES
from specc.errors import SpeccError, UsageError, nearest
from specc.generate.interface import Interface
from specc.generate.slots import TextInputs
from specc.generate.text import Text
from specc.layout.size import shape_text
from specc.runtime.buckets import choose
from specc.runtime.feeds import TensorType, declared_text
from specc.runtime.inputs import Inputs
from specc.schemas.bundle_pb2 import Tensor
from specc.source.constant import Array
from specc.source.limits import LONGEST_ENCODED_TEXT


def taken_inputs(interface: Interface) -> list[Tensor]:
    """Returns the inputs of which a caller may give a row for each text."""
    if interface.encoder:
        return list(interface.encoder.signature.inputs)
    if not interface.decoder.embeddings:
        raise UsageError("this decoder has no encoder and takes no embeddings, so it needs a prompt")
    return [tensor_named(interface.manifest.inputs, interface.decoder.embeddings)]


def read_rows(interface: Interface, inputs: Inputs) -> list[dict[str, Array]]:
    """Returns each text's inputs in the model's types. An input is an array, or a list of rows of any lengths."""
    tensors = {tensor.name: tensor for tensor in taken_inputs(interface)}
    given: Mapping[str, Any] = inputs if isinstance(inputs, Mapping) else read_arrays(inputs, tensors.values())
    if unknown := given.keys() - tensors.keys():
        raise SpeccError(f'there is no input "{min(unknown)}" to generate from', nearest(min(unknown), tensors))
    if missing := tensors.keys() - given.keys() - {interface.decoder.encoder.mask}:
        raise SpeccError(f'input "{min(missing)}" is missing', f"it is {declared_text(tensors[min(missing)])}")
    columns = {name: [_row(tensors[name], it) for it in _listed(rows)] for name, rows in given.items()}
    if len(counts := set(map(len, columns.values()))) != 1 or 0 in counts:
        raise SpeccError(f"the inputs must have one row or more, and each as many, not {sorted(counts)}")
    return [dict(zip(columns, rows, strict=True)) for rows in zip(*columns.values(), strict=True)]


def given_rows(interface: Interface, text: Text, inputs: Inputs) -> Sequence[TextInputs]:
    rows = read_rows(interface, inputs)
    if interface.encoder:
        return [encoder_inputs(interface, text, row) for row in rows]
    (tensor,) = taken_inputs(interface)
    if widths := {row[tensor.name].shape[1] for row in rows} - {tensor.shape[2].size}:
        raise SpeccError(f'input "{tensor.name}" has {min(widths)} features, but must be {declared_text(tensor)}')
    return rows


def text_inputs(interface: Interface, text: Text, tokens: Sequence[int]) -> TextInputs:
    name = interface.decoder.encoder.tokens
    return encoder_inputs(interface, text, read_rows(interface, {name: [tokens]})[0])


def encoder_inputs(interface: Interface, text: Text, row: Mapping[str, Array]) -> TextInputs:
    """Raises unless the encoder takes this text's inputs. Returns them with a mask of ones if they have none."""
    assert interface.encoder is not None
    encoder, tensors = interface.decoder.encoder, taken_inputs(interface)
    if encoder.tokens:
        _check_tokens(interface, text, row[encoder.tokens])
    shape = row[encoder.tokens or next(iter(row))].shape[:1]
    inputs = {it.name: row[it.name] if it.name in row else np.ones(shape, DTYPES[it.dtype]) for it in tensors}
    rows = tensors[0].shape[0].size or interface.row_unit
    choose([interface.encoder], {name: TensorType(it.dtype.name, (rows, *it.shape)) for name, it in inputs.items()})
    return inputs


def longest_encoded(interface: Interface, text: Text) -> int:
    """Returns the most tokens that the model's encoder takes."""
    return interface.decoder.encoder.longest or text.positions or LONGEST_ENCODED_TEXT


def _check_tokens(interface: Interface, text: Text, tokens: Array) -> None:
    encoder = interface.decoder.encoder
    if outside := [token for token in tokens.tolist() if not 0 <= token < encoder.vocabulary]:
        raise SpeccError(f"a prompt has the id {outside[0]}, outside the vocabulary of 0 to {encoder.vocabulary - 1}")
    limits = {
        "model takes": longest_encoded(interface, text),
        "package was exported for": interface.decoder.longest if interface.is_package else 0,
    }
    for subject, longest in limits.items():
        if 0 < longest < len(tokens):
            message = f"a prompt of {len(tokens)} tokens is longer than the {longest} that the {subject}"
            raise SpeccError(message, "shorten the prompt")


def _listed(rows: Any) -> Sequence[Any]:
    return rows if isinstance(rows, list | tuple) else np.atleast_1d(rows)  # type: ignore[return-value]


def _row(tensor: Tensor, given: Any) -> Array:
    try:
        row = np.asarray(given)
    except ValueError:
        raise SpeccError(f'a row of input "{tensor.name}" is no array: its parts differ in length') from None
    dtype = DTYPES[tensor.dtype]
    is_numeric = row.dtype.kind in "biu" or (row.dtype.kind in "fV" and dtype.kind not in "biu")
    if not is_numeric or row.ndim != len(tensor.shape) - 1 or not row.size:
        found = f"{row.dtype.name} {shape_text(row.shape)}"
        raise SpeccError(f'a row of input "{tensor.name}" is {found}, but the input is {declared_text(tensor)}')
    with np.errstate(over="ignore"):
        converted = row.astype(dtype)
    if not (np.array_equal(converted, row) if dtype.kind in "biu" else np.isfinite(converted).all()):
        raise SpeccError(f'input "{tensor.name}" has a number that is not finite, or too large for {tensor.dtype}')
    return converted
