"""The memory that each group of ranks on one host shares, which MPI provides and leaves nothing of."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from specc.runtime.backend import Tally
from specc.runtime.backends.mpi import MpiJob
from specc.runtime.backends.mpi_world import library, world
from specc.runtime.backends.shared import kernel
from specc.runtime.inlining import channel_key
from specc.runtime.schedule import Transfer


class Channels:
    """Carries the AllReduces inside segments. All processes make one at the same point."""

    def __init__(self, job: MpiJob) -> None:
        on_host = job.host.group.Translate_ranks(None, job.world.group)
        can_share = job.gather(kernel.IS_BUILT)
        self.ranks = frozenset(rank for rank in on_host if can_share[rank] and kernel.IS_BUILT)

    def open(self, transfers: Iterable[Transfer]) -> None:
        """Opens the groups' channels, in one order on all ranks so that none waits for another that waits for it."""
        for group in sorted({transfer.group for transfer in transfers if transfer.is_inlined}):
            _window(group)

    def abandon(self, transfer: Transfer) -> None:
        kernel.native.abandon(channel_key(transfer.group))

    def tally(self) -> Tally:
        return Tally(*kernel.native.tally()) if self.ranks else Tally(0, 0)


@cache
def _window(group: tuple[int, ...]) -> Any:
    """Returns the group's memory. It lasts as long as the process, since freeing it would wait for all members."""
    process, native, key = world(), kernel.native, channel_key(group)
    members = process.everyone.Create_group(process.everyone.group.Incl(group))
    is_first = members.rank == 0
    window = library().Win.Allocate_shared(len(group) * native.MEMBER_BYTES * is_first, comm=members)
    memory, _ = window.Shared_query(0)
    if is_first:
        np.frombuffer(memory, np.uint8).fill(0)
    process.until(members.Ibarrier().Test)
    wait = partial(process.until, partial(native.has_arrived, key))
    native.open_channel(key, memory.address, len(group), members.rank, wait)
    return window
