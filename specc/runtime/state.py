"""State that stays on the ranks between calls: a session's carried outputs, a KV cache, or a trainer's weights."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple, cast

import numpy as np

from specc.bundle.ports import take
from specc.runtime.backend import Backend, HostValue, Value
from specc.runtime.executor import RankValues, Replay
from specc.runtime.loaded import Holders, LoadedProgram, whole_of
from specc.source.constant import Array


class ShardedTensor(NamedTuple):
    """A tensor in pieces. `holders` covers all ranks, and `pieces` only those of this process."""

    holders: Holders
    pieces: dict[int, Any]  # arrays, or what the backend keeps on its device


class ShardedState(Generic[Value]):
    """Tensors that stay on their ranks, under the names of the inputs that they feed.

    `carry` maps each output that updates the state to its input. All processes make the same calls.
    """

    def __init__(self, backend: Backend[Value], carry: Mapping[str, str]) -> None:
        self._backend, self.carry = backend, carry
        self.tensors: dict[str, ShardedTensor] = {}

    def put(self, name: str, whole: Array, holders: Holders, ranks: Iterable[int]) -> None:
        """Gives each of these ranks its own copy of its part of a tensor, which goes to the device when first used."""
        parts = {rank: np.array(take(name, whole, holders[rank]), order="C") for rank in ranks if rank in holders}
        self.tensors[name] = ShardedTensor(holders, parts)

    def piece(self, name: str, rank: int) -> Value:
        """Returns a rank's part of a tensor, which from then on is on the device."""
        pieces = self.tensors[name].pieces
        if isinstance(pieces[rank], np.ndarray):
            pieces[rank] = self._backend.runner.to_device(pieces[rank])
        return cast(Value, pieces[rank])

    def fetch(self, name: str) -> HostValue:
        """Returns a copy of the whole tensor, in every process."""
        holders, pieces = self.tensors[name]
        return copy.deepcopy(whole_of(self._backend, name, holders, pieces))

    def run(
        self, loaded: LoadedProgram[Value], feeds: Mapping[str, HostValue], replay: Replay[Value]
    ) -> RankValues[Value]:
        """Runs one call and returns the ranks' outputs. A feed takes the place of the state that has its name.

        If the call fails, the state stays as it was.
        """
        held = {name: tensor for name, tensor in self.tensors.items() if name not in feeds}
        moved = {name: self.fetch(name) for name, tensor in held.items() if not loaded.stays(tensor.holders, name)}
        values, runner = loaded.scatter({**feeds, **moved}), self._backend.runner
        for name in held.keys() - moved.keys():
            for rank in values.keys() & loaded.consumers.get(name, {}).keys():
                values[rank][name] = self.piece(name, rank)
        replay.run(values)
        if self.carry:
            runner.wait()  # which raises if the call has failed
        for output, name in self.carry.items():
            pieces = {rank: values[rank][output] for rank in values if rank in loaded.producers[output]}
            if output in feeds:  # it may be the caller's own array
                pieces = {rank: runner.to_device(copy.deepcopy(runner.to_host(it))) for rank, it in pieces.items()}
            self.tensors[name] = ShardedTensor(loaded.producers[output], pieces)
        return values
