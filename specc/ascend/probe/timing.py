"""Timing launches and AllReduces on NPUs. Run as a program, it prints the figures of a package as JSON."""

import json
import sys
from collections.abc import Callable, Mapping
from ctypes import byref, c_size_t
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from specc.ascend.atc.build import AtcBuild
from specc.ascend.atc.cann import Atc
from specc.ascend.chips.target import Target
from specc.ascend.device.backend import open_ascend
from specc.ascend.device.libraries import DDR, HBM, acl, soc_name
from specc.ascend.package.pieces import Piece
from specc.ascend.package.read import open_package, shape_of
from specc.ascend.package.segments import SegmentWriter, tensor_of
from specc.ascend.package.write import write_manifest
from specc.errors import SpeccError
from specc.ir.collectives import Collective
from specc.measure.calibrate import MATRIX_BYTES, least_seconds
from specc.runtime.loaded import LoadedProgram, load_intact
from specc.schemas.bundle_pb2 import Bundle, Port, Rank
from specc.schemas.package_pb2 import Package

_REPEATS = 20  # of a step before each wait, so that the time is that of a step in a queue
_ELEMENTS = {"launch": 1, "small": 1, "large": MATRIX_BYTES // 4}


def write_timing_package(folder: Path, target: Target, atc: Atc, timeout: float) -> None:
    """Writes a package with one variant for each figure that is to be timed."""
    writer, group = SegmentWriter(folder, target), range(target.devices)
    for name, count in list(_ELEMENTS.items())[: 1 if target.devices == 1 else None]:
        tensor = tensor_of("x", onnx.TensorProto.FLOAT, [count])
        if name == "launch":
            text = (
                f'<ir_version: 8, opset_import: ["": {target.opset}]> g (float[1] x) => (float[1] y) {{ y = Abs(x) }}'
            )
            ((step, _, _),) = writer.add(Piece(onnx.parser.parse_model(text), is_on_host=False), folder)
        else:
            transfer = Package.Transfer(
                op=Collective.ALL_REDUCE, name=name, group=group, reduction="sum", result=tensor
            )
            step = Package.Step(inputs=["x"], outputs=["y"], transfer=transfer)
        bundle = Bundle(inputs=[tensor], ranks=[Rank(inputs=[Port(name="x")]) for _ in group])
        schedules = [Package.Schedule(inputs=["x"], steps=[step] * _REPEATS) for _ in group]
        writer.package.variants.add(bundle=bundle, schedules=schedules)
    AtcBuild(atc, writer.package, writer.sources, folder, folder, 1, timeout).build()
    write_manifest(writer.package, folder)


def _memory() -> tuple[int, int]:
    """What is free, and all that there is."""
    free, total = c_size_t(), c_size_t()
    acl().aclrtGetMemInfo(DDR if soc_name().startswith("Ascend310") else HBM, byref(free), byref(total))
    return free.value, total.value


def _replay(loaded: LoadedProgram[Any]) -> Callable[[], object]:
    values = loaded.scatter({"x": np.zeros(shape_of(loaded.manifest.inputs[0]), np.float32)})
    return lambda: loaded.executor.run({rank: dict(own) for rank, own in values.items()})


def _figures(folder: str, is_timed: bool) -> Mapping[str, float] | None:
    with open_ascend() as backend:
        free, total = _memory()
        programs = [load_intact(program, backend) for program in open_package(folder)]
        figures: dict[str, float] = {"memory": total, "loaded": free - _memory()[0]}
        if is_timed:
            seconds = least_seconds(backend, dict(zip(_ELEMENTS, map(_replay, programs), strict=False)))
            figures |= {name: each / _REPEATS for name, each in seconds.items()}
        return None if backend.job.rank else figures


if __name__ == "__main__":
    try:
        if found := _figures(sys.argv[1], is_timed="--time" in sys.argv[2:]):
            print(json.dumps(found))
    except SpeccError as error:
        sys.exit(str(error))
