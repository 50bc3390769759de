"""Finding the source's tensors inside a package's segments, so that `verify` can name the first that is wrong."""

from collections.abc import Mapping, Set
from dataclasses import replace

import onnx
from google.protobuf.message import DecodeError

from specc.errors import SpeccError
from specc.files import inside
from specc.runtime.schedule import Exposed, Program, Schedule, ScheduleStep, Segment
from specc.schemas.package_pb2 import PackageTensors

TENSORS = "tensors.pb"


def exposed(program: Program, number: int, dims: Mapping[str, int]) -> Exposed:
    """Returns variant `number` with every named tensor of its segments as an output of its rank."""
    path = inside(program.folder, TENSORS)
    try:
        ranks = PackageTensors.FromString(path.read_bytes()).variants[number].ranks
    except (OSError, DecodeError, IndexError):
        raise SpeccError("this package does not name its tensors; export it again", place=str(path)) from None

    def schedule(rank: int, neighbours: Set[int]) -> Schedule:
        original = program.schedule(rank, neighbours)
        if rank >= len(ranks) or len(ranks[rank].steps) != len(original.steps):
            raise SpeccError("the names of the package's tensors are damaged", place=str(path))
        steps = tuple(_giving(step, it.names) for step, it in zip(original.steps, ranks[rank].steps, strict=True))
        return replace(original, steps=steps, outputs=tuple(name for step in steps for name in step.outputs))

    return Exposed(replace(program, schedule=schedule), dims, [rank.paddings for rank in ranks])


def _giving(step: ScheduleStep, names: Mapping[str, str]) -> ScheduleStep:
    if not isinstance(step, Segment) or not names:
        return step
    model = step.proto()
    found = [name for node in model.graph.node for name in node.output if name in names]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in found)
    return replace(step, model=model, outputs=(*step.outputs, *(names[name] for name in found)))
