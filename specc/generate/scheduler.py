"""The scheduler: it admits texts, gives out slots and decides each step. It knows no model and no tensor."""

import heapq
import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from specc.decoder.switches import Switches

_MOST_IDLE = 4  # places in a row that a step carries along unused, rather than take a second step


class Limits(NamedTuple):
    """What a runner can do in one step.

    A step has a row for each of `lanes`, such as the ranks of `--dp`. Where the runner `stacks`, a step of one token
    may have several neighbouring places in each lane. Each of the `banks` takes its own steps, so that the stages of a
    pipeline work at the same time.
    """

    longest: int
    chunk: int  # the most tokens of a prompt that a step should read
    lanes: int = 1
    banks: int = 1
    stacks: bool = False
    switches: Switches = Switches()


class Slot(NamedTuple):
    """Where the state of one text is kept. Lower slots are given out first."""

    place: int
    bank: int
    lane: int


@dataclass(eq=False)
class TokenSequence:
    """A prompt and the tokens that have been chosen after it. It will have `longest` tokens at most."""

    tokens: list[int]
    longest: int
    cached: int = 0  # how many of the tokens its slot has read
    turn: int = 0  # the number of the last step that it took part in

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached


class Step(NamedTuple):
    """One call of the decoder. Its rows are the `places` of each lane in turn, and an idle row has no new token."""

    bank: int
    places: range
    cached: list[int]
    new: list[list[int]]
    due: dict[int, TokenSequence]  # the rows whose logits choose a token
    room: int  # the most tokens that a text in this bank will have

    @property
    def width(self) -> int:
        return max(map(len, self.new))


class Scheduler:
    """Serves the sequence that has waited longest, with all others that can share its step."""

    def __init__(self, limits: Limits, slots: int) -> None:
        self._limits, self._turn = limits, 0
        every = itertools.product(range(slots), range(limits.banks), range(limits.lanes))
        self._free = list(itertools.starmap(Slot, itertools.islice(every, slots)))
        self._waiting: deque[TokenSequence] = deque()
        self._running: dict[Slot, TokenSequence] = {}

    def add(self, sequence: TokenSequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: TokenSequence) -> None:
        """Frees its slot at once."""
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        for slot in [slot for slot, running in self._running.items() if running is sequence]:
            del self._running[slot]
            heapq.heappush(self._free, slot)

    def schedule(self, bank: int) -> Step | None:
        """Returns the bank's next step, and counts its tokens as read."""
        limits = self._limits
        while self._waiting and self._free:
            self._running[heapq.heappop(self._free)] = self._waiting.popleft()
        own = {slot: sequence for slot, sequence in self._running.items() if slot.bank == bank}
        for sequence in own.values():
            if sequence.cached < self._switch_of(sequence):
                sequence.cached = 0
        if (lead := min((it for it in own if own[it].unread), key=lambda it: own[it].turn, default=None)) is None:
            return None
        is_stacked = limits.stacks and own[lead].unread == 1
        places = self._neighbours(own, lead) if is_stacked else range(lead.place, lead.place + 1)
        rows = [own.get(Slot(place, bank, lane)) for lane in range(limits.lanes) for place in places]
        present = [row for row in rows if row]
        if is_stacked:
            counts = {row: 1 for row in present if row.unread == 1}
        else:
            # A first chunk must reach the text's switch, and no row's padding may pass the longest text.
            width = max(limits.chunk, self._switch_of(own[lead]) - own[lead].cached)
            width = min(width, limits.longest - max(row.cached for row in present))
            counts = {row: min(row.unread, width) for row in present if row.unread}
        cached = [row.cached if row else 0 for row in rows]
        new = [row.tokens[row.cached : row.cached + counts.get(row, 0)] if row else [] for row in rows]
        self._turn += 1
        for row, count in counts.items():
            row.cached, row.turn = row.cached + count, self._turn
        due = {index: row for index, row in enumerate(rows) if row in counts and not row.unread}
        return Step(bank, places, cached, new, due, max(row.longest for row in own.values()))

    def _switch_of(self, sequence: TokenSequence) -> int:
        return self._limits.switches.latest(len(sequence.tokens))

    def _neighbours(self, own: Mapping[Slot, TokenSequence], lead: Slot) -> range:
        """Returns the places around the lead's that wait for one token. All among them must be past the same switch."""
        switch = self._switch_of(own[lead])
        ready = {slot.place for slot, sequence in own.items() if sequence.unread == 1}
        barred = {slot.place for slot, sequence in own.items() if self._switch_of(sequence) != switch}

        def furthest(direction: int) -> int:
            end = place = lead.place
            while abs((place := place + direction) - end) <= _MOST_IDLE + 1 and place not in barred:
                end = place if place in ready else end
            return end

        return range(furthest(-1), furthest(1) + 1)
