"""Asking ATC whether it builds a small model."""

import tempfile
from pathlib import Path

import onnx

from specc.ascend.atc.build import AtcBuild
from specc.ascend.atc.cann import Atc
from specc.ascend.chips.target import Target
from specc.ascend.package.pieces import Piece
from specc.ascend.package.segments import SegmentWriter
from specc.errors import OutsideError, warn


class AtcTrials:
    """Asks ATC whether it builds small models. Those that differ only in their names are tried once."""

    def __init__(self, atc: Atc, target: Target, timeout: float) -> None:
        self._atc, self._target, self._timeout = atc, target, timeout
        self._verdicts: dict[str, bool] = {}
        self._refused: set[str] = set()

    def accepts(self, model: onnx.ModelProto) -> bool:
        with tempfile.TemporaryDirectory() as scratch:
            writer = SegmentWriter(folder := Path(scratch), self._target)
            ((step, _, _),) = writer.add(Piece(model, is_on_host=False), folder)
            if step.segment not in self._verdicts:
                try:
                    AtcBuild(self._atc, writer.package, writer.sources, folder, folder, 1, self._timeout).build()
                    self._verdicts[step.segment] = True
                except OutsideError as error:
                    self._verdicts[step.segment] = False
                    self._tell(model.graph.node[0].op_type, error)
        return self._verdicts[step.segment]

    def _tell(self, op: str, error: OutsideError) -> None:
        if op not in self._refused:
            self._refused.add(op)
            cause = next(iter(error.details), error.message).partition(", in the segment")[0]
            warn(f"plain operators take the place of {op} where ATC refuses it: {cause}")
