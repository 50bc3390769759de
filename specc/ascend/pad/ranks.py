"""Padding all the ranks of a bundle for one bucket."""

from collections.abc import Iterator, Mapping, Sequence

import onnx

from specc.ascend.legalise.ranks import Ranks
from specc.ascend.pad.conditions import Conditions
from specc.ascend.pad.editor import PadEditor
from specc.ascend.pad.extent import Extent, is_opaque
from specc.ascend.pad.graph import write_padded
from specc.ascend.pad.holdings import Holdings
from specc.ascend.pad.prepare import prepare
from specc.bundle.ports import tensor_named
from specc.bundle.read import read_record
from specc.errors import SpeccError, UnsupportedError
from specc.ir.graph import Graph
from specc.ir.names import fresh
from specc.ir.write import write_model
from specc.layout.formula import parse_size
from specc.layout.size import Size
from specc.passes.fold import remove_dead_nodes
from specc.passes.inline import inline_functions
from specc.passes.load import load_graph
from specc.passes.pipeline import dump_scope, run_passes
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Bundle, Tensor
from specc.schemas.package_pb2 import Bucket
from specc.source.model import Source


class PaddedRanks(Ranks):
    """The graphs of `ranks` for the inputs' dimensions in `sizes`, some of which have bounds and so are padded.

    Its manifest has one more input for each true length that a rank reads.
    """

    def __init__(self, bundle: Program, ranks: Ranks, sizes: Mapping[str, Size], scrubs: bool) -> None:
        super().__init__(bundle.folder, Bundle())
        self.manifest.CopyFrom(bundle.manifest)
        self.conditions, self.length_inputs = Conditions(), dict[str, str]()
        self.ports: dict[str, tuple[Extent, ...]] = {}  # of the inputs and outputs
        self._paddings: list[list[Bucket.Padding]] = []
        self._ranks, self._sizes, self._scrubs = ranks, sizes, scrubs
        self._holdings = Holdings(read_record(bundle.folder, bundle.manifest), sizes)
        for each in bundle.manifest.reshaped:
            if (length := parse_size(each.length, sizes)) is not None and parse_size(each.copied, sizes) != length:
                self.conditions.need_at_least('a Reshape, which reads 0 as "keep this dimension",', length, 1)
        self._models = [self._padded(rank) for rank in range(len(self.manifest.ranks))]

    def model(self, bound: Bundle, rank: int) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self._models[rank])

    def paddings(self, rank: int) -> Sequence[Bucket.Padding]:
        return self._paddings[rank]

    def _padded(self, rank: int) -> bytes:
        with dump_scope(f"rank{rank}_padded"):
            symbolic = self._symbolic(rank)
            names = {name: fresh(dict(symbolic.taken), f"specc.length.{name}") for name in self._sizes}
            moving = self._holdings.moving_nodes(symbolic)
            ties = prepare(symbolic, rank, self._holdings, moving, self.conditions)
            run_passes(symbolic, [remove_dead_nodes])
            pad = PadEditor(symbolic, rank, self._holdings, self.conditions, names, self._scrubs)
            write_padded(pad, symbolic, moving, ties)
            for value in symbolic.outputs if self._ranks.clears_padding else ():
                if (tensor := pad.tensors[value]).padded_axes:
                    cleared = pad.op("Identity", pad.select(tensor, tensor.padded_axes, 0).name)
                    pad.graph.replace_output(pad.value(value.name), pad.value(cleared))
            run_passes(pad.graph, [remove_dead_nodes])
        self._declare_lengths(rank, {name: it for name, it in names.items() if it in pad.graph.values})
        self.ports |= {it.name: pad.tensors[it].extents for it in symbolic.outputs if not is_opaque(it)}
        held = ((value, tensor) for value, tensor in pad.tensors.items() if value in self._holdings)
        self._paddings.append(
            [padding(it.name, tensor.extents, is_local=True) for it, tensor in held if tensor.padded_axes]
        )
        return write_model(pad.graph).SerializeToString()

    def _symbolic(self, rank: int) -> Graph:
        """Reads a rank's graph, and gives its inputs their shapes in the bucket's symbols."""
        source = Source(self._ranks.model(self.manifest, rank), self.folder / self.manifest.ranks[rank].model)
        graph = load_graph(source, passes=[inline_functions])
        for value in (value for value in graph.inputs if value.sizes is not None):
            shape = tensor_named(self.manifest.inputs, value.name).shape
            value.sizes = tuple(self._sizes[length.symbol] if length.symbol else length.size for length in shape)
            self.ports[value.name] = tuple(map(Extent.of, value.sizes))
            try:
                self._holdings.settle_shape(value, rank)
            except UnsupportedError as error:
                raise SpeccError(f'the input "{value.name}" {error.reason}', *error.args[1:]) from None
        return graph

    def _declare_lengths(self, rank: int, names: Mapping[str, str]) -> None:
        for dim, name in names.items():
            if dim not in self.length_inputs:
                self.manifest.inputs.add(name=name, dtype="int64", shape=[Tensor.Length(size=1)])
            self.length_inputs[dim] = name
            self.manifest.ranks[rank].inputs.add(name=name)


def padding(name: str, extents: Sequence[Extent], is_local: bool = False) -> Bucket.Padding:
    """Describes a tensor's padded axes. For a rank's own tensor, an axis that the ranks split gets no factors."""

    def axes() -> Iterator[Bucket.Axis]:
        for axis, extent in enumerate(extents):
            if extent.cuts and is_local:
                yield Bucket.Axis(axis=axis)
            elif extent.is_padded:
                yield Bucket.Axis(axis=axis, factors=map(str, extent.factors), rooms=extent.rooms)

    return Bucket.Padding(tensor=name, axes=axes())
