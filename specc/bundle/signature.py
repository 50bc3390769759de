"""The whole inputs and outputs of a bundle whose manifest lists only the ranks' pieces."""

import math
from collections.abc import Iterable, Sequence

import onnx

from specc.bundle.ports import Part, part_of, whole_length
from specc.errors import SpeccError
from specc.schemas.bundle_pb2 import Bundle, Port, Tensor
from specc.source.constant import numpy_type

_Pieces = list[tuple[Part, onnx.TypeProto]]


def add_signature(manifest: Bundle, graphs: Sequence[onnx.GraphProto]) -> None:
    """Fills in `inputs` and `outputs` from what the rank graphs declare."""
    ranks = list(zip(manifest.ranks, graphs, strict=True))
    del manifest.inputs[:]
    for name, pieces in _pieces((rank.inputs, graph.input) for rank, graph in ranks).items():
        manifest.inputs.append(_whole(name, pieces))
        for length, shares in zip(manifest.inputs[-1].shape, pieces[0][0], strict=False):
            if shares and length.symbol:
                manifest.requires.add(dim=length.symbol, multiple_of=math.prod(s.size or s.pieces for s in shares))
    for name, pieces in _pieces((rank.outputs, graph.output) for rank, graph in ranks).items():
        manifest.outputs.append(_whole(name, pieces))


def _pieces(ranks: Iterable[tuple[Iterable[Port], Iterable[onnx.ValueInfoProto]]]) -> dict[str, _Pieces]:
    pieces: dict[str, _Pieces] = {}
    for index, (ports, infos) in enumerate(ranks):
        types = {info.name: info.type for info in infos}
        for port in ports:
            if port.name not in types:
                raise SpeccError(f'the manifest lists "{port.name}" for rank {index}, whose graph lacks it')
            pieces.setdefault(port.name, []).append((part_of(port), types[port.name]))
    return pieces


def _whole(name: str, pieces: _Pieces) -> Tensor:
    first = pieces[0][1].tensor_type
    if first.elem_type not in onnx.helper.get_all_tensor_dtypes():
        return Tensor(name=name, unknown_rank=True)
    rank = len(first.shape.dim)
    is_ranked = all(
        kind.tensor_type.HasField("shape") and len(kind.tensor_type.shape.dim) == rank and len(part) in (0, rank)
        for part, kind in pieces
    )
    tensor = Tensor(name=name, dtype=numpy_type(first.elem_type).name, unknown_rank=not is_ranked)
    for dim in range(rank if is_ranked else 0):
        column = [(part[dim] if part else (), kind.tensor_type.shape.dim[dim]) for part, kind in pieces]
        shares, local = column[0]
        if all(length.HasField("dim_value") and length.dim_value >= 0 for _, length in column):
            tensor.shape.add(size=whole_length((shares, length.dim_value) for shares, length in column))
        else:  # a rank's name for a dimension that is cut stands for its piece alone
            tensor.shape.add(symbol=local.dim_param if local.dim_param and not shares else f"{name}.{dim}")
    return tensor
