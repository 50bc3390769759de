"""Saving a model so that its external data does not dangle, and an earlier output survives any failure."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import xxhash
from google.protobuf import message

from specc.errors import SpeccError, UsageError
from specc.files import PathLike, real_path, whole_file
from specc.progress import progress
from specc.source.constant import Constant, to_bytes
from specc.source.model import Source

_PAGE = 4096  # ONNX asks for offsets that can be memory-mapped


def save_model(model: onnx.ModelProto, folder: Path | None, output: Path) -> None:
    """Writes `model`, whose external data lies in `folder`, and changes it to say where that data is now.

    Beside the source, the output shares the source's data files, unless those are the parts of a joined model.
    Otherwise they are streamed into one file that is named after its content, so that no earlier model's weights are
    ever overwritten with others.
    """
    constants = [Constant(tensor, folder) for tensor in _external_tensors(model)]
    is_beside = folder is not None and folder.resolve() == output.parent.resolve()
    reads_models = any(entry.value.endswith(".onnx") for it in constants for entry in it.proto.external_data)
    _save(model, [] if is_beside and not reads_models else constants, output)


def _save(model: onnx.ModelProto, constants: Sequence[Constant], output: Path) -> None:
    """`constants` are those of the model's tensors that go into a new file of data."""
    with whole_file(output) as draft:
        if not constants:
            draft.write_bytes(_serialized(model))
            return
        data = draft.with_name(f"{draft.name}.data")
        offsets, digest = _stream(constants, data)
        location = f"{output.name}.{digest}.data"
        for constant, offset in zip(constants, offsets, strict=True):
            del constant.proto.external_data[:]
            for key, value in (("location", location), ("offset", offset), ("length", constant.nbytes)):
                constant.proto.external_data.add(key=key, value=str(value))
        draft.write_bytes(_serialized(model))
        data.replace(output.with_name(location))


def refuse_own_files(source: Source, output: PathLike, *, may_replace_model: bool = False) -> None:
    """Raises if writing `output` would destroy the source or its external data."""
    own = data_files(source) | ({source.path.resolve()} if source.path and not may_replace_model else set())
    own.update(file for part in source.parts for file in (Path(part.place).resolve(), *data_files(part)))
    if real_path(output) in own:
        raise UsageError("writing here would destroy the model", "choose another file", place=str(output))


def save_with_weights(source: Source, file: Path, starts: Mapping[str, int], output: Path) -> None:
    """Writes the model with new values for the initializers that start at these places in `file`.

    It has external data only if the source has, and then holds one tensor in memory at a time.
    """
    model, constants = copy.deepcopy(source.proto), []
    untrained = [Constant(it, source.folder) for it in _external_tensors(model) if it.name not in starts]
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in starts):
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", file.name), ("offset", starts[tensor.name])):
            tensor.external_data.add(key=key, value=str(value))
        constants.append(Constant(tensor, file.parent))
    is_external = bool(data_files(source))
    for constant in constants:
        if not is_external or constant.nbytes < _PAGE:
            constant.proto.CopyFrom(constant.embedded())
    _save(model, [it for it in (*untrained, *constants) if it.proto.external_data], output)


def embed_data(model: onnx.ModelProto, folder: Path | None) -> None:
    """Reads the model's external data into it."""
    for tensor in _external_tensors(model):
        tensor.CopyFrom(Constant(tensor, folder).embedded())


def data_files(source: Source) -> set[Path]:
    """The files that hold the model's external data."""
    entries = (entry for tensor in _external_tensors(source.proto) for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location" and "\0" not in entry.value}
    return {real_path(source.folder / location) for location in locations} if source.folder else set()


def _external_tensors(proto: message.Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: initializers, attributes, sparse tensors, subgraphs, functions and training graphs."""
    if isinstance(proto, onnx.TensorProto):
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            yield proto
        return
    for field, value in proto.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if isinstance(value, message.Message) else value:
                yield from _external_tensors(inner)


def _stream(constants: Sequence[Constant], path: Path) -> tuple[list[int], str]:
    offsets, digest = [], xxhash.xxh3_64()
    with path.open("wb") as file, progress("copying weights", sum(c.nbytes for c in constants)) as advance:
        for constant in constants:
            file.write(bytes(-file.tell() % _PAGE))
            offsets.append(file.tell())
            digest.update(f"{offsets[-1]}:".encode())
            for _, block in constant.blocks():
                data = to_bytes(block)
                digest.update(data)
                advance(file.write(data))
    return offsets, digest.hexdigest()


def _serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString(deterministic=True)
    except (message.EncodeError, ValueError):
        raise SpeccError(
            "the model does not fit protobuf's limit of 2 GiB",
            "save it with onnx.save(..., save_as_external_data=True) and pass its path",
        ) from None
