"""An integer program of choices that take time and memory, solved by HiGHS.

Planning every change of layout would take longer than solving. So a charge may start as a lower bound, and is made
exact once a solution uses it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.strategy.search.usage import PerStage

Event = tuple[int, ...]  # columns whose sum is 1 if something happens, and otherwise 0
Terms = Mapping[int, float]

TOLERANCE = 1e-4  # costs that differ by a smaller share count as equal
_ZERO = 1e-6
_FIRST_MARGIN = 0.01  # above the relaxation's bound
_PRICED_AHEAD = 200  # columns, before each further integer run, which costs more than planning those changes
_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "mip_rel_gap": TOLERANCE,
    # The relaxation is so tight that these cost more time than they save.
    "mip_detect_symmetry": False,
    "mip_allow_restart": False,
    "mip_pscost_minreliable": 0,
    **{f"mip_heuristic_run_{name}": False for name in ("rins", "rens", "root_reduced_cost", "feasibility_jump")},
}


@dataclass
class _Charge:
    event: Event
    times: PerStage
    seconds: float
    exact: Callable[[], float]  # infinite for what is impossible


class Solution(NamedTuple):
    """The columns that the solver chose, and a lower bound on the objective."""

    bound: float  # on the objective; infinite if nothing is possible
    columns: NDArray[np.float64] | None  # the best whole solution found


class IntegerProgram:
    """Minimises the time of the busiest stage, or with one stage the total, in units of `unit` seconds."""

    def __init__(self, stages: int, unit: float) -> None:
        self._stages, self.unit = stages, unit
        self._upper: list[float] = []
        self._indicators: list[int] = []  # columns that are 0 or 1 in a whole solution
        self._binary: list[int] = []  # those of them that the solver must keep so
        self._rows: list[tuple[float, Terms, float]] = []
        self._seconds: dict[int, PerStage] = defaultdict(lambda: np.zeros(stages))
        self._inexact: dict[int, list[_Charge]] = defaultdict(list)
        self._goal = self.column(math.inf)
        self._counts_time = True
        self._highs: Any = None

    def column(self, upper: float = 1, is_binary: bool = False) -> int:
        self._indicators += [len(self._upper)] * (upper == 1)
        self._binary += [len(self._upper)] * is_binary
        self._upper.append(upper)
        return len(self._upper) - 1

    def choice(self, count: int) -> Event:
        """One column for each option, of which exactly one is taken."""
        columns = tuple(self.column(is_binary=True) for _ in range(count))
        self._rows.append((1, dict.fromkeys(columns, 1), 1))
        return columns

    def same(self, first: Event, second: Event) -> None:
        self._rows.append((0, dict.fromkeys(first, 1) | dict.fromkeys(second, -1), 0))

    def implies(self, cause: Event, effect: Event) -> None:
        self._rows.append((-math.inf, dict.fromkeys(cause, 1) | dict.fromkeys(effect, -1), 0))

    def any_of(self, events: Sequence[Event]) -> Event:
        if len(events := list(dict.fromkeys(events))) == 1:
            return events[0]
        column = self.column()
        for event in events:
            self.implies(event, (column,))
        return (column,)

    def pairs(self, first: Sequence[Event], second: Sequence[Event], allowed: Sequence[bool]) -> list[Event]:
        """Of two choices, the event for each pair of options, row by row. One that is not allowed is empty."""
        events: list[Event] = [(self.column(),) if is_allowed else () for is_allowed in allowed]
        for index, event in enumerate(first):
            self.same(event, sum(events[index * len(second) : (index + 1) * len(second)], ()))
        for index, event in enumerate(second):
            self.same(event, sum(events[index :: len(second)], ()))
        return events

    def at_most(self, terms: Terms, column: int) -> None:
        self._rows.append((-math.inf, {**terms, column: -1}, 0))

    def charge(self, event: Event, times: PerStage, seconds: float, exact: Callable[[], float] | None = None) -> None:
        """With `exact`, `seconds` is only a lower bound."""
        charge = exact and _Charge(event, times, seconds, exact)
        for column in event:
            if seconds == math.inf:
                self._upper[column] = 0
            else:
                self._seconds[column] += times * (seconds / self.unit)
            if charge:
                self._inexact[column].append(charge)

    def minimise(self, column: int) -> None:
        """In place of the time, which then only settles ties."""
        self._goal, self._counts_time = column, False

    def limit(self, column: int, upper: float) -> None:
        self._upper[column] = upper
        if self._highs:
            self._highs.changeColBounds(column, 0, upper)

    def solve(self, deadline: float, cutoff: Callable[[], float]) -> Iterator[Solution]:
        """Yields a rising bound after each run, so that the caller can give up. Only the last may have columns."""
        import highspy

        self._highs = self._highs or self._load(highspy.Highs())
        while (found := self._run(deadline, cutoff(), is_integer=False)).columns is not None:
            is_changed, chosen = self._make_exact(np.flatnonzero(found.columns > _ZERO)), found.columns[self._binary]
            if not is_changed:
                break
            yield Solution(found.bound, None)
        if found.columns is None or np.abs(chosen - chosen.round()).max(initial=0) < _ZERO:
            yield found
            return
        floors = found.bound + np.maximum(self._highs.getSolution().col_dual, 0)
        likely = sorted(self._inexact, key=floors.__getitem__)
        yield Solution(found.bound, None)
        while (found := self._run_narrowed(deadline, cutoff(), floors)).columns is not None:
            if not self._make_exact(np.flatnonzero(found.columns > _ZERO)) or time.monotonic() > deadline:
                break
            yield Solution(found.bound, None)
            self._make_exact([column for column in likely if column in self._inexact][:_PRICED_AHEAD])
        yield found

    def _run_narrowed(self, deadline: float, cutoff: float, floors: NDArray[np.float64]) -> Solution:
        """Solves with only the likeliest columns first: reduced-cost fixing.

        No solution that takes a column costs less than its floor, so one below every floor left out is the best.
        """
        columns = np.array(self._indicators)
        lower, upper = np.zeros(len(columns)), np.array(self._upper)[columns]
        ceiling = min(cutoff, max(floors.min(), 0) * (1 + _FIRST_MARGIN))
        while True:
            self._highs.changeColsBounds(len(columns), columns, lower, upper * (floors[columns] <= ceiling))
            found = self._run(deadline, cutoff, is_integer=True)
            if min(found.bound, cutoff) <= ceiling or time.monotonic() > deadline:
                break
            ceiling = min(cutoff, found.bound * (1 + 2 * TOLERANCE))
        self._highs.changeColsBounds(len(columns), columns, lower, upper)
        return found._replace(bound=min(found.bound, ceiling))

    def _run(self, deadline: float, cutoff: float, is_integer: bool) -> Solution:
        import highspy

        highs, left = self._highs, max(deadline - time.monotonic(), 0)
        highs.changeColsIntegrality(len(self._binary), self._binary, np.full(len(self._binary), is_integer, np.uint8))
        highs.setOptionValue("presolve", "on" if is_integer else "off")  # it drops the fixed columns
        highs.setOptionValue("objective_bound", cutoff)
        # The limit on a linear program counts from the first run, and that on an integer one from its own start.
        highs.setOptionValue("time_limit", left if is_integer else highs.getRunTime() + left)
        highs.run()
        status, info, columns = highs.getModelStatus(), highs.getInfo(), np.array(highs.getSolution().col_value)
        if status == highspy.HighsModelStatus.kOptimal:
            return Solution(info.mip_dual_bound if is_integer else info.objective_function_value, columns)
        if status != highspy.HighsModelStatus.kTimeLimit:
            return Solution(cutoff, None)
        is_found = is_integer and info.primal_solution_status == highspy.kSolutionStatusFeasible
        return Solution(info.mip_dual_bound if is_integer else 0, columns if is_found else None)

    def _load(self, highs: Any) -> Any:
        for option, value in _OPTIONS.items():
            highs.setOptionValue(option, value)
        if self._has_stage_rows:  # they come first
            loads = [{c: s[stage] for c, s in self._seconds.items() if s[stage]} for stage in range(self._stages)]
            self._rows[:0] = [(-math.inf, {**terms, self._goal: -1}, 0) for terms in loads]
        costs = np.zeros(len(self._upper))
        costs[list(self._seconds)] = [self._cost(column) for column in self._seconds]
        costs[self._goal] = 1
        highs.addCols(len(costs), costs, np.zeros(len(costs)), np.array(self._upper), 0, [], [], [])
        lower, terms, upper = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, terms)])
        columns, factors = [c for row in terms for c in row], [f for row in terms for f in row.values()]
        highs.addRows(len(terms), lower, upper, starts[-1], starts[:-1], columns, factors)
        return highs

    @property
    def _has_stage_rows(self) -> bool:
        return self._counts_time and self._stages > 1

    def _cost(self, column: int) -> float:
        is_total = self._counts_time and self._stages == 1
        return float(self._seconds[column].sum()) * (1 if is_total else TOLERANCE / self._stages)

    def _make_exact(self, used: Iterable[int]) -> bool:
        """Whether that changed any cost."""
        changed: set[int] = set()
        for charge in [charge for column in used for charge in self._inexact.pop(column, ())]:
            seconds = charge.exact()
            if not math.isclose(seconds, charge.seconds):
                self.charge(charge.event, charge.times, seconds - charge.seconds)
                charge.seconds = seconds
                changed.update(charge.event)
        for column in changed:
            self._highs.changeColBounds(column, 0, self._upper[column])
            self._highs.changeColCost(column, self._cost(column))
            for stage in np.flatnonzero(self._seconds[column]) if self._has_stage_rows else ():
                self._highs.changeCoeff(int(stage), column, self._seconds[column][stage])
        return bool(changed)
