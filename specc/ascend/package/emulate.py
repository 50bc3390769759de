"""Running a package on onnxruntime as a chip would that computes in float16."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from specc.ascend.legalise.precision import FLOAT16_MAX, in_float32, widened
from specc.ascend.package.read import PackagedSegment, atc_segments, segment_file
from specc.bundle.read import read_graph
from specc.errors import UsageError, warn
from specc.files import inside
from specc.ir.constant import Array
from specc.ir.graph import Graph, Node, Value
from specc.ir.source.model import Source
from specc.ir.write import write_model
from specc.passes.fold import infer_shapes
from specc.passes.load import load_graph
from specc.passes.rewrite import Editor, is_empty, rewrite
from specc.runtime.backend import Call
from specc.runtime.backends.ort import OrtModel, OrtRunner, Settings
from specc.runtime.schedule import Segment

FLOAT16_TOLERANCE = 1e-2

_ROUNDS_TO_INFINITY = 65520.0
_MASKED = -0.9 * FLOAT16_MAX  # a score this low is meant to vanish, and may as well be -inf
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


class Float16Runner(OrtRunner):
    """Every tensor that the chip would hold in float16 is rounded to it, and overflows. Sums inside a kernel do not.

    The first that does is a warning, and `overflow` has that with its details.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(replace(settings, optimize=False))
        self.bind = None
        self.overflow: list[str] = []
        self._emulated: dict[str, tuple[OrtModel, _Rounding]] = {}

    def load(self, segment: Segment) -> Call:
        if not isinstance(segment, PackagedSegment):
            raise UsageError("float16 is emulated for an Ascend package that runs on onnxruntime")
        if segment.entry.is_on_host or not segment.entry.inputs:
            return super().load(segment)
        if segment.name not in self._emulated:
            rounding = _Rounding(segment)
            model = OrtModel(write_model(rounding.graph), segment.folder, self._next_settings(), segment.name)
            self._emulated[segment.name] = model, rounding
        model, rounding = self._emulated[segment.name]
        run = model.given(list(map(self._weight, segment.weights)))

        def call(operands: Any) -> list[Any]:
            *results, ranges = run(operands)
            if not self.overflow and (fault := rounding.first_fault(ranges)):
                place = f'that is on the way to "{segment.outputs[0]}"; a shared segment has one layer\'s names'
                advice = "export with --keep-dtype for that node, or with --keep-dtype-from and these inputs"
                self.overflow = [f"float16 first goes wrong {fault}", place, advice]
                warn(self.overflow[0])
            return results

        return call


class _Rounding:
    """A segment's graph that computes in float32 and rounds, and gives the range of each rounded tensor too."""

    def __init__(self, segment: PackagedSegment) -> None:
        folder, package, entry = segment.home.folder, segment.home.package, segment.entry
        model = read_graph(folder, file := Path(segment.model).relative_to(folder).as_posix())  # type: ignore[arg-type]
        self._sources = {node.name: node.doc_string or f'node "{node.name}"' for node in model.graph.node}
        kept = inside(folder, segment_file(entry, "keep")).read_text().split() if entry.keeps_types else []
        # A model that has float16 of its own stays as it is under the precision `origin`.
        has_halves = any(
            it.dtype == "float16" for each in atc_segments(package) for it in (*each.inputs, *each.outputs)
        )
        self._kept, self._narrows = set(kept), package.precision != "origin" or not has_halves
        self._exact: dict[Value, str] = {}
        self._rounded: dict[Value, str] = {}
        self._watched: list[tuple[Value, Node, list[str]]] = []
        self.graph: Graph = load_graph(Source(model, folder / file), passes=[infer_shapes])
        rewrite(self.graph, self._rule)
        emit = Editor(self.graph)
        scalars = [emit.reshape(it, [1]) for *_, measures in self._watched for it in measures]
        ranges = emit.op("Concat", emit.constant([0], TensorProto.FLOAT), *scalars, axis=0)
        self.graph.outputs.append(emit.value(ranges))
        self.graph.refresh()
        infer_shapes(self.graph)

    def first_fault(self, ranges: Array) -> str:
        lows: dict[Value, float] = {}
        for (value, node, _), (low, high, nans) in zip(self._watched, ranges[1:].reshape(-1, 3).tolist(), strict=True):
            lows[value], is_given = low, value in node.operands
            is_mask = is_given or any(lows.get(operand, 0) <= _MASKED for operand in node.operands)
            is_too_high = high >= _ROUNDS_TO_INFINITY and not (value.constant and high == np.inf)
            if nans or is_too_high or (low <= -_ROUNDS_TO_INFINITY and not is_mask):
                found = "NaN" if nans else f"{high if is_too_high else low:.3g}"
                return (
                    f"at {self._sources.get(node.origin.name, node)}, which {'reads' if is_given else 'gives'} {found}"
                )
        return ""

    def _rule(self, emit: Editor, node: Node) -> list[str] | None:
        if node.subgraphs:
            return None
        is_kept = node.name in self._kept
        data = node.inputs[:1] if node.op == "Resize" else node.inputs  # its scales decide a shape
        operands = [self._operand(emit, node, value, is_kept) if value else "" for value in data]
        results = in_float32(emit, node, operands)
        for index, value in enumerate(node.writes):
            if value and value.dtype in _FLOATS:
                self._exact[value] = results[index]
                if self._is_half(value, is_kept):
                    self._exact[value] = self._round(emit, node, value)
                if value.dtype == TensorProto.FLOAT16 or value.is_read:
                    results[index] = emit.op("Cast", self._exact[value], to=value.dtype)
        return results

    def _is_half(self, value: Value, is_kept: bool) -> bool:
        return value.dtype == TensorProto.FLOAT16 or (self._narrows and not is_kept)

    def _operand(self, emit: Editor, node: Node, value: Value, is_kept: bool) -> str:
        if value.dtype not in _FLOATS or is_empty(value):
            return value.name
        if value not in self._exact:
            self._exact[value] = widened(emit, value)
        return self._round(emit, node, value) if self._is_half(value, is_kept) else self._exact[value]

    def _round(self, emit: Editor, node: Node, value: Value) -> str:
        if value not in self._rounded:
            exact = self._exact[value]
            nans = emit.op("Cast", emit.op("IsNaN", exact), to=TensorProto.FLOAT)
            pairs = ("ReduceMin", exact), ("ReduceMax", exact), ("ReduceMax", nans)
            self._watched.append((value, node, [emit.op(op, x, keepdims=0) for op, x in pairs]))
            self._rounded[value] = emit.op("Cast", emit.op("Cast", exact, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
        return self._rounded[value]
