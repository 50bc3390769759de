"""The scheduler: it admits texts, gives out slots and decides each step. It knows no model and no tensor."""

import bisect
import heapq
import itertools
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specc.decoder.switches import Switches

_MOST_IDLE = 4  # places in a row that a step carries along unused, rather than take a second step


TextInputs = Mapping[str, Any]  # what a text has beside its tokens: the inputs of its encoder, or its embeddings


class Limits(NamedTuple):
    """What a runner can do in one step.

    A step has a row for each of `lanes`, such as the ranks of `--dp`. Where the runner `stacks`, a step of one token
    may have several neighbouring places in each lane. Each of the `banks` takes its own steps, so that the stages of a
    pipeline work at the same time. If it has `exact_widths`, in rising order, it pads no row: each has one of those
    numbers of new tokens, or none.
    """

    longest: int
    chunk: int  # the most tokens of a prompt that a step should read
    lanes: int = 1
    banks: int = 1
    stacks: bool = False
    switches: Switches = Switches()
    exact_widths: Sequence[int] = ()
    knows_length: bool = False  # of the whole text, so that a chunk need not reach the text's switch
    rewinds: bool = False  # a slot can forget its last tokens and keep the others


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
    inputs: TextInputs = field(default_factory=dict)
    switch: int = 0  # the latest that the text had reached when its slot read those tokens
    is_rewound: bool = False  # its slot has read other tokens after the `cached` ones

    def rewrite(self, tokens: Sequence[int], inputs: TextInputs) -> None:
        """Makes it another text, of which the start that its slot has read need not be read again."""
        kept = min(self.cached, shared_start(self.tokens, tokens), len(tokens) - 1) if inputs is self.inputs else 0
        self.is_rewound |= kept < self.cached
        self.tokens, self.inputs, self.cached = list(tokens), inputs, kept

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns how many tokens two texts start with alike."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


class Step(NamedTuple):
    """One call of the decoder. Its rows are the `places` of each lane in turn, and an idle row has no new token."""

    bank: int
    places: range
    cached: list[int]
    new: list[list[int]]
    due: dict[int, TokenSequence]  # the rows whose logits choose a token
    room: int  # the most tokens that a text in this bank will have
    rows: list[TokenSequence | None]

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
            switch = self._switch_of(sequence)
            if switch != sequence.switch or (sequence.is_rewound and not limits.rewinds):
                sequence.cached = 0
            sequence.switch, sequence.is_rewound = switch, False
        if (lead := min((it for it in own if own[it].unread), key=lambda it: own[it].turn, default=None)) is None:
            return None
        is_stacked = limits.stacks and self._takes_one(own[lead])
        places = self._neighbours(own, lead) if is_stacked else range(lead.place, lead.place + 1)
        rows = [own.get(Slot(place, bank, lane)) for lane in range(limits.lanes) for place in places]
        present = [row for row in rows if row]
        ones = {row: 1 for row in present if self._takes_one(row)}
        counts = ones if is_stacked else self._chunks(own[lead], present)
        cached = [row.cached if row else 0 for row in rows]
        new = [row.tokens[row.cached : row.cached + counts.get(row, 0)] if row else [] for row in rows]
        self._turn += 1
        for row, count in counts.items():
            row.cached, row.turn = row.cached + count, self._turn
        due = {index: row for index, row in enumerate(rows) if row in counts and not row.unread}
        return Step(bank, places, cached, new, due, max(row.longest for row in own.values()), rows)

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
