"""Running a batch in parts: dividing its rows, and the order in which each rank runs the phases of each part."""

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specc.errors import SpeccError
from specc.ir.collectives import POINT_TO_POINT
from specc.ir.phases import Phase
from specc.runtime.backends.ort import OrtModel, Settings
from specc.runtime.rows import Rows
from specc.runtime.schedule import Marker, Program, Schedule, ScheduleStep, Transfer
from specc.source.constant import Array
from specc.train.losses import LABELS
from specc.train.reductions import BatchReductions

_TRANSFERS, _ADDITIONS, _WORK = range(3)  # their order in a tick


class BatchPart(NamedTuple):
    """Some rows of a batch, with the number of the first and their share of all."""

    feeds: dict[str, Array]
    first_row: int
    share: float  # of the batch's rows


class Division:
    """Divides batches into `count` parts, each with a multiple of `unit` rows, and works out their totals."""

    def __init__(self, reductions: BatchReductions, unit: int, count: int, folder: Path | None) -> None:
        self._axes, self._totals, self._unit, self._count = reductions.axes, reductions.totals, unit, count
        model = reductions.totals_model
        self._session = model and OrtModel(model, folder, Settings(), "the totals of a batch")

    def parts(self, batch: Mapping[str, Array]) -> list[BatchPart]:
        lengths = {
            name: batch[name].shape[axis]
            for name, axis in self._axes.items()
            if name in batch and batch[name].ndim > axis
        }
        if not lengths:
            return [BatchPart(dict(batch), 0, 1.0)]  # checking its inputs will say what is missing
        rows, unit, count = next(iter(lengths.values())), self._unit, self._count
        if rows % unit or rows < unit * count:
            need = f"each part needs a multiple of {unit}" if unit > 1 else "each part needs a row"
            raise SpeccError(f"a batch of {rows} rows cannot run in {count} parts", need)
        if odd := [name for name, length in lengths.items() if length != rows and (name != LABELS or length % rows)]:
            raise SpeccError(f'"{odd[0]}" has {lengths[odd[0]]} rows, but the batch has {rows}')
        divided = Rows(rows, unit, count, {name: self._axes[name] for name in lengths})
        return [BatchPart(divided.take(batch, it), it[0], len(it) / rows) for it in divided.parts if it is not None]

    def totals(self, parts: Sequence[BatchPart]) -> dict[str, Array]:
        """Returns the whole batch's value of each total, under that value's name."""
        if not (session := self._session):
            return {}
        found = zip(*(session([part.feeds[name] for name in session.inputs]) for part in parts), strict=True)
        whole = {}
        for total, values in zip(self._totals, map(np.stack, found), strict=True):
            mean = partial(np.average, weights=[part.share for part in parts])
            combine = mean if total.reduction == "mean" else getattr(np, total.reduction)
            whole[total.name] = np.asarray(combine(values, axis=0), values.dtype)
        return whole


def in_part(name: str, part: int) -> str:
    return f"{name}@{part}"


def unrolled(program: Program, count: int, fed: Collection[str]) -> Program:
    """A program that runs all parts and then the update. It takes the inputs in `fed` once for each part."""
    manifest = copy.deepcopy(program.manifest)
    for rank in manifest.ranks:
        for port, part in itertools.product([port for port in rank.inputs if port.name in fed], range(count)):
            rank.inputs.add(name=in_part(port.name, part), dims=port.dims)
    stages = [rank.stage for rank in manifest.ranks]

    def schedule(rank: int, neighbours: Set[int]) -> Schedule:
        return _unrolled(program.schedule(rank, neighbours), rank, stages, count, fed)

    return replace(program, manifest=manifest, schedule=schedule)


def _unrolled(schedule: Schedule, rank: int, stages: Sequence[int], count: int, fed: Collection[str]) -> Schedule:
    """Each stage does one forward and one backward pass in turn, so it holds at most as many parts as stages follow.

    A transfer between stages happens when its receiver's pass starts. That is one order for all ranks, so none can
    wait for another that waits for it.
    """
    phases, markers = _phases(schedule)
    each_part = {*fed, *(name for phase in list(Phase)[:-1] for step in phases[phase] for name in step.outputs)}
    added = list(zip(markers[Phase.ADD].inputs, markers[Phase.ADD].outputs, markers[Phase.UPDATE].inputs, strict=True))
    own, earlier = {total: addend for addend, _, total in added}, {before: total for _, before, total in added}

    def named(name: str, part: int) -> str:
        if name in earlier:
            return named(earlier[name], part - 1)
        return in_part(own[name] if name in own and not part else name, part) if name in each_part else name

    def tick(phase: Phase, stage: int, part: int) -> int:
        return 2 * part + (stage if phase is Phase.FORWARD else 2 * max(stages) + 1 - stage)

    def timed(part: int) -> Iterator[tuple[tuple[int, ...], ScheduleStep]]:
        for phase in (Phase.FORWARD, Phase.BACKWARD):
            for step in phases[phase]:
                if isinstance(step, Transfer) and step.op in POINT_TO_POINT:
                    yield (tick(phase, stages[step.group[1]], part), _TRANSFERS, *step.group), step
                else:
                    yield (tick(phase, stages[rank], part), _WORK), step
        for step in phases[Phase.ADD] if part or not added else ():  # totals that stay take the first part too
            yield (tick(Phase.BACKWARD, stages[rank], part) + 1, _ADDITIONS), step

    ordered = sorted(((when, step, part) for part in range(count) for when, step in timed(part)), key=lambda it: it[0])
    steps = []
    for step, part in [*(it[1:] for it in ordered), *((step, count - 1) for step in phases[Phase.UPDATE])]:
        steps.append(again := copy.copy(step))
        for side in ("inputs", "outputs"):  # steps are frozen, and a package's have more than their fields
            object.__setattr__(again, side, tuple(named(name, part) for name in getattr(step, side)))
    inputs = dict.fromkeys(named(name, part) for name in schedule.inputs for part in range(count))
    outputs = tuple(named(name, count - 1) for name in schedule.outputs)
    return replace(schedule, inputs=tuple(inputs), outputs=outputs, steps=tuple(steps), types={})


def _phases(schedule: Schedule) -> tuple[dict[Phase, list[ScheduleStep]], dict[Phase, Marker]]:
    phases: dict[Phase, list[ScheduleStep]] = {phase: [] for phase in Phase}
    markers, phase = {}, Phase.FORWARD
    for step in schedule.steps:
        if isinstance(step, Marker):
            markers[phase := Phase(step.phase)] = step
        else:
            phases[phase].append(step)
    return phases, markers
