"""The optimisers. Each writes one parameter's update as elementwise nodes, which split in any way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

from specc.autodiff.terms import Term
from specc.errors import UsageError


def check_number(name: str, number: object, limit: float = math.inf) -> float:
    if not isinstance(number, Real) or not 0 <= float(number) < limit:
        raise UsageError(f"{name} must be a number from 0 up{', below 1' * (limit == 1)}, not {number!r}")
    return float(number)


@dataclass(frozen=True)
class Optimizer(ABC):
    """The base of the optimisers. `learning_rate` may be a function of the number of steps that have been taken."""

    learning_rate: float | Callable[[int], float] = 1e-3

    _name: ClassVar[str]
    _moments: ClassVar[tuple[str, ...]] = ()  # what it keeps for each parameter, in that parameter's shape
    _fractions: ClassVar[tuple[str, ...]] = ()  # the fields that must be below 1

    def __post_init__(self) -> None:
        for field, number in vars(self).items():
            if field != "learning_rate" or not callable(number):
                check_number(field, number, 1 if field in self._fractions else math.inf)

    def _shared(self, rate: Term, step: Callable[[], Term]) -> Sequence[Term]:
        """Scalars that every update needs. `step` gives the step's number, from 1."""
        return (rate,)

    def _moved(self, gradient: Term, moments: Sequence[Term]) -> Sequence[Term]:
        """The new moments. Each reads only its own old one, which it overwrites on a CPU."""
        return ()

    @abstractmethod
    def _update(self, weight: Term, gradient: Term, moments: Sequence[Term], shared: Sequence[Term]) -> Term:
        """The new weight, from the new moments."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """`weight -= learning_rate * gradient`."""

    _name = "sgd"

    def _update(self, weight: Term, gradient: Term, moments: Sequence[Term], shared: Sequence[Term]) -> Term:
        return weight - gradient * shared[0]


@dataclass(frozen=True)
class Momentum(Optimizer):
    """`velocity = momentum * velocity + gradient`, then `weight -= learning_rate * velocity`."""

    momentum: float = 0.9

    _name = "momentum"
    _moments = ("velocity",)
    _fractions = ("momentum",)

    def _moved(self, gradient: Term, moments: Sequence[Term]) -> Sequence[Term]:
        return [moments[0] * self.momentum + gradient]

    def _update(self, weight: Term, gradient: Term, moments: Sequence[Term], shared: Sequence[Term]) -> Term:
        return weight - moments[0] * shared[0]


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, on every parameter. The defaults are PyTorch's."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01

    _name = "adamw"
    _moments = ("mean", "variance")
    _fractions = ("beta1", "beta2")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.epsilon:
            raise UsageError("epsilon must be above 0, or a gradient of 0 would give 0/0")

    def _shared(self, rate: Term, step: Callable[[], Term]) -> Sequence[Term]:
        first, second = (1 - step().constant(beta).op("Pow", step()) for beta in (self.beta1, self.beta2))
        correction = second.op("Sqrt")  # it scales the rate and epsilon, which saves a pass over the variance
        return rate / first * correction, correction * self.epsilon, 1 - rate * self.weight_decay

    def _moved(self, gradient: Term, moments: Sequence[Term]) -> Sequence[Term]:
        mean = moments[0] * self.beta1 + gradient * (1 - self.beta1)
        return [mean, moments[1] * self.beta2 + gradient * gradient * (1 - self.beta2)]

    def _update(self, weight: Term, gradient: Term, moments: Sequence[Term], shared: Sequence[Term]) -> Term:
        (mean, variance), (rate, epsilon, kept) = moments, shared
        return weight * kept - mean * rate / (variance.op("Sqrt") + epsilon)


def warm_up(peak: float, warmup: int, steps: int, decay: str | None) -> Callable[[int], float]:
    """A rate that rises from `peak / warmup` to `peak`, and then falls towards 0 at `steps`, or stays."""

    def rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        done = min((step - warmup) / max(steps - warmup, 1), 1)
        return peak * {None: 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[decay]

    return rate
