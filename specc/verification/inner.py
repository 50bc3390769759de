"""Comparing a bundle's or a package's inner tensors with the source model's, by the record of the plan.

Rounding grows from node to node. So where a tensor differs, the source's node is run again on the operands that the
ranks had, and only a difference that remains is that node's own.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from specc.bundle.layouts import restore_layout
from specc.bundle.read import read_graph, read_record
from specc.bundle.record.tables import TableReader
from specc.errors import SpeccError
from specc.layout.cut import fit, held_indices
from specc.layout.layout import Layout, slice_of
from specc.layout.mesh import Mesh, group
from specc.layout.size import evaluate, product
from specc.runtime.backend import Backend, HostValue
from specc.runtime.backends.arithmetic import reduced
from specc.runtime.backends.local import LocalCommunicator, LocalJob
from specc.runtime.backends.ort import OrtModel, OrtRunner, Settings, to_host
from specc.runtime.buckets import cropped, rows_for, true_places
from specc.runtime.feeds import lengths_of, type_of
from specc.runtime.loaded import LoadedProgram
from specc.runtime.schedule import Exposed, Program
from specc.runtime.segments import open_bundle
from specc.schemas.plan_pb2 import Holding
from specc.source.constant import Constant, numpy_type, onnx_type, stored_bytes
from specc.source.model import Source
from specc.source.walk import read_names
from specc.verification.caches import blanked
from specc.verification.edits import Edit
from specc.verification.equal import (
    distance,
    epsilon_of,
    gap,
    is_float,
    nudged,
    scale_of,
    tiniest_of,
)
from specc.verification.reference import Reference

_INNER_ROUNDINGS = 16  # how many times the effect of one rounding an inner tensor may be off by
_MOST_KEPT_BYTES = 1 << 30  # of both sides together

# Weights stay `Constant`s until they are compared, so that only one is in memory.
_Values = Mapping[str, HostValue | Constant]
_Reader = Callable[[HostValue], HostValue]


@dataclass(frozen=True)
class Divergence:
    """The first inner tensor that differs. `node` and `op` are empty for an input or a weight."""

    tensor: str
    node: str
    op: str
    rank: int
    layout: str
    cause: str

    def lines(self) -> list[str]:
        origin = f'from node "{self.node}" ({self.op})' if self.op else "an input or a weight"
        return [
            f'the first tensor to diverge is "{self.tensor}", {origin}, on rank {self.rank}',
            f"it is held as {self.layout}, and {self.cause}",
        ]


class InnerTensors:
    """Runs both sides again, keeping the intermediate tensors. Raises `SpeccError` where that cannot be done.

    If they would take too much memory, the largest are left out, and are judged by the tensors that follow from them.
    """

    def __init__(
        self, program: Program, source: Source, feeds: Mapping[str, HostValue], settings: Settings, edit: Edit
    ) -> None:
        self._manifest, self._source, self._settings = program.signature, source, settings
        self._exposed = program.exposed()
        self._record, self._lengths = read_record(program.folder, self._manifest), lengths_of(self._manifest, feeds)
        self._folder, self._feeds, self._edit = program.folder, feeds, edit
        self._model = source.seeded
        self._producers = {name: node for node in self._model.graph.node for name in node.output if name}
        self._dropped = self._too_large()
        reference = Reference(
            source, self._manifest, settings, (it for it in self._producers if it not in self._dropped)
        )
        run = reference.run(feeds)
        self._is_widened = run.is_widened
        self._held = self._run_package(self._exposed) if self._exposed else self._run_ranks({})
        stored = {tensor.name: Constant(tensor, source.folder) for tensor in source.proto.graph.initializer}
        self._wanted: dict[str, HostValue] = stored | {**feeds, **reference.fixed, **run.values}
        # A bfloat16 model is computed in float32, and only some of its tensors are rounded back.
        self._narrow = {value.name for value in self._record.values if value.dtype == onnx.TensorProto.BFLOAT16}
        self._wanted |= {name: self._as_declared(name, it) for name, it in run.values.items()}
        self._specified = run.specified
        self._holdings: dict[str, list[Holding]] = {}
        for holding in (holding for holding in self._record.holdings if holding.value in self._wanted):
            layout = self._layout(holding, self._wanted[holding.value])  # none if the ranks hold it with spare rows
            if layout and not (layout.overlaps and holding.op):  # which may hold padding for another rank's heads
                self._holdings.setdefault(holding.value, []).append(holding)

    def __len__(self) -> int:
        return len(self._holdings)

    def _too_large(self) -> set[str]:
        shapes, copies = TableReader(self._record).shapes, 1 + len(self._manifest.ranks)
        made = (it for it in self._record.values if it.name in self._producers and it.HasField("shape") and it.dtype)
        sizes = sorted(
            (stored_bytes(it.dtype, evaluate(product(shapes[it.shape]), self._lengths)), it.name) for it in made
        )
        totals = itertools.accumulate(size * copies for size, _ in sizes)
        outputs = {tensor.name for tensor in self._manifest.outputs}
        return {name for (_, name), total in zip(sizes, totals, strict=True) if total > _MOST_KEPT_BYTES} - outputs

    def _as_declared(self, name: str, value: HostValue) -> HostValue:
        return value.astype(numpy_type(onnx.TensorProto.BFLOAT16)) if name in self._narrow else value

    def first_divergence(self, tolerance: float) -> Divergence | None:
        for name in self._holdings:
            found = self._divergence(name, _read(self._wanted[name]), tolerance)
            if found and (name not in self._producers or (found := self._own_divergence(name, tolerance, found))):
                return found
            if found := self._lost_term(name):
                return found
        return None if self._exposed else self._reversed_divergence(tolerance)

    def _reversed_divergence(self, tolerance: float) -> Divergence | None:
        """Runs the nodes that exchange statistics on reversed operands: one rank may hold every maximum otherwise."""
        record = self._record
        nodes = [node for node in record.nodes if record.rules[record.forms[node.form].rule].exchanges]
        results = dict.fromkeys(record.values[result].name for node in nodes for result in node.results if result >= 0)
        operands = ({record.values[node.operands[0]].name for node in nodes} - results.keys()) & self._holdings.keys()
        pieces: dict[int, dict[str, HostValue]] = {}
        for holding in (holding for name in operands for holding in self._holdings[name]):
            whole = np.flip(_read(self._wanted[holding.value]))
            if (layout := self._layout(holding, whole)) and not layout.partial:
                for rank, _, _ in self._pieces(holding, layout, whole):
                    pieces.setdefault(rank, {})[holding.local_name] = np.array(_piece(whole, layout, rank))
        if not pieces:
            return None
        self._held = self._run_ranks(pieces)
        names = (name for name in results if name in self._holdings and name in self._producers)
        return next(filter(None, (self._own_divergence(name, tolerance) for name in names)), None)

    def _run_ranks(self, replaced: Mapping[int, dict[str, HostValue]]) -> dict[int, _Values]:
        """Every rank's tensors, with some of them `replaced` as soon as they are made."""
        kept = {holding.local_name for holding in self._record.holdings if holding.value not in self._dropped}
        program = open_bundle(
            self._folder, kept, fed=self._feeds.keys(), replaced=replaced, in_float32=self._is_widened
        )
        values = self._run(program, self._feeds, replaced)
        return {rank: _weights(program.folder, it.model) | values[rank] for rank, it in enumerate(self._manifest.ranks)}

    def _run_package(self, exposed: Exposed) -> dict[int, _Values]:
        """Returns every rank's tensors without their padding, but for those whose padding the ranks split."""
        feeds = rows_for(exposed.program, self._lengths).pad(self._feeds)
        values, self._lengths = self._run(exposed.program, feeds, {}), {**exposed.dims, **self._lengths}
        for own, paddings in zip(values.values(), exposed.paddings, strict=False):
            for padding in (padding for padding in paddings if padding.tensor in own):
                tensor = own.pop(padding.tensor)
                if all(axis.factors for axis in padding.axes):
                    own[padding.tensor] = cropped(tensor, true_places(padding, self._lengths))
        return dict(values)

    def _run(
        self, program: Program, feeds: Mapping[str, HostValue], replaced: Mapping[int, dict[str, HostValue]]
    ) -> dict[int, dict[str, HostValue]]:
        backend = Backend(LocalJob(), OrtRunner(self._settings), LocalCommunicator())
        loaded = LoadedProgram(self._edit.program(program), backend).load()
        inputs = {rank: own | replaced.get(rank, {}) for rank, own in loaded.scatter(feeds).items()}
        values = {rank: dict(own) for rank, own in inputs.items()}
        with contextlib.suppress(SpeccError):  # what was computed before a failure may show its cause
            loaded.executor.run(values)
        return {rank: inputs[rank] | own for rank, own in values.items()}

    def _layout(self, holding: Holding, whole: HostValue) -> Layout | None:
        layout, shape = (
            restore_layout(self._record.layouts[holding.layout]).bound(self._lengths),
            getattr(whole, "shape", ()),
        )
        layout = layout if any(layout.dims) else layout._replace(dims=((),) * len(shape))
        return layout if len(layout.dims) == len(shape) and all(map(fit, layout.dims, shape)) else None

    def _pieces(
        self, holding: Holding, layout: Layout, whole: HostValue, read: _Reader = lambda it: it
    ) -> Iterator[tuple[int, HostValue, str]]:
        """What each rank holds, reduced over its group if it is partial, and how to say so."""
        ranks = {r: self._held[r] for r, listed in enumerate(self._manifest.ranks) if listed.stage == holding.stage}
        for rank in ranks:
            members = group(layout.partial, rank)
            if rank != members[0] or not all(holding.local_name in ranks.get(member, {}) for member in members):
                continue
            pieces = [read(_read(ranks[member][holding.local_name])) for member in members]
            if not layout.partial or len(set(map(type_of, pieces))) > 1:
                yield rank, pieces if layout.partial else self._as_declared(holding.value, pieces[0]), ""
            else:
                total = reduced(layout.reduction, pieces).astype(whole.dtype)
                yield rank, total, f"as the {layout.reduction} of the ranks {list(members)} "

    def _divergence(self, name: str, whole: HostValue, tolerance: float, noise: float = 0) -> Divergence | None:
        scale, specified = scale_of(whole), self._specified.get(name)
        for holding in self._holdings[name]:
            layout = self._layout(holding, whole)
            for rank, got, how in self._pieces(holding, layout, whole) if layout else ():
                assert layout is not None
                got = blanked(got, None if specified is None else _piece(specified, layout, rank))
                if cause := gap(got, _piece(whole, layout, rank), tolerance + noise / scale, scale).cause:
                    return self._found(holding, layout, whole, rank, how + cause)
        return None

    def _lost_term(self, name: str) -> Divergence | None:
        """Holds a resolved sum to its own terms, element by element: one rank's may be tiny on these inputs alone."""
        first, *later = self._holdings[name]
        if not later or not isinstance(whole := self._wanted[name], np.ndarray) or not is_float(whole):
            return None
        if not (partial := self._layout(first, whole)) or not partial.partial or partial.reduction != "sum":
            return None
        total, bound = self._assembled(first, whole), self._assembled(first, np.abs(whole), np.abs)
        bound = bound.astype(np.float64) * _INNER_ROUNDINGS * epsilon_of(whole) + tiniest_of(whole)
        for holding, layout in ((it, found) for it in later if (found := self._layout(it, whole))):
            for rank, got, how in self._pieces(holding, layout, whole) if not layout.partial else ():
                with np.errstate(invalid="ignore"):
                    apart = np.abs(got.astype(np.float64) - _piece(total, layout, rank))
                if (apart > _piece(bound, layout, rank)).any():
                    return self._found(holding, layout, whole, rank, f"{how}it is not the sum of the ranks' terms")
        return None

    def _found(self, holding: Holding, layout: Layout, whole: HostValue, rank: int, cause: str) -> Divergence:
        mesh = Mesh(len(self._manifest.ranks), tuple((axis.name, axis.size) for axis in self._manifest.mesh))
        text = layout.text(getattr(whole, "shape", ()), mesh)
        return Divergence(holding.value, holding.node, holding.op, rank, text, cause)

    def _own_divergence(self, name: str, tolerance: float, found: Divergence | None = None) -> Divergence | None:
        """What differs with the ranks' own operands, beyond what changing those in their last bit does."""
        try:
            run = self._alone(name)
            operands = [self._as_held(read) for read in run.inputs]
            whole = blanked(self._as_declared(name, run(operands)[0]), self._specified.get(name))
            if (own := self._divergence(name, whole, tolerance)) is None:
                return None
            random = np.random.default_rng(0)
            moved = (
                [nudged(it, step or random.choice([-1, 1], np.shape(it))) for it in operands] for step in (1, -1, 0)
            )
            others = [self._as_declared(name, run(own)[0]) for own in moved]
        except (SpeccError, KeyError, ValueError):  # the node cannot be run alone
            return found
        if not isinstance(whole, np.ndarray) or any(type_of(other) != type_of(whole) for other in others):
            return own
        if not is_float(whole):  # a comparison or a rounding that the last bit decides may fall either way
            return own if all(np.array_equal(other, whole) for other in others) else None
        noise = max(distance(blanked(other, self._specified.get(name)), whole) for other in others)
        return self._divergence(name, whole, tolerance, _INNER_ROUNDINGS * noise)

    def _alone(self, result: str) -> OrtModel:
        """The result's node, and those before it whose results the ranks never had, since a pass replaced them."""
        made, reads = [result], list[str]()
        for node in (self._producers[name] for name in made):
            for read in read_names(node):
                found = made if read in self._producers and read not in self._holdings else reads
                found += [read] * (read not in found)
        nodes = [node for node in self._model.graph.node if not set(made).isdisjoint(node.output)]
        graph = onnx.GraphProto(name="node", node=nodes, output=[{"name": result}])
        for name in (name for name in reads if not any(name in node.output for node in nodes)):
            if isinstance(value := self._wanted[name], Constant):  # a kernel may compute otherwise with a stored weight
                graph.initializer.append(value.embedded())
                graph.initializer[-1].name = name
            elif isinstance(value, np.ndarray):
                graph.input.append(helper.make_tensor_value_info(name, onnx_type(value.dtype), value.shape))
            else:
                raise SpeccError("only tensors can be fed")
        model = onnx.ModelProto(ir_version=max(self._model.ir_version, 8), graph=graph)
        model.opset_import.extend(self._model.opset_import)
        model.functions.extend(self._model.functions)
        return OrtModel(model, self._source.folder, self._settings, "the node")

    def _as_held(self, name: str) -> HostValue:
        """The whole tensor that the ranks had. It is the source's where they had none, as for a folded shape."""
        whole, holdings = _read(self._wanted[name]), self._holdings.get(name)
        return self._assembled(holdings[-1], whole) if holdings else np.array(whole)

    def _assembled(self, holding: Holding, whole: HostValue, read: _Reader = np.asarray) -> HostValue:
        """A copy of `whole` with the ranks' pieces in their places."""
        whole, layout = np.array(whole), self._layout(holding, whole)
        for rank, piece, _ in self._pieces(holding, layout, whole, read) if layout else ():
            assert layout is not None
            indices = (held_indices(cuts, n, rank) for cuts, n in zip(layout.dims, whole.shape, strict=True))
            whole[np.ix_(*indices) or ...] = piece
        return whole


def _weights(folder: Path, model: str) -> dict[str, HostValue]:
    return {it.name: Constant(it, (folder / model).parent) for it in read_graph(folder, model).graph.initializer}


def _piece(whole: HostValue, layout: Layout, rank: int) -> HostValue:
    return slice_of(whole, layout, getattr(whole, "shape", ()), rank)


def _read(value: HostValue | Constant) -> HostValue:
    return value.array() if isinstance(value, Constant) else to_host(value)
