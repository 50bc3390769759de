"""The end of a step: from the gradients to the new state."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add
from typing import NamedTuple

from onnx import TensorProto

from specc.autodiff.forward import Appender
from specc.autodiff.terms import Term
from specc.ir.graph import Value
from specc.layout.size import Shape
from specc.schemas.training_pb2 import TrainingStep
from specc.spec.globs import grouped
from specc.train.lineage import Lineage
from specc.train.optimizers import Optimizer
from specc.train.precision import LossScale

_STEP_COUNT = "optimizer.steps"
_CLIP_EPSILON = 1e-6  # as in PyTorch's clip_grad_norm_


class Statistic(NamedTuple):
    """A running statistic of a batch norm, and this batch's value of it."""

    stored: Value
    found: Term
    momentum: float


@dataclass
class StepInputs:
    """The inputs and outputs that a step has beyond the model's."""

    emit: Appender
    description: TrainingStep

    def setting_name(self, field: str, dtype: int) -> str:
        """A scalar input, which exists only once it is asked for."""
        if not getattr(self.description, field):
            setattr(self.description, field, self.emit.add_input(f"specc.{field}", dtype, ()).name)
        return str(getattr(self.description, field))

    def setting(self, field: str, dtype: int) -> Term:
        return Term(self.emit, self.setting_name(field, dtype), dtype)

    def add_total(self, value: Value) -> Value:
        """Adds the input that takes the whole batch's `value`."""
        total = self.emit.add_input("specc.total", value.dtype, value.sizes)
        self.description.totals.add(input=total.name, value=value.name)
        return total

    def add_zeros(self, name: str, dtype: int, shape: Shape | None) -> Term:
        return Term(self.emit, self.emit.add_input(name, dtype, shape).name, dtype)

    def give(self, old: Term, new: Term, renames: bool = False) -> dict[str, str]:
        return {
            "input": old.name,
            "output": self.emit.add_output(f"{old.name}.new", new.name, self.emit.value(old.name), renames),
        }


class Update:
    """Writes the new state. A step whose loss or gradients are not finite changes nothing but the loss scale."""

    _is_finite: Term

    def __init__(
        self,
        state: StepInputs,
        lineage: Lineage,
        optimizer: Optimizer,
        clip_norm: float | None,
        scale: LossScale | None,
    ) -> None:
        self._state, self._emit, self._description = state, state.emit, state.description
        self._lineage, self._optimizer, self._clip_norm, self._scale = lineage, optimizer, clip_norm, scale

    def apply(self, weights: Sequence[Value], loss: Term, statistics: Sequence[Statistic]) -> None:
        emit, optimizer, gradients = self._emit, self._optimizer, {it: self._gradient(it) for it in weights}
        norm = self._norm(gradients, [loss, *(it.found for it in statistics)])
        self._is_finite = norm < math.inf
        factor = self._factor(norm) if self._clip_norm or self._scale else None
        dtypes = sorted({weight.dtype for weight in weights})
        shared = {dtype: optimizer._shared(self._rate(dtype), partial(self._count, dtype)) for dtype in dtypes}
        for weight, gradient in gradients.items():
            with self._updating(weight):
                old = Term(emit, weight.name, weight.dtype)
                kept = [
                    self._state.add_zeros(f"{old.name}.{kind}", old.dtype, weight.sizes) for kind in optimizer._moments
                ]
                scaled = gradient * factor.cast(old.dtype) if factor else gradient
                moved = zip(kept, optimizer._moved(scaled, kept), strict=True)
                pairs = [self._description.state.add(**self._give(*pair, renames=True)) for pair in moved]
                new = optimizer._update(old, scaled, [old.named(it.output) for it in pairs], shared[old.dtype])
                self._description.parameters.add(**self._give(old, new), gradient=gradient.name)
                self._lineage.moments[old.name] = [name for pair in pairs for name in (pair.input, pair.output)]
        for statistic in statistics:
            self._average(*statistic)
        flag = Value(self._is_finite.name, TensorProto.BOOL, ())
        self._description.is_finite = emit.add_output("specc.is_finite", flag.name, flag)

    def _average(self, statistic: Value, found: Term, momentum: float) -> None:
        self._emit.scope, old = f"update/{statistic.name}", Term(self._emit, statistic.name, statistic.dtype)
        self._description.sums.append(found.name)
        faded = old * momentum
        self._lineage.stages[faded.name] = self._lineage.stages[found.name]
        self._description.statistics.add(**self._give(old, faded + found * (1 - momentum)))

    @contextmanager
    def _updating(self, weight: Value) -> Iterator[None]:
        self._emit.scope, first = f"update/{weight.name}", len(self._emit.added)
        yield
        made = (value.name for node in self._emit.added[first:] for value in node.results)
        self._lineage.updates.setdefault(weight.name, []).extend(made)

    def _gradient(self, weight: Value) -> Term:
        pieces = list(self._lineage.backward.pieces[weight.name].values())
        self._description.sums.extend(piece.name for piece in pieces)
        with self._updating(weight):
            total = reduce(add, pieces)
            return pieces[0].named(self._emit.define(self._emit.fresh(f"{weight.name}.grad"), "Identity", total.name))

    def _norm(self, gradients: dict[Value, Term], others: Sequence[Term]) -> Term:
        """Returns the norm of all gradients, or NaN if one of `others` is not finite. Each stage adds up its own."""
        emit, stages, squares = self._emit, self._lineage.stages, []
        for weight, gradient in gradients.items():
            with self._updating(weight):
                square = gradient.op("ReduceSumSquare", keepdims=0).cast(TensorProto.FLOAT)
                stages[square.name] = min(self._lineage.backward.pieces[weight.name])
                squares.append(square)
        emit.scope, totals = "specc.update", []
        for other in others:
            squares.append((other * 0).op("ReduceSum", keepdims=0).cast(TensorProto.FLOAT))
            stages[squares[-1].name] = stages[other.name]
        for first, *others in grouped(squares, lambda square: stages[square.name]):
            totals.append(first.op("Sum", *others))
            stages[totals[-1].name] = stages[first.name]
        return totals[0].op("Sum", *totals[1:]).op("Sqrt")

    def _factor(self, norm: Term) -> Term:
        """Returns what unscales and clips every gradient, and moves the loss scale."""
        factor = norm.constant(1)
        if self._scale:
            factor = 1 / self._scale.factor(TensorProto.FLOAT)
            for pair in zip(
                (self._scale.halvings, self._scale.finite_steps), self._scale.after(self._is_finite), strict=True
            ):
                self._description.state.add(**self._state.give(*pair))
        return factor * (self._clip_norm / (norm * factor + _CLIP_EPSILON)).op("Min", 1) if self._clip_norm else factor

    def _rate(self, dtype: int) -> Term:
        if callable(rate := self._optimizer.learning_rate):
            return self._state.setting("learning_rate", TensorProto.FLOAT).cast(dtype)
        return Term(self._emit, self._emit.constant(rate, dtype), dtype)

    @cached_property
    def _steps(self) -> Term:
        taken = self._state.add_zeros(_STEP_COUNT, TensorProto.INT64, ())
        self._description.state.add(**self._give(taken, taken + 1))
        return taken + 1

    def _count(self, dtype: int) -> Term:
        """The number of this step, from 1. It is part of the state only if it is asked for."""
        return self._steps.cast(dtype)

    def _give(self, old: Term, new: Term, renames: bool = False) -> dict[str, str]:
        return self._state.give(old, new.where(self._is_finite, old), renames)
