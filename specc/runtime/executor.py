"""The one executor. It puts the steps of this process's ranks in one order, once, and then only replays them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, NamedTuple

from specc.errors import SpeccError
from specc.runtime.backend import AbandonedError, Call, Communicator, Posted, SegmentRunner, Tally, Value
from specc.runtime.buffers import RankBuffers
from specc.runtime.schedule import HostCall, Marker, Schedule, ScheduleStep, Segment, Transfer, transfers_in
from specc.runtime.transfers import meetings
from specc.source.constant import Array

# Each takes a HostCall's operands as arrays, and returns a sequence of its results.
HostFunctions = Mapping[str, Callable[..., Sequence[Any]]]
RankValues = Mapping[int, dict[str, Value]]


class _Action(NamedTuple):
    """One rank's segment, or one transfer for all its members in this process."""

    run: Callable[[RankValues[Any]], object]
    direct: Callable[[], object] | None = None  # the same, where it touches only buffers


class Replay(Generic[Value]):
    """A program's steps with their buffers bound, ready to run again and again."""

    def __init__(self, actions: Sequence[_Action]) -> None:
        self._actions = actions

    def run(self, values: RankValues[Value]) -> None:
        """Runs the steps. `values` has the inputs and outputs that have no buffers. It does not wait for the runner."""
        for run, direct in self._actions:
            if direct is None:
                run(values)
                continue
            try:
                direct()
            except RuntimeError as error:
                raise SpeccError("a step of the bundle fails", " ".join(str(error).split())[:600]) from None


class Executor(Generic[Value]):
    """Loads the schedules' segments once. The communicator must have been connected for them."""

    def __init__(
        self,
        schedules: Mapping[int, Schedule],
        runner: SegmentRunner[Value],
        communicator: Communicator[Value],
        functions: HostFunctions | None = None,
    ) -> None:
        self.schedules, self._runner, self._communicator = schedules, runner, communicator
        self._functions = functions or {}
        self._order: list[dict[int, int]] = []
        self._deadlock: SpeccError | None = None  # raised after all that can run, which may show its cause
        try:
            for positions in _order(schedules):
                self._order.append(positions)
        except SpeccError as error:
            self._deadlock = error
        self._repeated: dict[int, Call] = {}  # the parts of a batch run the same segments
        self._calls = {rank: [self._load(step, rank) for step in own.steps] for rank, own in schedules.items()}
        # Each rank's seconds. A transfer's time includes waiting for the other members.
        self.computing, self.communicating = dict.fromkeys(schedules, 0.0), dict.fromkeys(schedules, 0.0)
        self._unbound = self._actions(None, {})
        self.unbound: Replay[Value] = Replay(self._unbound)  # it holds no memory between runs

    def reset_clocks(self) -> None:
        for clock in (self.computing, self.communicating):
            clock.update(dict.fromkeys(clock, 0.0))

    def run(self, values: RankValues[Value]) -> None:
        """Adds each rank's outputs to its inputs in `values`. After an error they hold what was made until then.

        It uses no buffers, so several threads may run at once.
        """
        for positions, action in zip(self._order, self._unbound, strict=True):
            self._run_timed(positions, action, values)
        self._runner.wait()
        self.check()

    def attempt(self, values: RankValues[Value]) -> SpeccError | None:
        """As `run`, but returns the error of a segment, once the other processes have been let through the call.

        They then return an `AbandonedError`, or nothing. An error that leaves them waiting is raised.
        """
        for done, (positions, action) in enumerate(zip(self._order, self._unbound, strict=True)):
            before = self._tally()
            try:
                self._run_timed(positions, action, values)
            except SpeccError as error:
                abandon, is_transfer = self._communicator.abandon, self._transfer_at(positions) is not None
                if abandon is None or (is_transfer and not isinstance(error, AbandonedError)):
                    raise
                transfers = [it for later in self._order[done:] for it in transfers_in(self._step_at(later))]
                for transfer in transfers[is_transfer + self._tally().transfers - before.transfers :]:
                    abandon(transfer)
                return error
        self._runner.wait()
        self.check()
        return None

    def check(self) -> None:
        """Raises if the ranks' transfers do not pair up."""
        if self._deadlock:
            raise self._deadlock

    def bind(self, lengths: Mapping[str, int] | None, given: RankValues[Array] | None = None) -> Replay[Value]:
        """Gives a buffer to each value between steps whose shape follows from `lengths`. All processes bind at once.

        `given` has buffers for inputs and outputs, which are then left out of the values of a run.
        """
        return Replay(self._actions(lengths if self._runner.bind else None, given or {}))

    def _run_timed(self, positions: Mapping[int, int], action: _Action, values: RankValues[Value]) -> None:
        start, before = perf_counter(), self._tally()
        action.run(values)
        seconds = perf_counter() - start
        moving = seconds if self._transfer_at(positions) else self._tally().seconds - before.seconds
        for rank in positions:
            self.computing[rank] += (seconds - moving) / len(positions)
            self.communicating[rank] += moving / len(positions)

    def _tally(self) -> Tally:
        return self._communicator.inlining.tally() if self._communicator.inlining else Tally(0, 0)

    def _step_at(self, positions: Mapping[int, int]) -> ScheduleStep:
        rank, index = next(iter(positions.items()))
        return self.schedules[rank].steps[index]

    def _transfer_at(self, positions: Mapping[int, int]) -> Transfer | None:
        return step if isinstance(step := self._step_at(positions), Transfer) else None

    def _actions(self, lengths: Mapping[str, int] | None, given: RankValues[Array]) -> list[_Action]:
        buffers = {rank: RankBuffers(own, lengths, given.get(rank, {})) for rank, own in self.schedules.items()}
        return [(self._bind_transfer if self._transfer_at(it) else self._bind_call)(it, buffers) for it in self._order]

    def _bind_call(self, positions: Mapping[int, int], all_buffers: Mapping[int, RankBuffers]) -> _Action:
        ((rank, index),) = positions.items()
        buffers, direct = all_buffers[rank], None
        step, call = self.schedules[rank].steps[index], self._calls[rank][index]
        assert call is not None
        operands = [buffers.held.get(name) for name in step.inputs]
        results = [buffers.take(name) if isinstance(step, Segment) else None for name in step.outputs]
        if self._runner.bind and any(buffer is not None for buffer in (*operands, *results)):
            call, direct = self._runner.bind(call, operands, results)
        taken, made = ([name for name in names if name not in buffers.held] for names in (step.inputs, step.outputs))
        expiring = buffers.release(index)

        def run(values: RankValues[Value]) -> None:
            own = values[rank]
            try:
                results = call([own[name] for name in taken] if taken else ())
            except SpeccError as error:
                error.place = error.place or f"rank {rank}"
                raise
            if made:
                own.update(zip(made, results, strict=True))
            for name in expiring:
                del own[name]

        return _Action(run, direct)

    def _bind_transfer(self, positions: Mapping[int, int], buffers: Mapping[int, RankBuffers]) -> _Action:
        members = [_Member(rank, self.schedules[rank], index, buffers[rank]) for rank, index in positions.items()]
        only, exchange = members[0], self._communicator.exchange
        buffer = buffers[only.rank].for_transfer(only.transfer, only.index) if len(members) == 1 else None
        if buffer is not None and (bound := self._communicator.bind(only.transfer, buffer)):
            return only.through(buffer, bound)
        for member in members:
            member.settle()

        def run(values: RankValues[Value]) -> None:
            results = exchange({each.rank: Posted(each.transfer, each.operand(values)) for each in members})
            for member in members:
                member.finish(values, results[member.rank])

        return _Action(run)

    def _load(self, step: ScheduleStep, rank: int) -> Call | None:
        try:
            if isinstance(step, Marker):
                raise SpeccError("this graph is a trainer's own, and does not run by itself")
            if isinstance(step, Segment):
                key = id(step.model)
                if (isinstance(step.model, Path) and not step.is_random) or key not in self._repeated:
                    self._repeated[key] = self._runner.load(step)
                return self._repeated[key]
            return self._load_host_call(step) if isinstance(step, HostCall) else None
        except SpeccError as error:
            error.place = error.place or f"rank {rank}"
            raise

    def _load_host_call(self, step: HostCall) -> Call:
        if step.function not in self._functions:
            raise SpeccError(
                f'the graph calls the Python function "{step.function}", which a bundle does not store',
                "it runs only in the process that traced it",
            )
        function, runner = self._functions[step.function], self._runner

        def call(operands: Sequence[Value]) -> Sequence[Value]:
            results = function(*map(runner.to_host, operands))
            if len(results) != len(step.outputs):
                raise SpeccError(f'"{step.function}" returned {len(results)} results, not {len(step.outputs)}')
            return [runner.to_device(result) for result in results]

        return call


