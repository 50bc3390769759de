"""The scheduler: it admits texts, gives out slots and decides each step. It knows no model and no tensor."""

import bisect
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specc.decoder.switches import Switches
from specc.generate.slots import FreeSlots, Slot, SlotCopy, TokenSequence

_MOST_IDLE = 4  # places in a row that a step carries along unused, rather than take a second step


class Limits(NamedTuple):
    """What a runner can do in one step.

    A step has a row for each of `lanes`, such as the ranks of `--dp`. Where the runner `stacks`, a step of one token
    may have several neighbouring places in each lane. Each of the `banks` takes its own steps, so that the stages of a
    pipeline work at the same time. If it has `exact_widths`, in rising order, it pads no row: each has one of those
    numbers of new tokens, or none. If it has `exact_heights`, each step has one of those numbers of places.
    """

    longest: int
    chunk: int  # the most tokens of a prompt that a step should read
    lanes: int = 1
    banks: int = 1
    stacks: bool = False
    switches: Switches = Switches()
    exact_widths: Sequence[int] = ()
    exact_heights: Sequence[int] = ()
    knows_length: bool = False  # of the whole text, so that a chunk need not reach the text's switch
    rewinds: bool = False  # a slot can forget its last tokens and keep the others
    reuses: bool = False  # a slot's state is the same in whichever chunks it has read its text


class Step(NamedTuple):
    """One call of the decoder. Its rows are the `places` of each lane in turn, and an idle row has no new token."""

    bank: int
    places: range
    cached: list[int]
    new: list[list[int]]
    due: dict[int, TokenSequence]  # the rows whose logits choose a token
    room: int  # the most tokens that a text in this bank will have
    rows: list[TokenSequence | None]
    copies: list[SlotCopy]  # to be made before the call

    @property
    def width(self) -> int:
        return max(map(len, self.new))


class Scheduler:
    """Serves the sequence that has waited longest, with all others that can share its step."""

    def __init__(self, limits: Limits, slots: int) -> None:
        self._limits, self._turn = limits, 0
        every = itertools.product(range(slots), range(limits.banks), range(limits.lanes))
        own = itertools.starmap(Slot, itertools.islice(every, slots))
        self._free = FreeSlots(own, limits.reuses, limits.rewinds, limits.stacks)
        self._waiting: deque[TokenSequence] = deque()
        self._running: dict[Slot, TokenSequence] = {}
        self.reused = 0  # the tokens of all prompts that their slots had read before

    @property
    def running(self) -> list[TokenSequence]:
        return list(self._running.values())

    def add(self, sequence: TokenSequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: TokenSequence, is_spoiled: bool = False) -> None:
        """Frees its slot at once. The state of one that `is_spoiled` is wiped."""
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        for slot in [slot for slot, running in self._running.items() if running is sequence]:
            del self._running[slot]
            self._free.give_back(slot, sequence, is_spoiled)

    def schedule(self, bank: int) -> Step | None:
        """Returns the bank's next step, and counts its tokens as read."""
        limits = self._limits
        while self._waiting and self._free:
            sequence = self._waiting.popleft()
            self._running[self._free.take(sequence, self._running)] = sequence
            self.reused += sequence.cached
        own = {slot: sequence for slot, sequence in self._running.items() if slot.bank == bank}
        for sequence in own.values():
            switch = self._switch_of(sequence)
            if switch != sequence.switch or (sequence.is_rewound and not limits.rewinds):
                sequence.cached = 0
            sequence.switch, sequence.is_rewound = switch, False
        if (lead := min((it for it in own if own[it].unread), key=lambda it: own[it].turn, default=None)) is None:
            return None
        is_stacked = limits.stacks and self._takes_one(own[lead])
        places = self._padded(self._neighbours(own, lead) if is_stacked else range(lead.place, lead.place + 1))
        slots = [Slot(place, bank, lane) for lane in range(limits.lanes) for place in places]
        rows = list(map(own.get, slots))
        present = [row for row in rows if row]
        ones = {row: 1 for row in present if self._takes_one(row)}
        counts = ones if is_stacked else self._chunks(own[lead], present)
        # A free slot's text would take part in choosing a switch, and its padding must not pass the longest text.
        most = limits.longest - max(counts.values()) if limits.switches.first is None else 0
        cached = [own[slot].cached if slot in own else self._free.carry(slot, most) for slot in slots]
        new = [row.tokens[row.cached : row.cached + counts.get(row, 0)] if row else [] for row in rows]
        self._turn += 1
        for row, count in counts.items():
            row.cached, row.turn = row.cached + count, self._turn
        due = {index: row for index, row in enumerate(rows) if row in counts and not row.unread}
        room = max(row.longest for row in own.values())
        return Step(bank, places, cached, new, due, room, rows, self._free.copies.pop(bank, []))

    def _padded(self, places: range) -> range:
        """Returns the fewest places that the runner takes, with these among them."""
        if not (heights := self._limits.exact_heights):
            return places
        height = heights[bisect.bisect_left(heights, len(places))]
        start = min(places.start, heights[-1] - height)
        return range(start, start + height)

    def _takes_one(self, sequence: TokenSequence) -> bool:
        return min(sequence.unread, self._limits.chunk) == 1

    def _chunks(self, lead: TokenSequence, rows: Sequence[TokenSequence]) -> dict[TokenSequence, int]:
        """Returns how many tokens each row reads with the lead. No row's padding may pass the longest text."""
        limits = self._limits
        width = limits.chunk if limits.knows_length else max(limits.chunk, self._switch_of(lead) - lead.cached)
        width = min(width, limits.longest - max(row.cached for row in rows))
        if not limits.exact_widths:
            return {row: min(row.unread, width) for row in rows if row.unread}
        width = limits.exact_widths[bisect.bisect(limits.exact_widths, min(width, lead.unread)) - 1]
        return {row: width for row in rows if row.unread >= width}

    def _switch_of(self, sequence: TokenSequence) -> int:
        return self._limits.switches.latest(len(sequence.tokens))

    def _neighbours(self, own: Mapping[Slot, TokenSequence], lead: Slot) -> range:
        """Returns the places around the lead's that wait for one token. All among them must be past the same switch."""
        switch = self._switch_of(own[lead])
        ready = {slot.place for slot, sequence in own.items() if self._takes_one(sequence)}
        barred = {slot.place for slot, sequence in own.items() if self._switch_of(sequence) != switch}

        def furthest(direction: int) -> int:
            end = place = lead.place
            while abs((place := place + direction) - end) <= _MOST_IDLE + 1 and place not in barred:
                end = place if place in ready else end
            return end

        return range(furthest(-1), furthest(1) + 1)