class _Member:
    """One rank's side of a transfer."""

    def __init__(self, rank: int, schedule: Schedule, index: int, buffers: RankBuffers) -> None:
        transfer = schedule.steps[index]
        assert isinstance(transfer, Transfer)
        self.rank, self.transfer, self.index, self._buffers = rank, transfer, index, buffers
        self._name = next(iter(transfer.inputs), "")
        self._operand = buffers.held.get(self._name)

    def settle(self) -> None:
        """Ends the binding of this step."""
        self._result = next((self._buffers.held.get(name) for name in self.transfer.outputs), None)
        self._expiring = self._buffers.release(self.index)

    def operand(self, values: RankValues[Any]) -> Any:
        return values[self.rank].get(self._name) if self._operand is None else self._operand

    def finish(self, values: RankValues[Any], result: Any) -> None:
        own = values[self.rank]
        if self._result is None:
            own.update(dict.fromkeys(self.transfer.outputs, result))
        elif result is not self._result:
            self._result[...] = result
        for name in self._expiring:
            del own[name]

    def through(self, buffer: Array, bound: Callable[[], None]) -> _Action:
        """`bound` does the transfer on `buffer`."""
        self._buffers.assign(self.transfer.outputs, buffer)
        self.settle()
        is_copied_in = bool(self._name) and self._operand is not buffer
        is_copied_out = bool(self.transfer.outputs) and self._result is not buffer

        def run(values: RankValues[Any]) -> None:
            if is_copied_in:
                buffer[...] = self.operand(values)
            bound()
            self.finish(values, buffer.copy() if is_copied_out else buffer)

        return _Action(run, None if is_copied_in or is_copied_out else bound)


def _order(schedules: Mapping[int, Schedule]) -> Iterator[dict[int, int]]:
    """Yields for each action, in the order of running, the position of its step in each of its ranks' schedules."""
    reached = dict.fromkeys(schedules, 0)

    def until_transfer(rank: int) -> Iterator[dict[int, int]]:
        steps = schedules[rank].steps
        while reached[rank] < len(steps) and not isinstance(steps[reached[rank]], Transfer):
            yield {rank: reached[rank]}
            reached[rank] += 1

    transfers = {rank: [it for it in own.transfers if not it.is_inlined] for rank, own in schedules.items()}
    alone = [(rank,) for rank, own in transfers.items() for _ in own]  # the other ranks are in other processes
    try:
        for group in meetings(transfers) if len(schedules) > 1 else alone:
            for rank in group:
                yield from until_transfer(rank)
            yield {rank: reached[rank] for rank in group}
            reached.update({rank: reached[rank] + 1 for rank in group})
    finally:
        for rank in schedules:
            yield from until_transfer(rank)
